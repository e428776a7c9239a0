"""Split-D: heads too wide for a tile are cut into blocks of channels, so that shared memory and registers stay bounded.

A product over the channels loops over those blocks. A result that has channels gets a program for each, and each of
those splits computes the scores for itself, unless there is room for `saved_probs` or `saved_grads`. A `place` is
(origin, head, first row, length), as `load_rows` takes them.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot


@triton.jit
def split_d_idx(SPLIT_D: tl.constexpr) -> tl.tensor:
    """A tile's programs are neighbours, and so meet in L2."""
    return 0 if SPLIT_D == 1 else tl.program_id(0) % SPLIT_D


@triton.jit
def dot_split_d(
    left: tl.tuple,
    left_place: tl.tuple,
    right: tl.tuple,
    right_place: tl.tuple,
    LEFT_ROWS: tl.constexpr,
    RIGHT_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`left @ right.T`, for a tile of the rows of each."""
    acc = tl.zeros((LEFT_ROWS, RIGHT_ROWS), tl.float32)
    for start_d in range(0, WIDTH, BLOCK_D):
        lefts = load_rows(left, *left_place, WIDTH, LEFT_ROWS, BLOCK_D, start_d)
        rights = load_rows(right, *right_place, WIDTH, RIGHT_ROWS, BLOCK_D, start_d)
        acc = dot(lefts, rights.T, PRECISION, acc)
    return acc


@triton.jit
def row_dots(
    left: tl.tuple, right: tl.tuple, place: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """The diagonal of `left @ right.T`, as a column."""
    acc = tl.zeros((ROWS, 1), tl.float32)
    for start_d in tl.range(0, WIDTH, BLOCK_D, num_stages=1):
        lefts = load_rows(left, *place, WIDTH, ROWS, BLOCK_D, start_d).to(tl.float32)
        rights = load_rows(right, *place, WIDTH, ROWS, BLOCK_D, start_d).to(tl.float32)
        acc += tl.sum(lefts * rights, 1, keep_dims=True)
    return acc
