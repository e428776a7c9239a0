"""Launches of the norm kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.norm import config, kernels
from opweld.custom_ops.runtime.card import card_of
from opweld.custom_ops.runtime.chain import chained
from opweld.custom_ops.runtime.launch import ceil_div, launch, packed, strided_rows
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
) -> None:
    if x.numel() == 0:
        return
    row_count, tiles = x.numel() // width, config.forward_tiles(width)
    chunks = ceil_div(width, tiles.columns)
    operands = _operands(x, width, weight, eps, weight_offset, center) | {"residual": strided_rows(residual, width)}
    launch(
        kernels.norm_forward,
        ceil_div(row_count, tiles.rows) * chunks,
        x.device,
        out=out,
        total=total,
        bias=packed(bias),
        **chained(card_of(x.device)),
        statistics=_statistics(x, row_count, grad=None, **operands) if chunks > 1 else None,
        row_count=row_count,
        ROUND_BEFORE_WEIGHT=round_before_weight,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        num_warps=tiles.warps,
        **operands,
    )


def norm_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    center: bool,
) -> None:
    grad_x, grad_weight, grad_bias = outputs
    if x.numel() == 0:
        grad_weight.zero_()
        grad_bias.zero_()
        return
    width = math.prod(normalized_shape)
    card, row_count = card_of(x.device), x.numel() // width
    tiles = config.backward_tiles(card, width, sum(t.element_size() for t in (x, grad, grad_sum) if t is not None))
    chunks = ceil_div(width, tiles.columns)
    lanes = min(ceil_div(row_count, tiles.rows), ceil_div(card.multiprocessors, chunks))
    weight_partials, bias_partials = (
        None if parameter is None else empty(x, (lanes, width), torch.float32) for parameter in (weight, bias)
    )
    operands = _operands(x, width, weight, eps, weight_offset, center) | {"grad": strided_rows(grad, width)}
    launch(
        kernels.norm_backward,
        lanes * chunks,
        x.device,
        grad_x=grad_x,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        grad_sum=strided_rows(grad_sum, width),
        statistics=_statistics(x, row_count, residual=None, **operands) if chunks > 1 else None,
        row_count=row_count,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
        **operands,
    )
    for out, partials in ((grad_weight, weight_partials), (grad_bias, bias_partials)):
        if partials is not None:
            _sum_partials(out, partials)


def _operands(
    x: Tensor, width: int, weight: Tensor | None, eps: float, weight_offset: float, center: bool
) -> dict[str, Any]:
    """The arguments that every norm kernel takes."""
    return {
        "x": strided_rows(x, width),
        "weight": packed(weight),
        "width": width,
        "eps": eps,
        "weight_offset": weight_offset,
        "CENTER": center,
    }


def _statistics(like: Tensor, row_count: int, **operands: Any) -> Tensor:
    statistics = empty(like, (row_count, kernels.STATISTICS.value), torch.float32)
    launch(
        kernels.wide_row_statistics,
        row_count,
        like.device,
        statistics=statistics,
        COLUMNS=config.WIDE_ROW_CHUNK,
        num_warps=8,
        **operands,
    )
    return statistics


def _sum_partials(out: Tensor, partials: Tensor) -> None:
    row_count, width = partials.shape
    columns = 32
    launch(
        kernels.sum_partials,
        ceil_div(width, columns),
        out.device,
        out=out,
        partials=partials,
        row_count=row_count,
        width=width,
        ROWS=128,
        COLUMNS=columns,
    )
