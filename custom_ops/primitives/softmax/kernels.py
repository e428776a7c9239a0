"""Softmax and its gradient. Each result needs a summary of its whole row, and is elementwise from there.

Forward, the summary is the row's peak and its total of exp(x - peak). Summaries of parts merge: each total is rescaled
to the higher peak. That is the online softmax, which finds both in one reading of a row that registers cannot hold.

Given `grad`, `x` is the softmax's output and the result is `x * (grad - total)`, with the total of `x * grad`. Those
totals merge by the same rule, since their peaks are all equal.
"""

import torch
import triton
import triton.language as tl

from opweld.custom_ops.common.matrices import address, locate_row_block, locate_tile, tiles_over
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import load_float

# No peak is lower, so a part that is all -inf has a total of 0 rather than NaN. A whole row of -inf gives 0 / 0.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _load(
    x: tl.tuple,
    grad: tl.tuple,
    sizes: tl.tuple,
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles of both operands, padded with what adds nothing to a total."""
    inside = (rows < sizes[0]) & (columns < sizes[1])
    values = load_float(address(x, sizes, matrix, rows, columns), inside)
    if x[0].dtype.element_ty != DTYPE:
        values = values.to(DTYPE).to(tl.float32)
    if grad is None:
        values, grads = tl.where(inside, values, -INFINITY), 0.0
    else:
        grads = load_float(address(grad, sizes, matrix, rows, columns), inside)
    return values, grads


@triton.jit
def _summarize(values: tl.tensor, grads: tl.tensor, BACKWARD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if BACKWARD:
        peak, terms = tl.full((values.shape[0], 1), _LOWEST, tl.float32), values * grads
    else:
        peak = tl.maximum(tl.max(values, 1, keep_dims=True), _LOWEST)
        terms = tl.exp(values - peak)
    return peak, tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _finish(
    values: tl.tensor, grads: tl.tensor, peak: tl.tensor, total: tl.tensor, BACKWARD: tl.constexpr
) -> tl.tensor:
    return values * (grads - total) if BACKWARD else tl.exp(values - peak) * (1 / total)


@triton.jit
def softmax_in_registers(
    out: tl.tuple, x: tl.tuple, grad: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """For rows that fit in a tile. The compiler sees that both steps need the same exponentials, and keeps them."""
    matrix, rows, columns, inside = locate_tile(sizes, ROWS, COLUMNS)
    values, grads = _load(x, grad, sizes, matrix, rows, columns, out[0].dtype.element_ty)
    peak, total = _summarize(values, grads, grad is not None)
    tl.store(address(out, sizes, matrix, rows, columns), _finish(values, grads, peak, total, grad is not None), inside)


@triton.jit
def _merge_slices(summaries: tl.tensor, slice_count: tl.tensor, SLICES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    slices = tl.arange(0, SLICES)[None, :]
    peaks = tl.load(summaries + slices, slices < slice_count, _LOWEST)
    totals = tl.load(summaries + SLICES + slices, slices < slice_count, 0.0)
    peak = tl.max(peaks, 1, keep_dims=True)
    return peak, tl.sum(totals * tl.exp(peaks - peak), 1, keep_dims=True)


@triton.jit(do_not_specialize=["slice_count"])
def softmax_online(
    out: tl.tuple,
    x: tl.tuple,
    grad: tl.tuple,
    summaries: tl.tensor,
    sizes: tl.tuple,
    slice_count: tl.tensor,
    SUMMARIZE: tl.constexpr,
    FINISH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walks wide rows twice: to SUMMARIZE them, and to FINISH.

    Too few rows to fill the GPU are shared out in slices, each of every `slice_count`-th tile. The two walks are then
    two launches, with `summaries` [rows, 2, SLICES] between them.
    """
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    band, own_slice = tl.program_id(0) // slice_count, tl.program_id(0) % slice_count
    matrix, rows = locate_row_block(band, sizes, ROWS)
    first_columns = own_slice.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    steps, step_columns = tl.cdiv(tiles_over(sizes[1], COLUMNS) - own_slice, slice_count), slice_count * COLUMNS
    if summaries is not None:
        summaries += (band * ROWS + tl.arange(0, ROWS)[:, None]) * 2 * SLICES

    if SUMMARIZE:
        peak, total = tl.full((ROWS, 1), _LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for step in tl.range(steps, num_stages=STAGES):
            columns = first_columns + tl.cast(step, tl.int64) * step_columns
            values, grads = _load(x, grad, sizes, matrix, rows, columns, DTYPE)
            tile_peak, tile_total = _summarize(values, grads, grad is not None)
            higher = tl.maximum(peak, tile_peak)
            peak, total = higher, total * tl.exp(peak - higher) + tile_total * tl.exp(tile_peak - higher)
    else:
        peak, total = _merge_slices(summaries, slice_count, SLICES)

    if FINISH:
        # Backwards, since what was read last is the likeliest to be in L2. The results are to leave it first.
        for step in tl.range(steps, num_stages=STAGES):
            columns = first_columns + tl.cast(steps - 1 - step, tl.int64) * step_columns
            values, grads = _load(x, grad, sizes, matrix, rows, columns, DTYPE)
            result = _finish(values, grads, peak, total, grad is not None)
            inside = (rows < sizes[0]) & (columns < sizes[1])
            tl.store(address(out, sizes, matrix, rows, columns), result, inside, eviction_policy="evict_first")
    else:
        tl.store(summaries + own_slice, peak)
        tl.store(summaries + SLICES + own_slice, total)
