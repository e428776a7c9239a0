"""Launches of the norm kernels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.lookback import lookback_arguments, most_chunks
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.quantization import Quantization
from opweld.custom_ops.layers.norm import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided, strided_rows
from opweld.fake_impls.checks import empty


class Quantized(NamedTuple):
    """The result is rounded to `dtype`, and then to 8 bits."""

    scales: Tensor
    static_scale: Tensor | None
    dtype: torch.dtype
    rounding: Quantization


def rms_norm(out: Tensor, x: Tensor, *settings: Any) -> None:
    add_rms_norm((out, None), x, None, *settings)


def add_rms_norm(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
) -> None:
    normalize(*outputs, x, residual, x.shape[-1], weight, None, eps, weight_offset, round_before_weight, center=False)


def layer_norm(out: Tensor, x: Tensor, *settings: Any) -> None:
    add_layer_norm((out, None), x, None, *settings)


def add_layer_norm(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> None:
    normalize(*outputs, x, residual, math.prod(normalized_shape), weight, bias, eps, 0.0, False, center=True)


def gated_rms_norm(
    out: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str, round_before_weight: bool
) -> None:
    normalize(out, None, x, None, x.shape[-1], weight, None, eps, 0.0, round_before_weight, False, gate, activation)


def modulated_norm(out: Tensor, x: Tensor, *settings: Any) -> None:
    add_modulated_norm((out, None), x, None, None, *settings)


def add_modulated_norm(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    center: bool,
    scale_offset: float,
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    forward = partial(normalize, x_gate=gate, scale=scale, shift=shift, scale_offset=scale_offset)
    forward(*outputs, x, residual, x.shape[-1], weight, bias, eps, 0.0, False, center)


def normalize(
    out: Tensor,
    residual_out: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    N: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    center: bool,
    gate: Tensor | None = None,
    activation: str | None = None,
    *,
    x_gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    scale_offset: float | None = None,
    quantized: Quantized | None = None,
) -> None:
    if x.numel() == 0:
        return
    M, tiles = x.numel() // N, config.forward_tiles(N, modulated=scale is not None)
    num_pid_n = ceil_div(N, tiles.block_n)
    operands = _operands(x, N, weight, eps, weight_offset, center, gate, activation)
    operands |= {"residual": strided_rows(residual, N), "x_gate": _grouped_rows(x_gate, x.shape)}
    wide: dict[str, Any] = dict.fromkeys(("stats", "words", "lag", "BLOCK_CHUNKS"))
    if num_pid_n > most_chunks(tiles.num_warps):
        wide["stats"] = _wide_row_stats(x, M, grad=None, **operands)
    elif num_pid_n > 1:
        chunk_bytes = tiles.block_n * sum(read.itemsize for read in (x, residual) if read is not None)
        wide |= lookback_arguments(x, M, num_pid_n, chunk_bytes, tiles.num_warps)
    launch(
        kernels.norm_forward,
        ceil_div(M, tiles.block_m) * num_pid_n + (wide["lag"] or 0),
        x.device,
        out=out,
        out_scales=quantized and quantized.scales,
        static_scale=quantized and quantized.static_scale,
        OUT_DTYPE=quantized and getattr(tl, str(quantized.dtype).removeprefix("torch.")),
        Q=quantized and quantized.rounding,
        residual_out=residual_out,
        bias=contiguous(bias),
        scale=_grouped_rows(scale, x.shape),
        shift=_grouped_rows(shift, x.shape),
        scale_offset=scale_offset,
        **pdl_options(device_info(x.device)),
        **wide,
        M=M,
        ROUND_BEFORE_WEIGHT=round_before_weight,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        num_warps=tiles.num_warps,
        **operands,
    )


def gated_rms_norm_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str,
) -> None:
    grad_x, grad_gate, grad_weight = outputs
    norm = (x.shape[-1:], weight, None, eps, 0.0, False)
    norm_backward((grad_x, grad_weight, None), grad, None, x, *norm, gate, activation, grad_gate)


def norm_backward(
    outputs: tuple[Tensor, Tensor, Tensor | None],
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    center: bool,
    gate: Tensor | None = None,
    activation: str | None = None,
    grad_gate: Tensor | None = None,
) -> None:
    grad_x, grad_weight, grad_bias = outputs
    if x.numel() == 0:
        grad_weight.zero_()
        if grad_bias is not None:
            grad_bias.zero_()
        return
    N = math.prod(normalized_shape)
    gpu, M = device_info(x.device), x.numel() // N
    bytes_per_column = sum(read.element_size() for read in (x, grad, grad_sum, gate) if read is not None)
    tiles = config.backward_tiles(gpu, N, bytes_per_column)
    num_pid_n = ceil_div(N, tiles.block_n)
    num_pid_m = min(ceil_div(M, tiles.block_m), ceil_div(gpu.num_sms, num_pid_n))
    weight_partials, bias_partials = (
        None if parameter is None else empty(x, (num_pid_m, N), torch.float32) for parameter in (weight, bias)
    )
    operands = _operands(x, N, weight, eps, weight_offset, center, gate, activation)
    operands["grad"] = strided_rows(grad, N)
    launch(
        kernels.norm_backward,
        num_pid_m * num_pid_n,
        x.device,
        grad_x=grad_x,
        grad_gate=grad_gate,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        grad_sum=strided_rows(grad_sum, N),
        stats=_wide_row_stats(x, M, x_gate=None, residual=None, **operands) if num_pid_n > 1 else None,
        M=M,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        NUM_STAGES=tiles.num_stages,
        enable_fp_fusion=N > 1,  # A lone product must cancel its own mean, which an unrounded one does not.
        num_warps=tiles.num_warps,
        **operands,
    )
    for out, partials in ((grad_weight, weight_partials), (grad_bias, bias_partials)):
        if out is not None and partials is not None:
            sum_partials(out, partials, config.PARTIALS_TILE if num_pid_n == 1 else config.WIDE_PARTIALS_TILE)


def _operands(
    x: Tensor,
    N: int,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    center: bool,
    gate: Tensor | None,
    activation: str | None,
) -> dict[str, Any]:
    """The arguments that every norm kernel takes."""
    return {
        "x": strided_rows(x, N),
        "weight": contiguous(weight),
        "N": N,
        "eps": eps,
        "weight_offset": weight_offset,
        "gate": _grouped_rows(gate, x.shape),
        "CENTER": center,
        "ACTIVATION": activation,
    }


def _grouped_rows(tensor: Tensor | None, shape: Sequence[int]) -> tuple[Any, ...] | None:
    """A tensor, broadcast to `shape`, as groups of evenly spaced rows: a sample's tokens, or a token's heads.

    If all rows are evenly spaced they are groups of one, which Triton compiles without the division.
    """
    if tensor is None:
        return None
    rows = tensor.expand(shape)
    axes = [(size, stride) for size, stride in zip(shape[:-1], rows.stride(), strict=False) if size > 1]
    group = 1
    for size, stride in reversed(axes):
        if stride != group * axes[-1][1]:
            break
        group *= size
    else:
        group = 1
    return *(strided(rows.reshape(-1, group, shape[-1])) or ()), group


def _wide_row_stats(like: Tensor, M: int, N: int, eps: float, **operands: Any) -> Tensor:
    num_chunks, device = ceil_div(N, config.WIDE_ROW_CHUNK), like.device
    stats = empty(like, (M, kernels.NUM_STATS.value), torch.float32)
    moments = empty(stats, (M, num_chunks, kernels.NUM_STATS.value))
    shared = {"moments": moments, "N": N, "BLOCK_N": config.WIDE_ROW_CHUNK, **pdl_options(device_info(device))}
    launch(kernels.chunk_moments, M * num_chunks, device, num_warps=8, **shared, **operands)
    launch(
        kernels.merge_moments,
        M,
        device,
        stats=stats,
        eps=eps,
        BLOCK_CHUNKS=config.BLOCK_CHUNKS,
        num_warps=1,
        **shared,
    )
    return stats


def sum_partials(out: Tensor, partials: Tensor, tile: tuple[int, int] = config.PARTIALS_TILE) -> None:
    (M, N), (block_m, block_n) = partials.shape, tile
    launch(
        kernels.sum_partials,
        ceil_div(N, block_n),
        out.device,
        out=out,
        partials=partials,
        M=M,
        N=N,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
