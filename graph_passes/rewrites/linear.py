"""Linear layers on few rows: one launch for those that share an input, or for a gate, its up layer and the gating."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match, Rewrite
from opweld.graph_passes.matching.patterns import downstream
from opweld.graph_passes.matching.values import dtype, hint, is_float, rank, same, shape, tensor
from opweld.graph_passes.matching.views import channels
from opweld.graph_passes.rewrites.glu import Gating, find_gating
from opweld.graph_passes.rewrites.surroundings import Surroundings, is_decode_step, with_surroundings

# A GELU that is written out takes this many steps from the gate to the product.
_STEPS_TO_GATING = 9


@dataclass(frozen=True)
class _Layer:
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    outputs: range | None = None  # where only some are wanted, as when one weight holds both gate and up

    @classmethod
    def of(cls, node: Node) -> "_Layer | None":
        call = parse(node)
        if not call or call.name != "linear" or not all(map(is_float, (node, call.input, call["weight"]))):
            return None
        bias = call["bias"]
        if rank(call["weight"]) != 2 or (bias is not None and shape(bias) != shape(call["weight"])[:1]):
            return None
        return cls(node, call.input, call["weight"], bias) if is_decode_step(call.input, node) else None

    def operands(self, emit: Emitter) -> list[Node | None]:
        """The weight and the bias, as views."""
        if self.outputs is None:
            return [self.weight, self.bias]
        return [node and emit.slice(node, self.outputs) for node in (self.weight, self.bias)]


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
    for product in downstream(layer.node, within=_STEPS_TO_GATING, stop={"linear"}):
        if name_of(product) == "mul" and (gating := find_gating(product)):
            gate, up = _part_of_layer(gating.gate), _part_of_layer(gating.up)
            if gate and up and gate.x is up.x and layer.node in (gate.node, up.node):
                return _Gated(product, gating, gate, up)
    return None


def _as_match(layers: list[_Layer], around: Surroundings, results: list[Node], build: partial[list[Node]]) -> Match:
    streams = all(same(tensor(layer.weight).stride(1), 1) for layer in layers)
    return Match(
        results=results,
        inputs=[*around.inputs, *(node for layer in layers for node in (layer.weight, layer.bias))],
        build=build,
        dtype=dtype(layers[0].node),
        features=[size for layer in layers for size in shape(layer.weight)],
        profit=partial(policy.linear, streams=streams, inputs=hint(shape(layers[0].weight)[1])),
        recomputed=around.recomputed,
    )


def _alone(layer: _Layer) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        residual = around.residual and emit.reshape(around.residual, layer.node)
        operands = (around.rows(emit), *layer.operands(emit), residual)
        out = emit(torch.ops.opweld.fused_linear.default, *operands, **around.norm_options(emit))
        return [emit.reshape(out, around.result)]

    def match(around: Surroundings) -> Match:
        return _as_match([layer], around, [around.result], partial(build, around))

    return with_surroundings(layer.x, layer.node, match, adds=True)


def _together(layers: list[_Layer]) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        weights, biases = zip(*[*(layer.operands(emit) for layer in layers), (None, None)][:3], strict=True)
        operands = (around.rows(emit), *weights, *biases)
        fused = emit(torch.ops.opweld.fused_qkv.default, *operands, **around.norm_options(emit))
        return emit.outputs(fused)[: len(layers)]

    def match(around: Surroundings) -> Match:
        return _as_match(layers, around, [layer.node for layer in layers], partial(build, around))

    return with_surroundings(layers[0].x, layers[0].node, match, adds=False)


def _with_gating(site: _Gated) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        weights, biases = zip(site.gate.operands(emit), site.up.operands(emit), strict=True)
        operands = (around.rows(emit), *weights, *biases, *site.gating.options)
        return [emit(torch.ops.opweld.fused_gate_up.default, *operands, **around.norm_options(emit))]

    def match(around: Surroundings) -> Match:
        return _as_match([site.gate, site.up], around, [site.result], partial(build, around))

    return with_surroundings(site.gate.x, site.result, match, adds=False)


def _match(anchor: Node, effects: Effects) -> Match | None:
    layer = _Layer.of(anchor)
    if not layer:
        return None
    if {dtype(layer.x), dtype(layer.weight)} != {dtype(anchor)}:
        raise Decline("autocast converts its operands")
    alone = _alone(layer)
    if (gated := _find_gated(layer)) and dtype(gated.result) == dtype(anchor):
        return _with_gating(gated).or_else(alone)
    later = (_Layer.of(user) for user in sorted(layer.x.users) if user > anchor)
    siblings = [other for other in later if other and other.x is layer.x and not _find_gated(other)]
    siblings = [other for other in siblings if dtype(other.node) == dtype(other.weight) == dtype(anchor)]
    return _together([layer, *siblings[:2]]).or_else(alone) if siblings else alone


REWRITE = Rewrite("linear", {"linear"}, _match)
