"""Launches of the norm kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.layers.norm import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided, strided_rows
from opweld.fake_impls.checks import empty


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
    _forward(*outputs, x, residual, x.shape[-1], weight, None, eps, weight_offset, round_before_weight, center=False)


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
    _forward(*outputs, x, residual, math.prod(normalized_shape), weight, bias, eps, 0.0, False, center=True)


def gated_rms_norm(
    out: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str, round_before_weight: bool
) -> None:
    _forward(out, None, x, None, x.shape[-1], weight, None, eps, 0.0, round_before_weight, False, gate, activation)


def _forward(
    out: Tensor,
    total: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    width: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    center: bool,
    gate: Tensor | None = None,
    activation: str | None = None,
) -> None:
    if x.numel() == 0:
        return
    row_count, tiles = x.numel() // width, config.forward_tiles(width)
    chunks = ceil_div(width, tiles.columns)
    operands = _operands(x, width, weight, eps, weight_offset, center, gate, activation)
    operands["residual"] = strided_rows(residual, width)
    launch(
        kernels.norm_forward,
        ceil_div(row_count, tiles.rows) * chunks,
        x.device,
        out=out,
        total=total,
        bias=contiguous(bias),
        **pdl_options(device_info(x.device)),
        statistics=_statistics(x, row_count, grad=None, **operands) if chunks > 1 else None,
        row_count=row_count,
        ROUND_BEFORE_WEIGHT=round_before_weight,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        num_warps=tiles.warps,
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
    width = math.prod(normalized_shape)
    gpu, row_count = device_info(x.device), x.numel() // width
    bytes_per_column = sum(read.element_size() for read in (x, grad, grad_sum, gate) if read is not None)
    tiles = config.backward_tiles(gpu, width, bytes_per_column)
    chunks = ceil_div(width, tiles.columns)
    lanes = min(ceil_div(row_count, tiles.rows), ceil_div(gpu.num_sms, chunks))
    weight_partials, bias_partials = (
        None if parameter is None else empty(x, (lanes, width), torch.float32) for parameter in (weight, bias)
    )
    operands = _operands(x, width, weight, eps, weight_offset, center, gate, activation)
    operands["grad"] = strided_rows(grad, width)
    launch(
        kernels.norm_backward,
        lanes * chunks,
        x.device,
        grad_x=grad_x,
        grad_gate=grad_gate,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        grad_sum=strided_rows(grad_sum, width),
        statistics=_statistics(x, row_count, residual=None, **operands) if chunks > 1 else None,
        row_count=row_count,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        STAGES=tiles.stages,
        enable_fp_fusion=width > 1,  # A lone product must cancel its own mean, which an unrounded one does not.
        num_warps=tiles.warps,
        **operands,
    )
    for out, partials in ((grad_weight, weight_partials), (grad_bias, bias_partials)):
        if out is not None and partials is not None:
            sum_partials(out, partials, config.PARTIALS_TILE if chunks == 1 else config.WIDE_PARTIALS_TILE)


def _operands(
    x: Tensor,
    width: int,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    center: bool,
    gate: Tensor | None,
    activation: str | None,
) -> dict[str, Any]:
    """The arguments that every norm kernel takes."""
    return {
        "x": strided_rows(x, width),
        "weight": contiguous(weight),
        "width": width,
        "eps": eps,
        "weight_offset": weight_offset,
        "gate": None if gate is None else _grouped_rows(gate),
        "CENTER": center,
        "ACTIVATION": activation,
    }


def _grouped_rows(gate: Tensor) -> tuple[Any, ...]:
    """A gate that is a part of a wider projection has gaps between its tokens that it does not have between its heads.

    Evenly spaced rows are groups of one, which Triton compiles without the division.
    """
    evenly_spaced = gate.dim() < 3 or gate.stride(-3) == gate.shape[-2] * gate.stride(-2)
    group = 1 if evenly_spaced else gate.shape[-2]
    return *(strided(gate.reshape(-1, group, gate.shape[-1])) or ()), group


def _statistics(like: Tensor, row_count: int, width: int, eps: float, **operands: Any) -> Tensor:
    chunks, device = ceil_div(width, config.WIDE_ROW_CHUNK), like.device
    statistics = empty(like, (row_count, kernels.STATISTICS.value), torch.float32)
    moments = empty(statistics, (row_count, chunks, kernels.STATISTICS.value))
    shared = {"moments": moments, "width": width, "COLUMNS": config.WIDE_ROW_CHUNK, **pdl_options(device_info(device))}
    launch(kernels.chunk_moments, row_count * chunks, device, num_warps=8, **shared, **operands)
    launch(
        kernels.merge_moments,
        row_count,
        device,
        statistics=statistics,
        eps=eps,
        CHUNKS=config.MERGED_CHUNKS,
        num_warps=1,
        **shared,
    )
    return statistics


def sum_partials(out: Tensor, partials: Tensor, tile: tuple[int, int] = config.PARTIALS_TILE) -> None:
    (row_count, width), (rows, columns) = partials.shape, tile
    launch(
        kernels.sum_partials,
        ceil_div(width, columns),
        out.device,
        out=out,
        partials=partials,
        row_count=row_count,
        width=width,
        ROWS=rows,
        COLUMNS=columns,
    )
