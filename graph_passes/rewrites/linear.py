"""Linear layers: one launch for those that share an input, or for a gate, its up layer and the gating.

On more than a few rows cuBLAS is as fast, so a dense layer is then a site only with something that spares a pass or a
launch: an epilogue, its gating, or the layers beside it. A quantised layer runs our kernel in any case.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of, opweld_op, parse
from opweld.graph_passes.matching.channels import channels
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import along_last_axis, downstream
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import axis, dtype, elements, hint, is_float, rank, same, scalar, shape, tensor
from opweld.graph_passes.rewrites.epilogues import STEPS_TO_ACTIVATION, Epilogue, find_activated, find_epilogues
from opweld.graph_passes.rewrites.glu import Gating, find_gating
from opweld.graph_passes.rewrites.surroundings import AUTOCAST, Surroundings, is_decode_step, with_surroundings

_LINEARS = frozenset({"linear", "quantized_linear"})
_ATTENTION = frozenset({"scaled_dot_product_attention", "flash_attention"})

_ops = torch.ops.opweld


@dataclass(frozen=True)
class _Layer:
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    layout: str | None = None  # of a quantised weight
    outputs: range | None = None  # where only some are wanted, as when one weight holds both gate and up

    @classmethod
    def of(cls, node: Node) -> "_Layer | None":
        call = parse(node)
        if not call or call.name not in _LINEARS or not all(map(is_float, (node, call.input))):
            return None
        weight, bias = call["weight"], call["bias"]
        if tensor(node).requires_grad:
            return None
        if call.name == "quantized_linear":
            return cls(node, call.input, weight, bias, call["layout"])
        if not is_float(weight) or rank(weight) != 2 or (bias is not None and shape(bias) != shape(weight)[:1]):
            return None
        return cls(node, call.input, weight, bias)

    @property
    def is_dense_prefill(self) -> bool:
        return not self.layout and not is_decode_step(self.x, self.node)

    @property
    def width(self) -> int:
        return scalar(shape(self.node)[-1])

    @property
    def gather(self) -> tuple[Node, ...]:
        """The rows and the order from which `x` is made, as for a weight whose inputs were sorted by group."""
        call = parse(self.x)
        if self.layout and call and call.name == "index_select" and axis(call["dim"], rank(self.x)) == rank(self.x) - 1:
            return call.input, call["index"]
        return ()

    @property
    def keeps_its_dtype(self) -> bool:
        return dtype(self.x) == dtype(self.node) and (bool(self.layout) or dtype(self.weight) == dtype(self.node))

    def can_join(self, other: "_Layer") -> bool:
        same_input = self.x is other.x or (bool(self.gather) and self.gather == other.gather)
        return same_input and self.layout == other.layout and self.keeps_its_dtype and other.keeps_its_dtype

    def operands(self, emit: Emitter) -> list[Node | None]:
        """The weight and the bias, as views. A quantised weight stays whole."""
        if self.outputs is None:
            return [self.weight, self.bias]
        weight = self.weight if self.layout else emit.slice(self.weight, self.outputs)
        return [weight, self.bias and emit.slice(self.bias, self.outputs)]

    def packing(self, outputs: Any) -> tuple[Any, ...]:
        """What an op on quantised weights takes after them."""
        return (self.layout, outputs) if self.layout else ()


@dataclass(frozen=True)
class _Gated:
    result: Node
    gating: Gating
    gate: _Layer
    up: _Layer


def _part_of_layer(node: Node) -> _Layer | None:
    for base, outputs in channels(node).items():
        if layer := _Layer.of(base):
            return layer if base is node else replace(layer, outputs=outputs)
    return None


def _find_gated(layer: _Layer) -> _Gated | None:
    for product in downstream(layer.node, within=STEPS_TO_ACTIVATION + 1, stop=_LINEARS):
        if name_of(product) == "mul" and (gating := find_gating(product)):
            gate, up = _part_of_layer(gating.gate), _part_of_layer(gating.up)
            if gate and up and gate.can_join(up) and layer.node in (gate.node, up.node) and _are_whole(gate, up):
                return _Gated(product, gating, gate, up)
    return None


def _are_whole(gate: _Layer, up: _Layer) -> bool:
    """Quantised weights cannot be cut: the op takes two, or one with the gate's half first."""
    if not gate.layout or (gate.outputs is None and up.outputs is None):
        return True
    half = gate.width // 2
    return gate.node is up.node and (gate.outputs, up.outputs) == (range(half), range(half, gate.width))


