"""Under `"opweld.precision": "fp8"`, linear layers and experts multiply in FP8 over their own weights.

An error in a router changes which experts a token gets, and one in the output layer goes straight into the loss. So
those stay as they are.
"""

from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import is_plain
from opweld.graph_passes.matching.calls import Call, name_of, opweld_op, parse
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import downstream, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, elements, hint, is_float, rank, shape, tensor
from opweld.graph_passes.rewrites.eight_bit import emit_quantized
from opweld.graph_passes.rewrites.glu import find_gating
from opweld.graph_passes.rewrites.surroundings import is_decode_step

_ROUTING, _STEPS_TO_ROUTING = ("topk", "moe_route"), 4
_LEAST_FULL_RANK = 512
_PRODUCTS = frozenset(
    {"linear", "matmul", "scaled_dot_product_attention", "flash_attention", "varlen_attention", "paged_attention"}
    | {"fused_moe", "fused_linear", "scaled_linear", "quantized_linear", "fp8_linear_forward"}
    | {"lora_linear", "gated_mlp"}
)

_ops = torch.ops.opweld


def _match(anchor: Node, effects: Effects) -> Match | None:
    if opweld_op(anchor) == "fused_moe":
        return _experts(anchor)
    if not (layer := _layer(anchor)) or is_decode_step(layer.input, anchor):
        return None
    if reason := reason_to_stay(layer):
        raise Decline(reason)
    others = [each for user in sorted(layer.input.users) if user > anchor and (each := _layer(user))]
    others = [each for each in others if each.input is layer.input and _is_alike(layer, each)]
    return _together([layer, *others[:2]]).or_else(_together([layer])) if others else _together([layer])


def _layer(node: Node) -> Call | None:
    call = parse(node)
    if not call or call.name != "linear" or not all(map(is_float, (node, call.input, call["weight"]))):
        return None
    return call if rank(call["weight"]) == 2 and is_plain(tensor(call["weight"])) and elements(node) else None


def _is_alike(layer: Call, other: Call) -> bool:
    ours, theirs = tensor(layer.node), tensor(other.node)
    return (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad) and not reason_to_stay(other)


def reason_to_stay(layer: Call) -> str | None:
    if any(
        (opweld_op(node) or name_of(node)) in _ROUTING for node in downstream(layer.node, _STEPS_TO_ROUTING, {"linear"})
    ):
        return "it is a router"
    outputs, inputs = map(hint, shape(layer["weight"]))
    narrow, wide = sorted((outputs, inputs))
    if narrow < min(wide // 8, _LEAST_FULL_RANK):
        return "it is as narrow as an adapter"
    return "it is the output layer" if outputs > inputs and not _feeds_a_product(layer.node) else None


def _feeds_a_product(node: Node) -> bool:
    seen, pending = set(node.users), list(node.users)
    for user in pending:
        if (opweld_op(user) or name_of(user)) in _PRODUCTS:
            return True
        pending += (each for each in user.users if each not in seen)
        seen.update(user.users)
    return False


def _together(layers: list[Call]) -> Match:
    """With a gradient, a gated activation that makes the input is computed as it is rounded."""
    first, results = layers[0], [layer.node for layer in layers]
    x, precision, trains = first.input, dtype(first.node), tensor(first.node).requires_grad
    parameters = [layer[name] for layer in layers for name in ("weight", "bias")]

    def train(operand: Node, gating: dict[str, object], emit: Emitter) -> list[Node]:
        keeps = any(tensor(layer["weight"]).requires_grad for layer in layers)
        call = emit(
            _ops.fp8_linear_forward.default, emit.cast(operand, precision), *parameters, **gating, keep_input=keeps
        )
        return emit.outputs(call)[: len(layers)]

    def infer(emit: Emitter) -> list[Node]:
        rows = emit_quantized(emit, x, "fp8")
        weights = (emit.outputs(emit(_ops.quantize_blocks.default, layer["weight"]))[:2] for layer in layers)
        pairs = zip(weights, layers, strict=True)
        return [emit(_ops.scaled_linear.default, *rows, *weight, precision, layer["bias"]) for weight, layer in pairs]

    inputs, outputs = hint(shape(x)[-1]), sum(hint(shape(result)[-1]) for result in results)
    match = partial(
        Match,
        results,
        dtype=precision,
        features=[shape(node)[-1] for node in (x, *results)],
        profit=partial(policy.fp8, rows=elements(x) // inputs, outputs=outputs, inputs=inputs),
        layers=results,
    )
    plain = match([x, *parameters], partial(train, x, {}) if trains else infer)
    found = find_gating(strip(x)) if trains and name_of(strip(x)) == "mul" else None
    if not found or found.options[1:] != (1, None, 0) or {dtype(found.gate), dtype(found.up)} != {precision}:
        return plain
    build = partial(train, found.gate, {"up": found.up, "activation": found.activation})
    return match([found.gate, found.up, *parameters], build).or_else(plain)


def _experts(anchor: Node) -> Match | None:
    given = named_arguments(anchor)
    if is_decode_step(given["x"], anchor):
        return None
    experts, hidden, width = map(hint, shape(given["w2"]))

    def build(emit: Emitter) -> list[Node]:
        trains = tensor(anchor).requires_grad
        call = emit(_ops.fp8_moe_forward.default, *anchor.args, **anchor.kwargs, keep_projection=trains)
        return emit.outputs(call)[:1]

    profit = partial(policy.fp8, rows=elements(given["topk_ids"]) // experts, outputs=hidden, inputs=width)
    return Match([anchor], nodes_in(list(given.values())), build, dtype(anchor), (), profit, layers=[anchor])


REWRITE = Rewrite("fp8", {"linear", "fused_moe"}, _match, precision="fp8")
