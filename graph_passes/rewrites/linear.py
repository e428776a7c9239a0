"""Linear layers: one launch for those that share an input, or for a gate, its up layer and the gating.

On more than a few rows cuBLAS is as fast, so a dense layer is then a site only with something that spares a pass or a
launch: an epilogue, its gating, or the layers beside it. A quantised layer runs our kernel in any case.
"""

from dataclasses import replace
from functools import partial, reduce

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, elements, hint, same, shape, tensor
from opweld.graph_passes.rewrites.constant_weights import mark_constant_weights
from opweld.graph_passes.rewrites.epilogues import Epilogue, find_epilogues
from opweld.graph_passes.rewrites.layers import Gated, Layer, concatenated, find_gated, is_activated, siblings
from opweld.graph_passes.rewrites.surroundings import AUTOCAST, Surroundings, with_surroundings

_ops = torch.ops.opweld


def _profit(layers: list[Layer], spares_launch: bool) -> policy.Rule:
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
    layers: list[Layer],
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


def _with_epilogue(layer: Layer, epilogue: Epilogue) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        operands = (around.rows(emit), layer.weight, layer.bias, epilogue.residual)
        return [emit(_ops.fused_linear.default, *operands, **around.norm_options(emit), **epilogue.options)]

    def match(around: Surroundings) -> Match:
        found = _as_match([layer], around, [epilogue.result], partial(build, around), bool(epilogue.activation))
        return replace(found, inputs=[*found.inputs, epilogue.residual, epilogue.gate])

    whole = with_surroundings(layer.x, epilogue.result, match, adds=False)
    parts = concatenated(layer.x) if layer.is_dense_prefill else []
    return _part_by_part(layer, parts, epilogue).or_else(whole) if parts and not epilogue.activation else whole


def _part_by_part(layer: Layer, parts: list[Node], epilogue: Epilogue) -> Match:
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


def _alone(layer: Layer) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        residual, (weight, bias) = around.residual and emit.reshape(around.residual, layer.node), layer.operands(emit)
        op = _ops.quantized_linear if layer.layout else _ops.fused_linear
        operands = (around.rows(emit), weight, *layer.packing(layer.width), bias, residual)
        return [emit.reshape(emit(op.default, *operands, **around.norm_options(emit)), around.result)]

    def match(around: Surroundings) -> Match:
        return _as_match([layer], around, [around.result], partial(build, around))

    return with_surroundings(layer.x, layer.node, match, adds=True)


def _together(layers: list[Layer]) -> Match:
    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        weights, biases = zip(*[*(layer.operands(emit) for layer in layers), (None, None)][:3], strict=True)
        op = _ops.quantized_qkv if layers[0].layout else _ops.fused_qkv
        operands = (around.rows(emit), *weights, *layers[0].packing([layer.width for layer in layers]), *biases)
        return emit.outputs(emit(op.default, *operands, **around.norm_options(emit)))[: len(layers)]

    def match(around: Surroundings) -> Match:
        return _as_match(layers, around, [layer.node for layer in layers], partial(build, around))

    return with_surroundings(layers[0].x, layers[0].node, match, adds=False)


def _with_gating(site: Gated) -> Match:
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


def _match(anchor: Node, effects: Effects) -> Match | None:
    layer = Layer.of(anchor)
    if not layer:
        return None
    choices = []
    if (gated := find_gated(layer)) and dtype(gated.result) == dtype(anchor):
        choices.append(_with_gating(gated))
    elif not is_activated(layer) and (others := siblings(layer)):
        choices.append(_together([layer, *others[:2]]))
    if not layer.layout and not gated:
        choices += (_with_epilogue(layer, epilogue) for epilogue in find_epilogues(anchor))
    if not layer.is_dense_prefill:
        choices.append(_alone(layer))
    if choices and not layer.keeps_its_dtype:
        raise Decline(AUTOCAST)
    return reduce(Match.or_else, choices) if choices else None


REWRITE = Rewrite("linear", {"linear", "quantized_linear"}, _match, finish=mark_constant_weights)
