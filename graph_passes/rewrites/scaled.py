"""Scaled products take in what dense ones do: the layers beside them, their gating, or an epilogue."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.matching.effects import Effects, named_arguments
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, hint, shape
from opweld.graph_passes.rewrites.eight_bit import emit_quantized
from opweld.graph_passes.rewrites.epilogues import Epilogue, find_epilogues
from opweld.graph_passes.rewrites.layers import Gated, Layer, concatenated, find_gated, is_activated, siblings

_ops = torch.ops.opweld


def _match(anchor: Node, effects: Effects) -> Match | None:
    layer = Layer.of(anchor)
    if not layer:
        return None
    choices = []
    if (gated := find_gated(layer)) and dtype(gated.result) == dtype(anchor):
        choices.append(_as_match([gated.gate, gated.up], [gated.result], partial(_with_gating, gated)))
    elif not is_activated(layer) and (others := siblings(layer)):
        layers = [layer, *others[:2]]
        choices.append(_as_match(layers, [each.node for each in layers], partial(_together, layers)))
    for epilogue in () if gated else find_epilogues(anchor):
        if not epilogue.activation and (split := _part_by_part(layer, epilogue)):
            choices.append(split)
        build = partial(_with_epilogue, layer, epilogue)
        choices.append(_as_match([layer], [epilogue.result], build, epilogue.residual, epilogue.gate))
    return reduce(Match.or_else, choices) if choices else None


def _as_match(
    layers: list[Layer], results: list[Node], build: Callable[[Emitter], list[Node]], *more: Node | None
) -> Match:
    first = layers[0]
    inputs = [
        first.x,
        first.x_scales,
        *(node for each in layers for node in (each.weight, each.scales, each.bias)),
        *more,
    ]
    features = [shape(each.node)[-1] for each in layers]
    return Match(results, inputs, build, dtype(first.node), features, policy.saves_launches)


def _arguments(layers: list[Layer], count: int, emit: Emitter) -> list[object]:
    """Those with which the ops of `count` layers start."""
    weights, biases = list[Node | None](), list[Node | None]()
    for layer in layers:
        weight, bias = layer.operands(emit)
        weights += weight, layer.own_scales(emit)
        biases.append(bias)
    weights += [None] * (2 * count - len(weights))
    return [layers[0].x, layers[0].x_scales, *weights, dtype(layers[0].node), *biases]


def _with_epilogue(layer: Layer, epilogue: Epilogue, emit: Emitter) -> list[Node]:
    return [emit(_ops.scaled_linear.default, *_arguments([layer], 1, emit), epilogue.residual, **epilogue.options)]


def _part_by_part(layer: Layer, epilogue: Epilogue) -> Match | None:
    """Spares a concatenation, and lets each part be rounded where it is made. Powers of two give the same values."""
    quantizer = layer.x.args[0] if layer.x.args else None
    if not isinstance(quantizer, Node) or opweld_op(quantizer) != "quantize_rows" or layer.has_block_scales:
        return None
    given = named_arguments(quantizer)
    parts = concatenated(given["x"]) if given["format"] == "fp8" and not given.get("static_scale") else []
    if not parts:
        return None

    def build(emit: Emitter) -> list[Node]:
        total, bias, start = epilogue.residual, layer.bias, 0
        for part in parts:
            columns = emit("narrow", layer.weight, 1, start, width := hint(shape(part)[-1]))
            operands = (*emit_quantized(emit, part, "fp8"), columns, layer.scales, dtype(layer.node), bias, total)
            total, bias, start = emit(_ops.scaled_linear.default, *operands, **epilogue.options), None, start + width
        assert total
        return [total]

    inputs = [*parts, layer.weight, layer.scales, layer.bias, epilogue.residual, epilogue.gate]
    features = [shape(each)[-1] for each in (layer.node, *parts)]
    return Match([epilogue.result], inputs, build, dtype(layer.node), features, policy.saves_launches)


def _together(layers: list[Layer], emit: Emitter) -> list[Node]:
    return emit.outputs(emit(_ops.scaled_qkv.default, *_arguments(layers, 3, emit)))[: len(layers)]


def _with_gating(site: Gated, emit: Emitter) -> list[Node]:
    return [emit(_ops.scaled_gate_up.default, *_arguments([site.gate, site.up], 2, emit), *site.gating.options)]


REWRITE = Rewrite("linear", {"scaled_linear"}, _match)
