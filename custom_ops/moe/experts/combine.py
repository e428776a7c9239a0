"""Summing each token's expert rows, in float32 and in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided


@triton.jit
def _row_of(pair: tl.tensor, src_dst: tl.tensor, mask: tl.tensor, row_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A pair's row, and whether it counts."""
    row = pair
    if src_dst is not None:
        row = tl.load(src_dst + pair).to(tl.int64)
    kept = (row >= 0) & (row < row_count)
    if mask is not None:
        kept &= tl.load(mask + pair) == 0
    return row, kept


@triton.jit(do_not_specialize=["row_count"])
def _combine(
    out: tl.tensor,
    rows: tl.tuple,
    weights: tl.tensor,
    src_dst: tl.tensor,
    mask: tl.tensor,
    ids: tl.tensor,
    residual: tl.tuple,
    row_count: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    chunks = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // chunks).to(tl.int64)
    columns = tl.program_id(0) % chunks * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    gdc_wait_and_launch(USE_GDC)
    # As one tile, the rows are all asked for before the first is needed.
    for first in range(0, TOP_K, SLOTS):
        slots = first + tl.arange(0, SLOTS)[:, None]
        pairs = token * TOP_K + tl.minimum(slots, TOP_K - 1)
        own, kept = _row_of(pairs, src_dst, mask, row_count)
        kept &= slots < TOP_K
        if ids is not None:
            experts = tl.load(ids + pairs)
            kept &= (experts >= 0) & (experts < EXPERTS)
        values = load_float(address_2d(rows, own, columns[None, :]), kept & (columns < width)[None, :])
        if weights is not None:
            values *= load_float(weights + pairs, kept)
        total += tl.sum(values, 0)
    total *= scale
    if residual is not None:
        total += load_float(address_2d(residual, token, columns), columns < width)
    tl.store(out + token * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["row_count"])
def _combine_backward(
    grad_rows: tl.tensor,
    grad_weights: tl.tensor,
    grad: tl.tuple,
    rows: tl.tuple,
    weights: tl.tensor,
    src_dst: tl.tensor,
    mask: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    row, kept = _row_of(pair, src_dst, mask, row_count)
    weight = load_float(weights + pair, kept)
    products = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        inside = kept & (columns < width)
        grads = load_float(address_2d(grad, pair // TOP_K, columns), inside) * scale
        products += grads * load_float(address_2d(rows, row, columns), inside)
        tl.store(grad_rows + row * width + columns, grads * weight, inside)
    tl.store(grad_weights + pair, tl.sum(products))


def moe_combine(
    out: Tensor,
    rows: Tensor,
    topk_weights: Tensor,
    src_dst: Tensor | None,
    mask: Tensor | None,
    residual: Tensor | None,
    scale: float,
) -> None:
    launch_combine(out, rows, topk_weights.shape[1], topk_weights, src_dst, mask, residual, scale)


def sum_pairs(
    out: Tensor,
    rows: Tensor,
    topk_ids: Tensor,
    experts: int,
    weights: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    """Sum rows that are in pair order. Those of no expert were never written, and are skipped.

    The weights come in only here, in float32: a weighted row can be past float16's range where the sum is not.
    """
    launch_combine(out, rows, topk_ids.shape[1], weights, residual=residual, ids=topk_ids, experts=experts)


def launch_combine(
    out: Tensor,
    rows: Tensor,
    top_k: int,
    weights: Tensor | None = None,
    src_dst: Tensor | None = None,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    ids: Tensor | None = None,
    experts: int | None = None,
) -> None:
    tokens, width = out.shape
    columns = _columns(width)
    launch(
        _combine,
        tokens * ceil_div(width, columns),
        out.device,
        out=out,
        rows=strided(rows),
        weights=contiguous(weights),
        src_dst=contiguous(src_dst),
        mask=contiguous(mask),
        ids=contiguous(ids),
        residual=strided(residual),
        row_count=rows.shape[0],
        width=width,
        scale=scale,
        EXPERTS=experts,
        TOP_K=top_k,
        SLOTS=min(power_of_two_above(top_k), 8),
        COLUMNS=columns,
        maxnreg=128,  # Left to itself the assembler saves registers, and waits for some loads before it issues others.
        **pdl_options(device_info(out.device)),
    )


def moe_combine_backward(
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    rows: Tensor,
    topk_weights: Tensor,
    src_dst: Tensor | None,
    mask: Tensor | None,
    scale: float,
) -> None:
    grad_rows, grad_weights = outputs
    if src_dst is not None or mask is not None:
        grad_rows.zero_()
    row_count, width = rows.shape
    launch(
        _combine_backward,
        row_count,
        rows.device,
        grad_rows=grad_rows,
        grad_weights=grad_weights,
        grad=strided(grad),
        rows=strided(rows),
        weights=contiguous(topk_weights),
        src_dst=contiguous(src_dst),
        mask=contiguous(mask),
        row_count=row_count,
        width=width,
        scale=scale,
        TOP_K=topk_weights.shape[1],
        COLUMNS=_columns(width),
    )


def _columns(width: int) -> int:
    return min(power_of_two_above(width), 1024)
