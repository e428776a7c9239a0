"""Gradients of the experts' weights and biases: sums over each expert's rows, each owned by one program."""

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.moe import config
from opweld.custom_ops.moe.schedule import expert_bounds, expert_counts, pick
from opweld.custom_ops.runtime.card import card_of
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.custom_ops.runtime.numerics import dot_precision
from opweld.custom_ops.runtime.tensor_cores import dot
from opweld.custom_ops.runtime.tiles import address_2d, address_3d, load_float
from opweld.fake_impls.moe import is_transposed


@triton.jit
def _load_rows(
    tensor: tl.tuple,
    dst_src: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
) -> tl.tensor:
    """Sorted rows of a tensor that is sorted itself or, given PAIRS_PER_ROW, has a row for each token."""
    present = rows < end
    if PAIRS_PER_ROW is not None:
        rows = tl.load(dst_src + rows, present, 0) // PAIRS_PER_ROW
    inside = present[:, None] & (columns[None, :] < WIDTH)
    return tl.load(address_2d(tensor, rows[:, None], columns[None, :]), inside, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def _outer_products(
    out: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    dst_src: tl.tensor,
    sizes: tl.tensor,
    row_count: tl.tensor,
    LEFT_WIDTH: tl.constexpr,
    RIGHT_WIDTH: tl.constexpr,
    LEFT_PAIRS: tl.constexpr,
    RIGHT_PAIRS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[e] = left[rows of e].T @ right[rows of e]`."""
    ROW_TILES: tl.constexpr = (LEFT_WIDTH + ROWS - 1) // ROWS
    COLUMN_TILES: tl.constexpr = (RIGHT_WIDTH + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // (ROW_TILES * COLUMN_TILES)
    left_columns = tl.program_id(0) // COLUMN_TILES % ROW_TILES * ROWS + tl.arange(0, ROWS)
    right_columns = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)
    begins, ends = expert_bounds(sizes, row_count, EXPERTS, PADDED_EXPERTS)
    end = pick(ends, expert)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(pick(begins, expert), end, DEPTH):
        rows = first + tl.arange(0, DEPTH)
        lefts = _load_rows(left, dst_src, rows, end, left_columns, LEFT_WIDTH, LEFT_PAIRS)
        rights = _load_rows(right, dst_src, rows, end, right_columns, RIGHT_WIDTH, RIGHT_PAIRS)
        total = dot(lefts.T, rights, PRECISION, total)
    inside = (left_columns[:, None] < LEFT_WIDTH) & (right_columns[None, :] < RIGHT_WIDTH)
    tl.store(address_3d(out, expert, left_columns[:, None], right_columns[None, :]), total, inside)


@triton.jit(do_not_specialize=["row_count"])
def _row_sums(
    out: tl.tensor,
    grad: tl.tuple,
    pair_weights: tl.tensor,
    dst_src: tl.tensor,
    sizes: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // COLUMN_TILES
    columns = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)
    begins, ends = expert_bounds(sizes, row_count, EXPERTS, PADDED_EXPERTS)
    end = pick(ends, expert)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(pick(begins, expert), end, ROWS):
        rows = first + tl.arange(0, ROWS)
        grads = _load_rows(grad, dst_src, rows, end, columns, WIDTH, PAIRS_PER_ROW).to(tl.float32)
        if pair_weights is not None:
            grads *= load_float(pair_weights + tl.load(dst_src + rows, rows < end, 0), rows < end)[:, None]
        totals += grads
    tl.store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(totals, 0), columns < WIDTH)


def parameter_gradients(
    grad_weight: Tensor,
    grad_bias: Tensor | None,
    grad: Tensor,
    x: Tensor,
    sizes: Tensor,
    row_count: int,
    *,
    dst_src: Tensor | None = None,
    pairs_per_grad: int | None = None,
    pairs_per_input: int | None = None,
    bias_weights: Tensor | None = None,
) -> None:
    """Gradients of `x @ weight[e].T + bias[e]`. `pairs_per_...` says that an operand has a row for each token."""
    shared = {"dst_src": dst_src, "sizes": sizes.contiguous(), "row_count": row_count, **expert_counts(sizes)}
    experts, tiles = sizes.shape[0], config.weight_grad_tiles(card_of(x.device), x.dtype)
    operands = [(grad, pairs_per_grad), (x, pairs_per_input)]
    if is_transposed(grad_weight):
        grad_weight, operands = grad_weight.mT, operands[::-1]
    (left, left_pairs), (right, right_pairs) = operands
    launch(
        _outer_products,
        experts * ceil_div(left.shape[1], tiles.rows) * ceil_div(right.shape[1], tiles.columns),
        x.device,
        out=strided(grad_weight),
        left=strided(left),
        right=strided(right),
        LEFT_WIDTH=left.shape[1],
        RIGHT_WIDTH=right.shape[1],
        LEFT_PAIRS=left_pairs,
        RIGHT_PAIRS=right_pairs,
        PRECISION=dot_precision(x.dtype),
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **shared,
    )
    if grad_bias is not None:
        columns = 128
        launch(
            _row_sums,
            experts * ceil_div(grad.shape[1], columns),
            x.device,
            out=grad_bias,
            grad=strided(grad),
            pair_weights=bias_weights,
            WIDTH=grad.shape[1],
            PAIRS_PER_ROW=pairs_per_grad,
            ROWS=32,
            COLUMNS=columns,
            **shared,
        )
