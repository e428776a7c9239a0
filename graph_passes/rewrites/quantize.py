"""A quantiser goes into the kernel that makes its input: a norm's, or a scaled product's."""

from typing import Any

import torch
from torch.fx import Node

from opweld.fake_impls.quantize import has_powers_of_two
from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of, opweld_op
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import consumers, is_identity
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, is_tensor, tensor

_NORMS = frozenset(prefix + name for prefix in ("", "add_") for name in ("rms_norm", "layer_norm", "modulated_norm"))
_BY_BLOCKS = ("scaled_linear", "scaled_qkv", "scaled_gate_up", "scaled_linear_quantize")
_GATE_AS_LAYER = {"gate_weight": "weight", "gate_scales": "weight_scales", "gate_bias": "bias"}

_ops = torch.ops.opweld


def _match(anchor: Node, effects: Effects) -> Match | None:
    given, outputs = named_arguments(anchor), sorted(anchor.users)
    if [name_of(each) == "getitem" and each.args[1] for each in outputs] != [0, 1]:
        return None
    x: Any = given["x"]
    while len(consumers(x)) == 1 and is_identity(x):
        x = x.args[0]
    maker = x.args[0] if name_of(x) == "getitem" and x.args[1] == 0 and not is_tensor(x.args[0]) else x
    if len(consumers(x)) > 1 or tensor(x).requires_grad:
        return None
    if opweld_op(maker) in _NORMS:
        op, arguments = _ops.norm_quantize.default, _as_norm(maker, given["format"])
        outputs += (each for each in maker.users if maker is not x and each is not x)
    elif opweld_op(maker) in ("scaled_linear", "scaled_gate_up") and _may_go_by_blocks(given["format"], outputs):
        op, arguments = _ops.scaled_linear_quantize.default, _as_product(maker)
    else:
        return None
    if arguments is None or len(outputs) > 3:
        return None
    arguments["static_scale"] = given.get("static_scale")

    def build(emit: Emitter) -> list[Node]:
        return emit.outputs(emit(op, **arguments))[: len(outputs)]

    inputs = [node for node in nodes_in(list(arguments.values())) if is_tensor(node)]
    return Match(
        outputs,
        inputs,
        build,
        dtype(x),
        (),
        policy.saves_launches,
        reshaped=[] if opweld_op(maker) in _NORMS else [outputs[1]],
    )


def _as_norm(norm: Node, format: str) -> dict[str, Any] | None:
    name, arguments = opweld_op(norm), named_arguments(norm)
    if len(arguments.pop("normalized_shape", [0])) > 1:
        return None
    return {"format": format, "center": "rms" not in name, "eps": 1e-5} | arguments


def _as_product(product: Node) -> dict[str, Any] | None:
    arguments = named_arguments(product)
    if opweld_op(product) == "scaled_gate_up":
        return {"activation": "silu"} | {_GATE_AS_LAYER.get(name, name): value for name, value in arguments.items()}
    if arguments.pop("residual", None) or arguments.pop("gate", None):
        return None
    return arguments | {"up_weight": None, "up_scales": None}


def _may_go_by_blocks(format: str, outputs: list[Node]) -> bool:
    """A product's tile holds no whole row. Powers of two give its readers the same values by blocks."""
    return has_powers_of_two(format) and all(opweld_op(user) in _BY_BLOCKS for each in outputs for user in each.users)


REWRITE = Rewrite("quantize", {"quantize_rows"}, _match)
