"""A layer that rounds its input to 8 bits becomes a quantiser and a scaled product, which later rewrites fuse apart.

Such layers are ours with a `RowLayout`, and those of torchao's `Float8Tensor`.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opweld.custom_ops.gemm.quantized.row_packing import views_of
from opweld.fake_impls.quantize import E4M3, SCALE_BLOCK
from opweld.fake_impls.weight_layout import RowLayout, parse_layout
from opweld.graph_passes import policy
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, hint, shape, tensor
from opweld.graph_passes.rewrites.layers import Layer
from opweld.graph_passes.rewrites.surroundings import is_decode_step

_ops = torch.ops.opweld


def emit_quantized(emit: Emitter, x: Node, format: str, static_scale: Callable[[], Node] | None = None) -> list[Node]:
    """The codes and the scales of x, which the layers on one input share."""
    key = "quantized", x, format, static_scale is None, emit.effects.region(emit.before)
    known = emit.memo.get(key)
    if known is None or known not in emit.effects or emit.effects.writers(x):
        known = emit.memo[key] = emit(_ops.quantize_rows.default, x, format, static_scale and static_scale())
        return emit.outputs(known)
    return sorted(known.users)


def _match(anchor: Node, effects: Effects) -> Match | None:
    layer = Layer.of(anchor)
    if not layer or is_decode_step(layer.x, anchor):
        return None
    if layout := _row_layout(layer):
        return _as_match(layer, partial(_build_ours, layer, layout), layout.format == "int8")
    weight = tensor(layer.weight)
    if (type(weight).__module__.partition(".")[0], type(weight).__name__) == ("torchao", "Float8Tensor"):
        return _as_match(
            layer, partial(_build_torchaos, layer, _torchao_format(weight)), False, unwrapped=[layer.weight]
        )
    return None


def _as_match(layer: Layer, build: Callable[[Emitter], list[Node]], integers: bool, **rest: Any) -> Match:
    inputs, features = [layer.x, layer.weight, layer.bias], [shape(layer.x)[-1], shape(layer.node)[-1]]
    profit = partial(policy.eight_bit, integers=integers)
    return Match([layer.node], inputs, build, dtype(layer.node), features, profit, **rest)


def _row_layout(layer: Layer | None) -> RowLayout | None:
    layout = parse_layout(layer.layout) if layer and layer.layout else None
    return layout if isinstance(layout, RowLayout) else None


def _build_ours(layer: Layer, layout: RowLayout, emit: Emitter) -> list[Node]:
    def views(each: Layer, emit: Emitter = emit) -> tuple[Node, Node, Node]:
        return views_of(each.weight, layout, each.width, hint(shape(layer.x)[-1]), emit)

    def largest_static_scale() -> Node:
        """Of the layers on this input, as in `quantized_qkv`."""
        others = (Layer.of(user) for user in layer.x.users if user is not layer.node)
        alike = [each for each in others if each and each.layout == layer.layout and each.weight < emit.before]
        return functools.reduce(partial(emit, torch.maximum), [views(each)[2] for each in (layer, *alike)])

    rows = emit_quantized(emit, layer.x, layout.activations, largest_static_scale if layout.static else None)
    codes, scales, _ = views(layer, _beside(rows, layer, emit))
    return [emit(_ops.scaled_linear.default, *rows, codes, scales, dtype(layer.node), layer.bias)]


def _beside(rows: list[Node], layer: Layer, emit: Emitter) -> Emitter:
    """Layers can only share a launch if the views of all their weights come before the first of them."""
    return emit.ahead_of(rows[0]) if layer.weight < rows[0] else emit


def _torchao_format(weight: Any) -> str | None:
    """Of the activations. None for one scale for them all."""
    given = weight.act_quant_kwargs
    if given is None or (given.float8_dtype, weight.qdata.dtype) != (E4M3, E4M3):
        raise Decline("torchao does not round both its weights and its activations to e4m3")
    if given.hp_value_lb is not None or given.hp_value_ub is not None:
        raise Decline("torchao bounds the scales of its activations")
    name, block = type(given.granularity).__name__, tuple(getattr(given.granularity, "block_size", ()))
    if name == "PerBlock" and (*block[-2:], *weight.block_size) == (1, SCALE_BLOCK, SCALE_BLOCK, SCALE_BLOCK):
        return "fp8-exact-block128"
    if name == "PerTensor" or (name == "PerRow" and getattr(given.granularity, "dim", -1) == -1):
        return None if name == "PerTensor" else "fp8-exact"
    raise Decline(f"torchao scales its activations by {given.granularity}")


def _build_torchaos(layer: Layer, format: str | None, emit: Emitter) -> list[Node]:
    def whole_scale() -> Node:
        return emit("div", emit.cast(emit("amax", emit("abs", layer.x)), torch.float32), torch.finfo(E4M3).max)

    rows = emit_quantized(emit, layer.x, format or "fp8-exact", None if format else whole_scale)
    codes, scales = (_beside(rows, layer, emit)(getattr, layer.weight, name) for name in ("qdata", "scale"))
    return [emit(_ops.scaled_linear.default, *rows, codes, scales, dtype(layer.node), layer.bias)]


REWRITE = Rewrite("w8a8", {"linear", "quantized_linear"}, _match)