def _profit(layers: list[_Layer], spares_launch: bool) -> policy.Rule:
    first = layers[0]
    if first.layout:
        return policy.saves_launches
    streams = all(same(tensor(layer.weight).stride(1), 1) for layer in layers)
    inputs = hint(shape(first.x)[-1])
    if not first.is_dense_prefill:
        return partial(policy.linear, streams=streams, inputs=inputs)
    widths = [len(layer.outputs) if layer.outputs else hint(shape(layer.node)[-1]) for layer in layers]
    product = policy.Product(elements(first.x) // max(inputs, 1), widths, inputs, spares_launch)
    return partial(policy.tiled_linear, product=product, streams=streams)


def _as_match(
    layers: list[_Layer],
    around: Surroundings,
    results: list[Node],
    build: partial[list[Node]],
    spares_launch: bool = True,
) -> Match:
    first = layers[0]
    return Match(
        results=results,
        inputs=[*around.inputs, *first.gather, *(node for layer in layers for node in (layer.weight, layer.bias))],
        build=build,
        dtype=dtype(first.node),
        features=[size for layer in layers for size in (shape(layer.node)[-1], shape(layer.x)[-1])],
        profit=_profit(layers, spares_launch),
        recomputed=around.recomputed,
        unwritten=[first.x] if any(layer.x is not first.x for layer in layers) else (),
    )


def _with_epilogue(layer: _Layer, epilogue: Epilogue) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        operands = (around.rows(emit), layer.weight, layer.bias, epilogue.residual)
        return [emit(_ops.fused_linear.default, *operands, **around.norm_options(emit), **epilogue.options)]

    def match(around: Surroundings) -> Match:
        found = _as_match([layer], around, [epilogue.result], partial(build, around), bool(epilogue.activation))
        return replace(found, inputs=[*found.inputs, epilogue.residual, epilogue.gate])

    whole = with_surroundings(layer.x, epilogue.result, match, adds=False)
    parts = _concatenated(layer)
    return _part_by_part(layer, parts, epilogue).or_else(whole) if parts and not epilogue.activation else whole


def _concatenated(layer: _Layer) -> list[Node]:
    """The two tensors that are joined to make a large input. In float16, the sum over one alone could overflow."""
    call = parse(layer.x)
    if not call or call.name != "cat" or not along_last_axis(call) or not layer.is_dense_prefill:
        return []
    parts = list(call.input)
    fit = all(dtype(part) == torch.bfloat16 and rank(part) == rank(layer.x) for part in parts)
    return parts if len(parts) == 2 and fit and all(hint(shape(part)[-1]) for part in parts) else []


def _part_by_part(layer: _Layer, parts: list[Node], epilogue: Epilogue) -> Match:
    """Each part meets its own columns of the weight, and its product is the next one's residual."""

    def build(emit: Emitter) -> list[Node]:
        total, bias, start = epilogue.residual, layer.bias, 0
        for part in parts:
            columns = emit("narrow", layer.weight, 1, start, width := hint(shape(part)[-1]))
            total = emit(_ops.fused_linear.default, part, columns, bias, total, **epilogue.options)
            bias, start = None, start + width
        assert total
        return [total]

    found = _as_match([layer], Surroundings(layer.x, epilogue.result), [epilogue.result], partial(build))
    inputs = [*parts, layer.weight, layer.bias, epilogue.residual, epilogue.gate]
    return replace(found, inputs=inputs, features=[*found.features, *(shape(part)[-1] for part in parts)])


def _alone(layer: _Layer) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        residual, (weight, bias) = around.residual and emit.reshape(around.residual, layer.node), layer.operands(emit)
        op = _ops.quantized_linear if layer.layout else _ops.fused_linear
        operands = (around.rows(emit), weight, *layer.packing(layer.width), bias, residual)
        return [emit.reshape(emit(op.default, *operands, **around.norm_options(emit)), around.result)]

    def match(around: Surroundings) -> Match:
        return _as_match([layer], around, [around.result], partial(build, around))

    return with_surroundings(layer.x, layer.node, match, adds=True)


def _together(layers: list[_Layer]) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        weights, biases = zip(*[*(layer.operands(emit) for layer in layers), (None, None)][:3], strict=True)
        op = _ops.quantized_qkv if layers[0].layout else _ops.fused_qkv
        operands = (around.rows(emit), *weights, *layers[0].packing([layer.width for layer in layers]), *biases)
        return emit.outputs(emit(op.default, *operands, **around.norm_options(emit)))[: len(layers)]

    def match(around: Surroundings) -> Match:
        return _as_match(layers, around, [layer.node for layer in layers], partial(build, around))

    return with_surroundings(layers[0].x, layers[0].node, match, adds=False)


def _with_gating(site: _Gated) -> Match:
    gate, up = site.gate, site.up

    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        (gate_weight, up_weight), biases = zip(gate.operands(emit), up.operands(emit), strict=True)
        weights = (gate_weight, None if gate.layout and gate.outputs else up_weight)
        op = _ops.quantized_gate_up if gate.layout else _ops.fused_gate_up
        operands = (around.rows(emit), *weights, *gate.packing(len(gate.outputs or range(gate.width))), *biases)
        return [emit(op.default, *operands, *site.gating.options, **around.norm_options(emit))]

    def match(around: Surroundings) -> Match:
        return _as_match([gate, up], around, [site.result], partial(build, around))

    return with_surroundings(gate.x, site.result, match, adds=False)


def _is_activated(layer: _Layer) -> bool:
    """On many rows, a pass over its result costs more than a launch."""
    return layer.is_dense_prefill and find_activated(layer.node) is not None


def _siblings(layer: _Layer) -> list[_Layer]:
    """The later layers on the same input that are neither gated nor activated."""
    inputs = layer.gather[0].users if layer.gather else [layer.x]
    later = (_Layer.of(user) for user in sorted({user for x in inputs for user in x.users}) if user > layer.node)
    found = [each for each in later if each and layer.can_join(each) and not (_find_gated(each) or _is_activated(each))]
    return [each for each in found if not (layer.is_dense_prefill and _attends_between(layer.node, each.node))]


def _attends_between(first: Node, last: Node) -> bool:
    """Every block's cross-attention projects the same input. Launches across blocks would make no two blocks equal."""
    while (first := first.next) is not last:
        if (name_of(first) or opweld_op(first)) in _ATTENTION:
            return True
    return False


def _match(anchor: Node, effects: Effects) -> Match | None:
    layer = _Layer.of(anchor)
    if not layer:
        return None
    choices = []
    if (gated := _find_gated(layer)) and dtype(gated.result) == dtype(anchor):
        choices.append(_with_gating(gated))
    elif not _is_activated(layer) and (siblings := _siblings(layer)):
        choices.append(_together([layer, *siblings[:2]]))
    if not layer.layout and not gated:
        choices += (_with_epilogue(layer, epilogue) for epilogue in find_epilogues(anchor))
    if not layer.is_dense_prefill:
        choices.append(_alone(layer))
    if choices and not layer.keeps_its_dtype:
        raise Decline(AUTOCAST)
    return reduce(Match.or_else, choices) if choices else None


REWRITE = Rewrite("linear", _LINEARS, _match)
