"""Linear layers: one launch for those that share an input, or for a gate, its up layer and the gating.

On more than a few rows cuBLAS is as fast, so dense layers are then a site only with their gating, which spares a pass
over both their results. A quantised layer runs our kernel in any case.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of, parse
from opweld.graph_passes.matching.channels import channels
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import downstream
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import axis, dtype, elements, hint, is_float, rank, same, scalar, shape, tensor
from opweld.graph_passes.rewrites.glu import Gating, find_gating
from opweld.graph_passes.rewrites.surroundings import AUTOCAST, Surroundings, is_decode_step, with_surroundings

# A GELU that is written out takes this many steps from the gate to the product.
_STEPS_TO_GATING = 9
_LINEARS = frozenset({"linear", "quantized_linear"})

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
    for product in downstream(layer.node, within=_STEPS_TO_GATING, stop=_LINEARS):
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


def _as_match(layers: list[_Layer], around: Surroundings, results: list[Node], build: partial[list[Node]]) -> Match:
    first = layers[0]
    streams = all(same(tensor(layer.weight).stride(1), 1) for layer in layers)
    inputs = hint(shape(first.x)[-1])
    dense_profit = partial(policy.linear, streams=streams, inputs=inputs)
    if first.is_dense_prefill:
        rows, device = elements(first.x) // max(inputs, 1), tensor(first.x).device
        dense_profit = partial(policy.gated_prefill, streams=streams, inputs=inputs, rows=rows, device=device)
    return Match(
        results=results,
        inputs=[*around.inputs, *first.gather, *(node for layer in layers for node in (layer.weight, layer.bias))],
        build=build,
        dtype=dtype(first.node),
        features=[size for layer in layers for size in (shape(layer.node)[-1], shape(layer.x)[-1])],
        profit=policy.saves_launches if first.layout else dense_profit,
        recomputed=around.recomputed,
        unwritten=[first.x] if any(layer.x is not first.x for layer in layers) else (),
    )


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


def _siblings(layer: _Layer) -> list[_Layer]:
    """The later layers on the same input that are not gated."""
    inputs = layer.gather[0].users if layer.gather else [layer.x]
    later = (_Layer.of(user) for user in sorted({user for x in inputs for user in x.users}) if user > layer.node)
    return [other for other in later if other and layer.can_join(other) and not _find_gated(other)]


def _match(anchor: Node, effects: Effects) -> Match | None:
    layer = _Layer.of(anchor)
    if not layer:
        return None
    gated = _find_gated(layer)
    fused = _with_gating(gated) if gated and dtype(gated.result) == dtype(anchor) else None
    if layer.is_dense_prefill:
        return fused
    if not layer.keeps_its_dtype:
        raise Decline(AUTOCAST)
    alone = _alone(layer)
    if fused:
        return fused.or_else(alone)
    siblings = _siblings(layer)
    return _together([layer, *siblings[:2]]).or_else(alone) if siblings else alone


REWRITE = Rewrite("linear", _LINEARS, _match)
