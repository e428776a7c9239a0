"""Layers with low-rank adapters, and in training gated MLPs and layers on one input, with or without them.

On Hopper, a layer of many rows goes into one op with its adapter. Any other base keeps its own call, which later
rewrites may fuse, and its adapter is added to the result.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from opweld.fake_impls.lora import MLP_PREFIXES, PREFIXES
from opweld.fake_impls.weight_layout import RowLayout, parse_layout
from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import downstream, rounded, source, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import at_most, dtype, elements, hint, shape, tensor
from opweld.graph_passes.rewrites.adapters import BASES, Adapter, Layer, can_share, layers_on, with_siblings
from opweld.graph_passes.rewrites.epilogues import STEPS_TO_ACTIVATION
from opweld.graph_passes.rewrites.glu import Gating, find_gating
from opweld.graph_passes.rewrites.precision import reason_to_stay

_ops = torch.ops.opweld


def _joins(layer: Layer, fp8: bool) -> bool:
    """Whether its product may move into the op. A graph of varying length may be given few rows to infer from."""
    node, device = layer.base.node, tensor(layer.base.node).device
    trains = tensor(layer.result).requires_grad
    if fp8:
        return trains and not (layer.layout or tensor(layer.base["weight"]).requires_grad or reason_to_stay(layer.base))
    if layer.layout and isinstance(parse_layout(layer.layout), RowLayout):
        return False
    has_kernel = (
        torch.cuda.get_device_capability(device) == (9, 0) and dtype(node) == torch.bfloat16
        if device.type == "cuda" and layer.adapter
        else True
    )
    return has_kernel and (trains or at_most(policy.MIN_JOINED_ROWS, math.prod(shape(node)[:-1])))


def _gating_of(x: Node, precision: torch.dtype) -> Gating | None:
    gating = find_gating(strip(x)) if name_of(strip(x)) == "mul" else None
    return gating if gating and dtype(gating.gate) == dtype(gating.up) == precision else None


def _mlp_from(layer: Layer) -> tuple[list[Layer], Gating] | None:
    """The gate, the up and the down layer, if it is one of the first two."""
    for product in downstream(layer.result, within=STEPS_TO_ACTIVATION + 1, stop=BASES):
        if name_of(product) == "mul" and (gating := _gating_of(product, dtype(layer.base.node))):
            by_result = {source(each.result): each for each in layers_on(layer.x)}
            layers = [by_result.get(gating.gate), by_result.get(gating.up), *layers_on(source(rounded(product)))]
            if len(layers) == 3 and layer in layers[:2] and layers[0] is not layers[1]:
                whole = [each for each in layers if each]
                return (whole, gating) if len(whole) == 3 and can_share(whole) else None
    return None


def _adapter_arguments(adapters: Sequence[Adapter | None], prefixes: Sequence[str], emit: Emitter) -> dict[str, Any]:
    arguments: dict[str, Any] = {"scales": [adapter.scale if adapter else 1.0 for adapter in adapters]}
    for prefix, adapter in zip(prefixes, adapters, strict=False):
        if adapter:
            arguments |= {f"{prefix}a": adapter.a.build(emit), f"{prefix}b": adapter.b.build(emit)}
            arguments |= {"rounds_adapters": adapter.is_rounded, "dropout_p": adapter.dropout_p}
    return arguments


def _noise(adapters: Sequence[Adapter | None], x: Node, emit: Emitter) -> Node | None:
    dropping = [adapter for adapter in adapters if adapter and adapter.dropout_p]
    return emit(_ops.lora_noise.default, x, len(dropping), hint(shape(dropping[0].x)[-1])) if dropping else None


def _arguments(layers: Sequence[Layer], prefixes: Sequence[str], fp8: bool, emit: Emitter) -> dict[str, Any]:
    """Under autocast, the layers work in the dtype of their results."""
    arguments = _adapter_arguments([layer.adapter for layer in layers], prefixes, emit)
    precision = dtype(layers[0].base.node)
    for prefix, layer in zip(prefixes, layers, strict=False):
        weight, bias = layer.base["weight"], layer.base["bias"]
        arguments[f"{prefix}weight"] = weight if layer.layout or fp8 else emit.cast(weight, precision)
        arguments[f"{prefix}bias"] = bias and emit.cast(bias, precision)
    outputs = [hint(shape(layer.result)[-1]) for layer in layers]
    return arguments | {"layout": layers[0].layout, "outputs": outputs, "fp8": fp8}


def _gating_arguments(gating: Gating) -> dict[str, Any]:
    return dict(zip(("activation", "alpha", "limit", "up_offset"), gating.options, strict=True))


def _as_match(layers: Sequence[Layer], results: list[Node], inputs: list[Node], build: Any, fp8: bool) -> Match:
    first, adapters = layers[0], [layer.adapter for layer in layers if layer.adapter]
    widths, size = [hint(shape(layer.result)[-1]) for layer in layers], hint(shape(first.x)[-1])
    rows, profit = elements(first.x) // max(size, 1), policy.lora
    if fp8:
        profit = partial(policy.fp8, rows=rows, outputs=max(widths), inputs=size)
    elif not adapters:
        profit = partial(policy.trained_layers, rows=rows, widths=widths, inputs=size)
    sized = [*(node for layer in layers for node in (layer.x, layer.result)), *(each.a.product for each in adapters)]
    return Match(
        results=results,
        inputs=[*inputs, *(node for layer in layers for node in layer.inputs)],
        build=build,
        dtype=dtype(first.base.node),
        features=[shape(node)[-1] for node in sized],
        profit=profit,
        layers=[layer.base.node for layer in layers if fp8],
        draws=any(adapter.dropout_p for adapter in adapters),
    )


def _as_mlp(layers: list[Layer], gating: Gating, fp8: bool) -> Match:
    adapters, x = [layer.adapter for layer in layers], layers[0].x

    def build(emit: Emitter) -> list[Node]:
        arguments = _arguments(layers, MLP_PREFIXES, fp8, emit) | _gating_arguments(gating)
        arguments |= {"noise": _noise(adapters[:2], x, emit), "down_noise": _noise(adapters[2:], x, emit)}
        return [emit(_ops.gated_mlp.default, emit.cast(x, dtype(layers[0].base.node)), **arguments)]

    return _as_match(layers, [layers[2].result], [x], build, fp8)


def _joined(layers: list[Layer], fp8: bool, gating: Gating | None = None) -> Match:
    """With a `gating`, the input is computed again in backward."""
    x, adapters = gating.gate if gating else layers[0].x, [layer.adapter for layer in layers]

    def build(emit: Emitter) -> list[Node]:
        arguments = _arguments(layers, PREFIXES, fp8, emit) | {"noise": _noise(adapters, x, emit)}
        arguments |= {"up": gating.up, **_gating_arguments(gating)} if gating else {}
        call = emit(_ops.lora_linear.default, emit.cast(x, dtype(layers[0].base.node)), **arguments)
        return emit.outputs(call)[: len(layers)]

    return _as_match(layers, [layer.result for layer in layers], [x, gating.up] if gating else [x], build, fp8)


def _added(adapters: Sequence[Adapter], bases: Sequence[Node], x: Node, emit: Emitter) -> list[Node]:
    arguments = _adapter_arguments(adapters, PREFIXES, emit) | {"noise": _noise(adapters, x, emit)}
    arguments |= {f"{prefix}bias": base for prefix, base in zip(PREFIXES, bases, strict=False)}
    return emit.outputs(emit(_ops.lora_linear.default, emit.cast(x, dtype(bases[0])), None, **arguments))[: len(bases)]


def _apart(layers: list[Layer]) -> Match:
    """The base layers are called anew, side by side, since the first one's result may be needed before the last's."""
    x, precision = layers[0].x, dtype(layers[0].base.node)

    def build(emit: Emitter) -> list[Node]:
        rows, bases = emit.cast(x, precision), []
        for layer in layers:
            weight, bias = layer.base["weight"], layer.base["bias"]
            if layer.layout:
                bases.append(
                    emit(_ops.quantized_linear.default, rows, weight, layer.layout, layer.base["outputs"], bias)
                )
            else:
                bases.append(emit(F.linear, rows, emit.cast(weight, precision), bias and emit.cast(bias, precision)))
        adapted = {layer.adapter: base for layer, base in zip(layers, bases, strict=True) if layer.adapter}
        results = dict(zip(adapted, _added(list(adapted), list(adapted.values()), rows, emit), strict=True))
        return [results[layer.adapter] if layer.adapter else base for layer, base in zip(layers, bases, strict=True)]

    return _as_match(layers, [layer.result for layer in layers], [x], build, False)


def _over_any_base(adapter: Adapter) -> Match:
    return Match(
        results=[adapter.result],
        inputs=[adapter.base, adapter.x, adapter.a.node, adapter.b.node],
        build=partial(_added, [adapter], [adapter.base], adapter.x),
        dtype=dtype(adapter.base),
        features=[shape(node)[-1] for node in (adapter.x, adapter.a.product, adapter.base)],
        profit=policy.lora,
        draws=bool(adapter.dropout_p),
    )


def _match(anchor: Node, effects: Effects, *, adapted: bool, fp8: bool = False) -> Match | None:
    """Takes the sites that have an adapter, or those that have none."""
    if name_of(anchor) == "add":
        adapter = Adapter.of(parse(anchor))
        return _over_any_base(adapter) if adapter and adapter.fits else None
    layer = Layer.of(anchor)
    if not layer or not (
        tensor(anchor).requires_grad or (adapted and any(each.adapter for each in layers_on(layer.x)))
    ):
        return None

    def suits(layers: list[Layer]) -> bool:
        return any(each.adapter for each in layers) == adapted and all(_joins(each, fp8) for each in layers)

    choices, gating = [], _gating_of(layer.x, dtype(anchor)) if tensor(layer.result).requires_grad else None
    if (mlp := _mlp_from(layer)) and suits(mlp[0]):
        choices.append(_as_mlp(*mlp, fp8))
    if gating and suits([layer]) and can_share([layer]):
        choices.append(_joined([layer], fp8, gating))
    siblings = with_siblings(layer) if adapted and can_share([layer]) and layer in layers_on(layer.x) else []
    for layers in [siblings, [layer]][: len(siblings)]:
        if suits(layers):
            choices.append(_joined(layers, fp8))
        elif len(layers) > 1 and any(each.adapter for each in layers) and not fp8:
            choices.append(_apart(layers))
    if layer.adapter and choices and not fp8:
        choices.append(_over_any_base(layer.adapter))
    return reduce(Match.or_else, choices) if choices else None


def _match_siblings(anchor: Node, effects: Effects) -> Match | None:
    """In backward they are one product, with no sum of their input's gradients after it."""
    layer = Layer.of(anchor)
    if not layer or layer.layout or not tensor(layer.x).requires_grad or not tensor(anchor).requires_grad:
        return None
    layers = with_siblings(layer) if can_share([layer]) and layer in layers_on(layer.x) else []
    layers = [each for each in layers if effects.region(each.base.node) == effects.region(anchor)]
    return _joined(layers, False) if len(layers) > 1 and not any(each.adapter for each in layers) else None


REWRITE = Rewrite("lora", {*BASES, "add"}, partial(_match, adapted=True))
IN_FP8 = Rewrite("fp8", BASES, partial(_match, adapted=True, fp8=True), precision="fp8")
MLP = Rewrite("mlp", BASES, partial(_match, adapted=False))
SIBLINGS = Rewrite("linear", {"linear"}, _match_siblings)
