"""RMS norm and layer norm, written out or called whole, with the residual add before and the modulation after."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import is_sharded
from opweld.graph_passes.matching.calls import Call, name_of, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    either_order,
    find,
    find_reduction,
    is_channel_vector,
    next_call,
    number,
    rounded,
    row_source,
    source,
    split_constant,
    strip,
    upstream,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import Size, dtype, elements, hint, is_float, same_shape, shape, tensor, value
from opweld.graph_passes.rewrites import norms_again
from opweld.graph_passes.rewrites.modulation import Modulation, Update, find_modulation, find_update, is_stored

_ANCHORS = frozenset({"rsqrt", "sqrt", "pow", "rms_norm", "layer_norm"})
_STEPS_FROM_ANCHOR = 6
_GATED_FIRST = "its input is gated first, and only Inductor need not store that product"
_COMPUTED_PER_TOKEN = "its scale or shift is computed for each token, and only Inductor need not store that"


@dataclass(frozen=True)
class Norm:
    """A norm as far as it is matched: `result` is `x` normalised over its last `axes`, times weight, plus bias."""

    x: Node
    result: Node
    eps: float
    centered: bool
    axes: int = 1
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0
    round_before_weight: bool = False

    @property
    def normalized_shape(self) -> tuple[Size, ...]:
        return shape(self.x)[-self.axes :]


def find_rms_norm(node: Node) -> Norm | None:
    """The RMS norm over the last axis that computes `node`, for an op that can apply it to its own input."""
    for anchor in upstream(strip(node), _STEPS_FROM_ANCHOR):
        if name_of(anchor) in _ANCHORS:
            with contextlib.suppress(Decline):
                norm = _read(anchor)
                if norm and strip(norm.result) is strip(node):
                    return None if norm.centered else norm
    return None


def _match(anchor: Node, effects: Effects) -> Match | None:
    norm = _read(anchor)
    if not norm:
        return None
    alone = _as_match(norm, ())
    addends = _residual_addends(norm.x)
    match = _as_match(norm, addends).or_else(alone) if addends else alone
    update = find_update(norm.x, effects)
    if modulated := _modulated(anchor, norm):
        match = _as_modulated_match(*modulated, None, effects).or_else(match)
    elif update and update.gate:
        modulated = _weight_as_modulation(norm)
    return _as_modulated_match(*modulated, update, effects).or_else(match) if modulated and update else match


def _modulated(anchor: Node, norm: Norm) -> tuple[Norm, Modulation] | None:
    """A modulation that saves a pass or a launch, and as much of the norm as comes before it."""
    bare = _read_bare(anchor)
    if not bare or norm.axes > 1:
        return None
    # With one sample, `1 + scale` looks like the norm's own weight.
    for inner in (bare, norm):
        modulation = None if inner.weight_offset else find_modulation(inner.result, norm.x)
        if not modulation or not _may_modulate(modulation.result):
            continue
        is_adaptive = modulation.offset and modulation.shift
        is_weight = inner.weight is None and is_channel_vector(modulation.scale, norm.x)
        is_product = same_shape(modulation.scale, norm.x)
        if is_adaptive or not (is_weight or is_product):
            return inner, modulation
    return None


def _weight_as_modulation(norm: Norm) -> tuple[Norm, Modulation] | None:
    """For a plain norm after a gated residual add, which only the modulated op takes in."""
    if norm.weight is None or norm.axes > 1 or norm.round_before_weight or not _may_modulate(norm.result):
        return None
    return replace(norm, weight=None, bias=None), Modulation(norm.result, norm.weight, norm.weight_offset, norm.bias)


def _may_modulate(result: Node) -> bool:
    """The modulated ops have neither a gradient nor a rule for DTensors."""
    return not tensor(result).requires_grad and not is_sharded(tensor(result))


def _read_bare(anchor: Node) -> Norm | None:
    call = parse(anchor)
    if not call:
        return None
    return _functional(call) if call.name in ("rms_norm", "layer_norm") else _written_out(call)


def _read(anchor: Node) -> Norm | None:
    norm = _read_bare(anchor)
    if not norm:
        return None
    if norm.axes == 1 and norm.weight is None and norm.bias is None:
        norm = _with_weight(norm)
    if norm.axes == 1 and norm.centered and norm.bias is None:
        norm = _with_bias(norm)
    return replace(norm, result=rounded(norm.result))


def _functional(call: Call) -> Norm:
    if not is_float(call.node):
        raise Decline("it works on nested or complex tensors")
    centered, normalized_shape = call.name == "layer_norm", value(call["normalized_shape"])
    axes = len(normalized_shape) if isinstance(normalized_shape, list | tuple) else 1
    if axes > 1 and not centered:
        raise Decline("it normalises over several axes")
    # Without an eps, F.rms_norm takes that of the dtype that it computes in.
    eps = torch.finfo(torch.float32).eps if call["eps"] is None else number(call["eps"])
    if eps is None:
        raise Decline("its eps is not a constant")
    weight, bias = source(call["weight"]), source(call.arguments.get("bias"))
    return Norm(row_source(call.input), call.node, eps, centered, axes, weight, bias)


def _written_out(root: Call) -> Norm | None:
    """`x * rsqrt(mean(x * x) + eps)`, found from its square root, and the same around a mean."""
    exponent = number(root["exponent"]) if root.name == "pow" else {"rsqrt": -0.5, "sqrt": 0.5}[root.name]
    if exponent not in (-0.5, 0.5):
        return None
    variance, eps = split_constant(root.input, "add") or (root.input, 0.0)
    moment = _second_moment(variance)
    if not moment:
        return None
    x, centered = moment

    factor, inverted = root.node, exponent < 0
    if reciprocal := next_call(factor, "reciprocal"):
        factor, inverted = reciprocal.node, not inverted
    scaled = next_call(factor, "mul" if inverted else "div")
    if not scaled:
        return None
    numerator = scaled["other"] if inverted and strip(scaled.input) is factor else scaled.input
    normalizes_x = (_uncentered(numerator) if centered else source(numerator)) is x
    return Norm(x, scaled.node, eps, centered) if normalizes_x else None


def _second_moment(node: Any) -> tuple[Node, bool] | None:
    """`x`, and whether `node` is its variance rather than its mean square."""
    if variance := find_reduction(node, "var"):
        correction = variance["unbiased"] if variance["correction"] is None else variance["correction"]
        return (source(variance.input), True) if correction == 0 else None
    mean = find_reduction(node, "mean")
    square = mean and find(mean.input, "square", "pow", "mul")
    if not square or not is_float(square.input):
        return None
    if square.name == "pow" and number(square["exponent"]) != 2:
        return None
    if square.name == "mul" and source(square["other"]) is not source(square.input):
        return None
    x = _uncentered(square.input)
    return (x, True) if x else (source(square.input), False)


def _uncentered(node: Any) -> Node | None:
    """`x`, if `node` is `x - mean(x)`."""
    difference = find(node, "sub")
    mean = difference and find_reduction(difference["other"], "mean")
    return source(mean.input) if difference and mean and source(mean.input) is source(difference.input) else None


def _with_weight(norm: Norm) -> Norm:
    product = next_call(norm.result, "mul")
    for normalized, gain in either_order(product):
        if not product or strip(normalized) is not norm.result or not is_channel_vector(gain, norm.x):
            continue
        if dtype(normalized) not in (torch.float32, dtype(norm.x), dtype(product.node)):
            return norm
        weight, offset = source(gain), 0.0
        # In 16 bits `1 + w` loses much of `w`, so only a float32 sum is the same as the op's.
        if not norm.centered and dtype(weight) == torch.float32 and (shifted := split_constant(weight, "add")):
            weight, offset = source(shifted[0]), shifted[1]
        rounds = dtype(normalized) == dtype(norm.x) != torch.float32
        return replace(norm, result=product.node, weight=weight, weight_offset=offset, round_before_weight=rounds)
    return norm


def _with_bias(norm: Norm) -> Norm:
    total = next_call(norm.result, "add")
    for scaled, bias in either_order(total):
        if total and strip(scaled) is norm.result and is_channel_vector(bias, norm.x):
            return replace(norm, result=total.node, bias=source(bias))
    return norm


def _residual_addends(x: Node) -> tuple[Node, ...]:
    total = parse(x)
    addends = (total.input, total["other"]) if total and total.name == "add" else ()
    if not addends or not all(is_float(addend) and same_shape(addend, x) for addend in addends):
        return ()
    return addends if dtype(x) == torch.promote_types(*map(dtype, addends)) else ()


def _as_match(norm: Norm, addends: tuple[Node, ...]) -> Match:
    operands = addends or (norm.x,)
    ops = torch.ops.opweld

    def build(emit: Emitter) -> list[Node]:
        weight, bias = (emit.vector(node) if norm.axes == 1 else node for node in (norm.weight, norm.bias))
        if norm.centered:
            op = ops.add_layer_norm if addends else ops.layer_norm
            options: tuple[Any, ...] = (list(map(hint, norm.normalized_shape)), weight, bias, norm.eps)
        else:
            op = ops.add_rms_norm if addends else ops.rms_norm
            options = (weight, norm.eps, norm.weight_offset, norm.round_before_weight)
        fused = emit(op.default, *operands, *options, dtype(norm.result))
        return emit.outputs(fused) if addends else [fused]

    return Match(
        results=[norm.result, norm.x] if addends else [norm.result],
        inputs=[*operands, norm.weight, norm.bias],
        build=build,
        dtype=dtype(norm.x),
        features=norm.normalized_shape,
        profit=(lambda setting: _GATED_FIRST) if _is_gated(norm.x) else partial(policy.norm, elements=elements(norm.x)),
    )


def _is_gated(x: Node) -> bool:
    """As in Mamba-2, which may then view the product by groups."""
    products = (parse(node) for node in (x, *upstream(x, 1)) if node is x or name_of(x) in ("view", "reshape"))
    return any(find(gate, "silu") for call in products if call and call.name == "mul" for _, gate in either_order(call))


def _as_modulated_match(norm: Norm, modulation: Modulation, update: Update | None, effects: Effects) -> Match:
    operands = (update.x, update.residual, update.gate) if update else (norm.x,)
    op = torch.ops.opweld.add_modulated_norm if update else torch.ops.opweld.modulated_norm

    def build(emit: Emitter) -> list[Node]:
        settings = (norm.eps, norm.centered, modulation.offset, emit.vector(norm.weight), emit.vector(norm.bias))
        factors = (modulation.built_scale(emit), modulation.shift)
        fused = emit(op.default, *operands, *factors, *settings, dtype(modulation.result))
        return emit.outputs(fused) if update else [fused]

    stored = all(is_stored(node, norm.x, effects) for node in (modulation.scale, modulation.shift) if node)
    return Match(
        results=[modulation.result, norm.x] if update else [modulation.result],
        inputs=[*operands, norm.weight, norm.bias, modulation.scale, modulation.shift],
        build=build,
        dtype=dtype(norm.x),
        features=norm.normalized_shape,
        profit=partial(policy.norm, elements=elements(norm.x)) if stored else lambda setting: _COMPUTED_PER_TOKEN,
    )


REWRITE = Rewrite("norm", _ANCHORS, _match, finish=norms_again.finish)
