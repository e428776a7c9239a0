"""Gradients of the experts' weights and biases: sums over each expert's rows, each owned by one program."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.ragged import has_ragged_descriptor, load_rows, ragged_source
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import load_float, store_tile, tile_source, tma_can_read
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.schedule import expert_bounds, expert_counts, pick
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.experts import is_transposed


@triton.jit
def _rows_of(
    expert: tl.tensor, sizes: tl.tensor, row_count: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first, and how many."""
    begins, ends = expert_bounds(sizes, row_count, EXPERTS, PADDED_EXPERTS)
    return pick(begins, expert), pick(ends - begins, expert)


@triton.jit(do_not_specialize=["row_count"])
def _outer_products(
    out: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    sizes: tl.tensor,
    row_count: tl.tensor,
    LEFT_WIDTH: tl.constexpr,
    RIGHT_WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """`out[e] = left[rows of e].T @ right[rows of e]`.

    An expert has few rows, so a tile's first loads and its store are much of its time. A program therefore takes a RUN
    of tiles in one flattened loop, where those overlap the neighbouring tiles' products.
    """
    ROW_TILES: tl.constexpr = (LEFT_WIDTH + ROWS - 1) // ROWS
    COLUMN_TILES: tl.constexpr = (RIGHT_WIDTH + COLUMNS - 1) // COLUMNS
    RUNS: tl.constexpr = (COLUMN_TILES + RUN - 1) // RUN
    expert = tl.program_id(0) // (ROW_TILES * RUNS)
    row, first_tile = tl.program_id(0) // RUNS % ROW_TILES * ROWS, tl.program_id(0) % RUNS * RUN
    begin, count = _rows_of(expert, sizes, row_count, EXPERTS, PADDED_EXPERTS)
    steps = tl.maximum(tl.cdiv(count, DEPTH), 1)
    tl.assume(steps > 0)

    for tile in tl.range(first_tile, tl.minimum(first_tile + RUN, COLUMN_TILES), flatten=RUN > 1):
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            lefts = load_rows(left, begin, 0, step * DEPTH, count, LEFT_WIDTH, DEPTH, ROWS, row)
            rights = load_rows(right, begin, 0, step * DEPTH, count, RIGHT_WIDTH, DEPTH, COLUMNS, tile * COLUMNS)
            total = accumulate(lefts.T, rights, PRECISION, total)
        if isinstance(out, tl.tensor_descriptor):
            out.store([0, expert, row, tile * COLUMNS], total.to(out.dtype).reshape(1, 1, ROWS, COLUMNS))
        else:
            store_tile(out, 0, expert, row, LEFT_WIDTH, RIGHT_WIDTH, total, tile * COLUMNS)


@triton.jit(do_not_specialize=["row_count"])
def _row_sums(
    out: tl.tensor,
    grad: tl.tuple,
    pair_weights: tl.tensor,
    dst_src: tl.tensor,
    sizes: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, column = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES * COLUMNS
    begin, count = _rows_of(expert, sizes, row_count, EXPERTS, PADDED_EXPERTS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        grads = load_rows(grad, begin, 0, first, count, WIDTH, ROWS, COLUMNS, column).to(tl.float32)
        if pair_weights is not None:
            rows = first + tl.arange(0, ROWS)
            grads *= load_float(pair_weights + tl.load(dst_src + begin + rows, rows < count, 0), rows < count)[:, None]
        totals += grads
    columns = column + tl.arange(0, COLUMNS)
    tl.store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(totals, 0), columns < WIDTH)


def weight_gradient(out: Tensor, grad: Tensor, x: Tensor, sizes: Tensor) -> None:
    """Of `x @ weight[e].T`, for rows that are sorted by expert."""
    left, right = grad[None, None], x[None, None]
    if is_transposed(out):
        out, left, right = out.mT, right, left
    gpu = device_info(x.device)
    tma = gpu.has_tma and x.dtype != torch.float32 and tma_can_read(out[None], left, right)
    tma = tma and has_ragged_descriptor(left) and has_ragged_descriptor(right)
    tiles, run = config.weight_grad_tiles(gpu, x.dtype, tma)
    launch(
        _outer_products,
        out.shape[0] * ceil_div(left.shape[3], tiles.rows) * ceil_div(right.shape[3], run * tiles.columns),
        x.device,
        out=tile_source(out[None], tiles.rows, tiles.columns, tma),
        left=ragged_source(left, tiles.depth, tiles.rows, tma),
        right=ragged_source(right, tiles.depth, tiles.columns, tma),
        LEFT_WIDTH=left.shape[3],
        RIGHT_WIDTH=right.shape[3],
        PRECISION=dot_precision(x.dtype),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth,
        RUN=run,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **_grouping(sizes, grad),
    )


def bias_gradient(
    out: Tensor, grad: Tensor, sizes: Tensor, pair_weights: Tensor | None = None, dst_src: Tensor | None = None
) -> None:
    """Each sorted row may be weighted by its pair's weight."""
    rows, columns = 32, 128
    launch(
        _row_sums,
        sizes.shape[0] * ceil_div(grad.shape[1], columns),
        grad.device,
        out=out,
        grad=ragged_source(grad[None, None], rows, columns, False),
        pair_weights=pair_weights,
        dst_src=dst_src,
        WIDTH=grad.shape[1],
        ROWS=rows,
        COLUMNS=columns,
        **_grouping(sizes, grad),
    )


def _grouping(sizes: Tensor, rows: Tensor) -> dict[str, Any]:
    return {"sizes": sizes.contiguous(), "row_count": rows.shape[0], **expert_counts(sizes)}
