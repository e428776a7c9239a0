"""Launches of the quantised linear layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING, gating_arguments
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tile_source, tma_can_read
from opweld.custom_ops.gemm.quantized import config, eight_bit, kernels
from opweld.custom_ops.gemm.quantized.layers import Layers
from opweld.custom_ops.gemm.quantized.source import Source, source_of
from opweld.custom_ops.layers.glu import launchers as glu
from opweld.custom_ops.layers.norm.prologue import norm_argument, normed_apart
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.gemm.quantized.hopper import launcher as hopper

_DENSE_BLOCK_N, _DENSE_BLOCK_K = 32, 128


def dequantize(out: Tensor, weight: Tensor, layout: str, outputs: int, inputs: int, dtype: torch.dtype) -> None:
    write_dense(out, source_of(weight, layout, outputs, inputs))


def write_dense(out: Tensor, source: Source) -> None:
    N, K = out.shape[-2:]
    launch(
        kernels.write_dense,
        math.prod(out.shape[:-2]) * ceil_div(N, _DENSE_BLOCK_N) * ceil_div(K, _DENSE_BLOCK_K),
        out.device,
        out=out,
        weight=source.tensors,
        N=N,
        F=source.format,
        BLOCK_N=_DENSE_BLOCK_N,
        BLOCK_K=_DENSE_BLOCK_K,
    )


def quantized_linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    layout: str,
    outputs: int,
    bias: Tensor | None,
    residual: Tensor | None,
    *norm: Any,
) -> None:
    if rounding := eight_bit.rounding_layout(layout, x):
        eight_bit.project([out], x, rounding, [weight], [bias], norm, residual)
        return
    source = source_of(weight, layout, outputs, x.shape[-1])
    multiply([out], _normed_rows(x, norm), [source], [bias], residual=residual)


def quantized_linear_backward(grad_x: Tensor, grad: Tensor, weight: Tensor, layout: str, inputs: int) -> None:
    """Training has many rows, so writing one layer's weight out costs little beside the product."""
    outputs = grad.shape[-1]
    dense = empty(grad, (outputs, inputs))
    dequantize(dense, weight, layout, outputs, inputs, grad.dtype)
    torch.mm(grad.reshape(-1, outputs), dense, out=grad_x.view(-1, inputs))


def quantized_qkv(outs: tuple[Tensor, Tensor, Tensor], x: Tensor, *rest: Any) -> None:
    layout, outputs = rest[3:5]
    weights, biases = rest[: len(outputs)], rest[5 : 5 + len(outputs)]
    if rounding := eight_bit.rounding_layout(layout, x):
        eight_bit.project(outs[: len(outputs)], x, rounding, weights, biases, rest[8:])
        return
    sources = [source_of(weight, layout, width, x.shape[-1]) for weight, width in zip(weights, outputs, strict=True)]
    multiply(outs[: len(outputs)], _normed_rows(x, rest[8:]), sources, biases)


def quantized_gate_up(
    out: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, layout: str, outputs: int, *rest: Any
) -> None:
    biases, gating, weights = rest[:2], rest[2:6], [gate_weight] if up_weight is None else [gate_weight, up_weight]
    if rounding := eight_bit.rounding_layout(layout, x):
        eight_bit.project([out], x, rounding, weights, biases, rest[6:], gating=gating)
        return
    rows, clamped = _normed_rows(x, rest[6:]), gating[2] is not None
    gate, *up = (source_of(weight, layout, 2 * outputs // len(weights), x.shape[-1]) for weight in weights)
    if up:
        multiply([out], rows, [gate, *up], biases, gating=gating, clamped=clamped)
    elif outputs % gate.format.strip == 0:
        first_up_strip = outputs // gate.format.strip
        multiply([out], rows, [gate, gate], biases, gating=gating, first_up_strip=first_up_strip, clamped=clamped)
    else:
        # The up layer starts within a strip, so no thread would hold both halves of a result.
        both = empty(x, (*x.shape[:-1], 2 * outputs), torch.float32)
        bias = torch.cat([both.new_zeros(outputs) if bias is None else bias for bias in biases])
        multiply([both], rows, [gate], [bias], clamped=clamped)
        glu.gated_activation(out, *both.chunk(2, -1), *gating)


def _normed_rows(x: Tensor, norm: Sequence[Any]) -> Tensor:
    return normed_apart(x, norm_argument(*norm)).reshape(1, -1, x.shape[-1])


def multiply(
    outs: Sequence[Tensor],
    x: Tensor,
    sources: Sequence[Source],
    biases: Sequence[Tensor | None],
    *,
    residual: Tensor | None = None,
    gating: Sequence[Any] | None = None,
    first_up_strip: int = 0,
    clamped: bool = False,
    out_strides: tuple[int, ...] | None = None,
) -> None:
    """x is [batch, M, K], with a weight for each of the batch. The outputs are contiguous, or else one."""
    (batch, M, _), gpu, format = x.shape, device_info(x.device), sources[0].format
    if batch * M == 0:
        return
    widths, halves = tuple(out.shape[-1] for out in outs), 2 if gating else 1
    epilogue = {"residual": strided_rows(residual, widths[0]), **(gating_arguments(*gating) if gating else NO_GATING)}

    def in_slots(size: int) -> Layers:
        count, biased = sum(ceil_div(halves * width, size) for width in widths), (bias is not None for bias in biases)
        return Layers(len(sources), widths, tuple(biased), count, first_up_strip, clamped)

    if gpu.specializes_warps and hopper.fits(x[0], sources[0]):
        hopper.multiply(outs, x[0], sources, biases, in_slots(hopper.config.SLOT), epilogue)
        return
    tiles = config.linear_tiles(gpu, x.dtype, format, M, batch * halves * sum(widths))
    x, layers = x[None], in_slots(tiles.block_n)
    partials_shape = (batch, M, layers.num_pid_n, tiles.split_k, tiles.block_n)
    arguments = {
        "outs": tuple(outs),
        "out_strides": out_strides,
        "partials": empty(x, partials_shape, torch.float32) if tiles.split_k > 1 else None,
        "weights": tuple(source.tensors for source in sources),
        # A layer without a bias is given its output, which is not read: Triton cannot pass a None here.
        "biases": tuple((outs[0], 0, 0) if bias is None else strided(bias, rank=2) for bias in biases),
        "x": tile_source(x, tiles.block_m, tiles.block_k, tiles.tma and tma_can_read(x)),
        "M": M,
        **epilogue,
        "F": format,
        "L": layers,
        "SPLIT_K": tiles.split_k,
        "K_PER_SPLIT": tiles.k_per_split(format.inputs),
        "PREFETCHES": tiles.prefetched_tiles,
        "PRECISION": dot_precision(x.dtype),
        **tiles.arguments(),
        **pdl_options(gpu),
    }

    def run(programs: int, **own: Any) -> None:
        launch(kernels.quantized_gemm, batch * programs * layers.num_pid_n, x.device, **arguments | own)

    run(ceil_div(M, tiles.block_m) * tiles.split_k, EPILOGUE=tiles.split_k == 1)
    if tiles.split_k > 1:
        run(ceil_div(M, config.REDUCE_BLOCK_M), x=None, BLOCK_M=config.REDUCE_BLOCK_M, EPILOGUE=True)
