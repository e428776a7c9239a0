"""The launches of layers with adapters.

On Hopper the update joins the base product: `[x | low] @ [weight | b].T` is one more step of K, and likewise in
backward. Anywhere else it is added in a pass over the base's result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING, gating_arguments
from opweld.custom_ops.common.dropout import keep_scale
from opweld.custom_ops.gemm.dense import launchers as dense
from opweld.custom_ops.gemm.dense import tiled
from opweld.custom_ops.gemm.dense.epilogue import Epilogue, Extension
from opweld.custom_ops.gemm.fp8 import launchers as fp8
from opweld.custom_ops.gemm.lora import config, passes, updates
from opweld.custom_ops.gemm.lora.passes import Sum
from opweld.custom_ops.gemm.quantized.launchers import dequantize
from opweld.custom_ops.layers.glu import launchers as glu
from opweld.custom_ops.layers.norm.prologue import NO_NORM
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.checks import empty
from opweld.fake_impls.lora import Group

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.gemm.dense.hopper import launcher as hopper


def lora_down(low: Tensor, x: Tensor, *rest: Any) -> None:
    factors, (_, noise, dropout_p) = [a.transpose(0, 1) for a in rest[:3] if a is not None], rest[3:]
    if low.numel():
        parts, _ = passes.multiply(_rows(x), factors, low, True, noise, dropout_p)
        passes.add_up([Sum(_rows(low), parts.flatten(1, 2), keep_scale(dropout_p), by_token=True)], splits_vary=True)


def adapted_linear(outputs: Sequence[Tensor], x: Tensor, low: Tensor | None, keeps: bool, *rest: Any) -> None:
    if not x.numel():
        return
    group, rows = _dequantized(Group.of(rest), x), _rows(x)
    layers, outs = [(layer.weight, layer.bias) for layer in group.layers], outputs[: len(group.layers)]
    if _joins(group, rows) and (group.fp8 or hopper.fits(rows, layers)):
        extension = None if low is None else _extension(group, low, x)
        multiply = fp8.project if group.fp8 else hopper.multiply
        if group.gating:
            epilogue = Epilogue(gating_arguments(*group.gating), layers[1])
            multiply([outputs[2], *outs[: 2 * keeps]], layers[:1], rows, epilogue, extension)
        else:
            multiply(outs, layers, rows, Epilogue(), extension)
        return

    if group.gating and not keeps:
        outs = [empty(outputs[2]) for _ in layers]
    bases = _base_results(outs, rows, group)
    adapted = [group.layers[index] for index in group.adapted]
    adapters = [] if low is None else [(low[n], layer.b, layer.scale) for n, layer in enumerate(adapted)]
    if group.gating and len(adapters) == 2:
        updates.add_to_results(outs if keeps else None, bases, adapters, group.gating, outputs[2])
        return
    if adapters:
        updates.add_to_results([outs[n] for n in group.adapted], [bases[n] for n in group.adapted], adapters)
    if group.gating:
        glu.gated_activation(outputs[2], *outs, *group.gating)


def _base_results(outs: Sequence[Tensor], rows: Tensor, group: Group) -> Sequence[Tensor]:
    layers = [(layer.weight, layer.bias) for layer in group.layers]
    if layers[0][0] is None:
        return [bias for _, bias in layers]
    if group.fp8:
        fp8.project(outs, layers, rows)
    else:
        dense.project(outs, layers, rows, NO_NORM, Epilogue())
    return outs


def _extension(group: Group, low: Tensor, x: Tensor) -> Extension:
    """Each layer has its own rows of both. A gate and its up layer share a product, and so have their own columns."""
    (_, M, period), count, gated = low.shape, len(group.layers), group.gating is not None
    rank, of_low, of_b = (period, None, None) if low.dtype == x.dtype else (config.TERMS * period, 1, 2)
    width = _padded(rank * (1 + gated))
    lows = empty(x, (1 if gated else count, M, width))
    factors, sums, first = empty(x, (sum(layer.outputs for layer in group.layers), width)), list[Sum](), 0
    for index, layer in enumerate(group.layers):
        start, rows = gated * index * rank, factors[first : first + layer.outputs]
        columns = lows[0][:, start : width if index else rank] if gated else lows[index]
        if layer.a is None:
            sums += Sum(columns, None, by_token=True), Sum(rows, None)
        else:
            own = low[group.adapted.index(index)]
            sums.append(Sum(columns, own[None], by_token=True, period=period, remainder=of_low))
            sums.append(Sum(rows, layer.b[None], layer.scale, start, period=period, remainder=of_b))
        first += layer.outputs
    passes.add_up(sums)
    return _rows(lows), factors


def adapted_linear_backward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    x, up, low, noise, dropout_p, needs_x, _ = arguments[3:10]
    if not x.numel():
        for output in outputs:
            output.zero_()
        return
    group, needs_x = Group.of(arguments[10:]), needs_x or up is not None
    group, grads = (
        _dequantized(group, x) if needs_x else group,
        [_rows(grad) for grad in arguments[: len(group.layers)]],
    )
    results, weights = [out if out.numel() else None for out in outputs[:3]], [layer.weight for layer in group.layers]
    adapted = [group.layers[index] for index in group.adapted]
    by_warpgroups = needs_x and _joins(group, _rows(x)) and (group.fp8 or hopper.fits_transposed(grads, weights))

    extension, grad_lows = None, list[Tensor]()
    if low is not None:
        grad_lows, sums = _through_b(outputs[4::2], grads, group, low)
        if by_warpgroups and not dropout_p:
            extension, more = _backward_extension(group, grad_lows, sums, x)
            sums += more
        passes.add_up(sums)
    adapters = [
        (grad, layer.a.transpose(0, 1), keep_scale(dropout_p)) for grad, layer in zip(grad_lows, adapted, strict=True)
    ]

    if by_warpgroups and not group.fp8 and (extension or not adapters):
        gating = gating_arguments(*group.gating) if group.gating else NO_GATING
        hopper.multiply_transposed(results, grads, weights, (x, up) if group.gating else None, gating, extension)
    elif needs_x:
        base = _base_gradient(outputs[0], grads, group, by_warpgroups, extension)
        adapters = [] if extension else adapters
        if adapters or group.gating:
            updates.add_to_gradient(results, base, adapters, (x, up), group.gating, noise, dropout_p)

    if low is not None:
        parts, _ = passes.multiply(_rows(outputs[2] if group.gating else x), grad_lows, low, False, noise, dropout_p)
        targets = (outputs[3 + 2 * index].transpose(0, 1) for index in group.adapted)
        passes.add_up([Sum(target, parts[:, n], keep_scale(dropout_p)) for n, target in enumerate(targets)])


def _through_b(
    grad_bs: Sequence[Tensor], grads: Sequence[Tensor], group: Group, low: Tensor
) -> tuple[list[Tensor], list[Sum]]:
    """The gradients of `low`, and the sums that will fill them and those of each b."""
    (count, M, rank), grad_lows, sums = low.shape, [], list[Sum]()
    side_by_side = empty(low, (M, _padded(count * rank)))
    for n, index in enumerate(group.adapted):
        layer, grad = group.layers[index], grads[index]
        resident = layer.b if rank * low.itemsize <= config.MOST_ONE_PASS_BYTES else None
        of_b, of_low = passes.multiply(grad, [low[n][:, : len(layer.a)]], low, False, resident=resident)
        if of_low is None:
            of_low = passes.multiply(grad, [layer.b], low, True)[0][:, 0]
        columns = side_by_side[:, n * rank : (n + 1) * rank if n < count - 1 else None]
        sums += Sum(columns, of_low, layer.scale, by_token=True), Sum(grad_bs[index], of_b[:, 0], layer.scale)
        grad_lows.append(columns[:, : len(layer.a)])
    return grad_lows, sums


def _backward_extension(
    group: Group, grad_lows: Sequence[Tensor], sums: Sequence[Sum], x: Tensor
) -> tuple[Extension, list[Sum]]:
    """The gradients of `low` side by side in 16 bits, and each a below the last, with the sums that fill them."""
    M, width, more, first = len(grad_lows[0]), grad_lows[0].stride(0), [], 0
    is_rounded = grad_lows[0].dtype == x.dtype
    # They lie as the weight does in the product: in FP8 that is transposed.
    factors = empty(x, (x.shape[-1], width)).transpose(0, 1) if group.fp8 else empty(x, (width, x.shape[-1]))
    lows = grad_lows[0].as_strided((M, width), (width, 1)) if is_rounded else empty(x, (M, width))
    for index, own in zip(group.adapted, sums[0::2], strict=True):
        last = first + own.target.shape[1]
        more.append(Sum(factors[first:last].transpose(0, 1), group.layers[index].a.transpose(0, 1)[None]))
        more += [] if is_rounded else [own._replace(target=lows[:, first:last])]
        first = last
    return (lows, factors), more


def _base_gradient(
    grad_x: Tensor, grads: Sequence[Tensor], group: Group, by_warpgroups: bool, extension: Extension | None
) -> Tensor | None:
    """Each layer's product adds the gradient so far as its residual. In FP8, the last takes the extension."""
    weights, total = [layer.weight for layer in group.layers], None
    if weights[0] is None:
        return None
    if by_warpgroups and not group.fp8:
        hopper.multiply_transposed([grad_x], grads, weights, None, NO_GATING, None)
        return grad_x
    for index, (grad, weight) in enumerate(zip(grads, weights, strict=True), 1):
        out = grad_x if index == len(grads) else empty(grad_x)
        layer, epilogue = (weight.transpose(0, 1), None), Epilogue(residual=total)
        if group.fp8:
            own = (extension[0], extension[1].transpose(0, 1)) if extension and out is grad_x else None
            fp8.project([out], [layer], grad, epilogue, own)
        else:
            tiled.multiply_layer(out, layer, grad, epilogue)
        total = out
    return total


def _joins(group: Group, rows: Tensor) -> bool:
    """In float16, a scaled factor could overflow where eager's update does not."""
    is_dense = group.layers[0].weight is not None and len(rows) > config.FEW_ROWS
    fits = rows.dtype == torch.bfloat16 or (rows.dtype == torch.float16 and not group.adapted)
    if is_dense and group.fp8:
        fits &= fp8.fits([(layer.weight, layer.bias) for layer in group.layers])
    return device_info(rows.device).specializes_warps and is_dense and fits


def _dequantized(group: Group, x: Tensor) -> Group:
    """Training has many rows, so writing a group's weights out costs little beside their products."""
    layers = list(group.layers)
    for index, layer in enumerate(layers if group.layout else ()):
        layers[index] = layer._replace(weight=empty(x, (layer.outputs, x.shape[-1])))
        dequantize(layers[index].weight, layer.weight, str(group.layout), layer.outputs, x.shape[-1], x.dtype)
    return group._replace(layers=layers, layout=None)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _padded(rank: int) -> int:
    return ceil_div(rank, config.JOINED_RANK_STEP) * config.JOINED_RANK_STEP
