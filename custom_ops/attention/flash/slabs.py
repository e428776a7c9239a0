"""Heads too wide for a tile, cut into slabs of channels, so that neither shared memory nor registers grow with them.

A product over the channels walks through the slabs. A result that has channels gets a program for each slab, and each
of those computes the scores for itself, unless forward has `kept_weights`. A `place` is (origin, head, first row,
length), as `load_rows` takes them.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot


@triton.jit
def own_slab(SLABS: tl.constexpr) -> tl.tensor:
    """A tile's programs are neighbours, and so meet in L2."""
    return 0 if SLABS == 1 else tl.program_id(0) % SLABS


@triton.jit
def products_by_slab(
    left: tl.tuple,
    left_place: tl.tuple,
    right: tl.tuple,
    right_place: tl.tuple,
    LEFT_ROWS: tl.constexpr,
    RIGHT_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLAB: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`left @ right.T`, for a tile of the rows of each."""
    products = tl.zeros((LEFT_ROWS, RIGHT_ROWS), tl.float32)
    for column in range(0, WIDTH, SLAB):
        lefts = load_rows(left, *left_place, WIDTH, LEFT_ROWS, SLAB, column)
        rights = load_rows(right, *right_place, WIDTH, RIGHT_ROWS, SLAB, column)
        products = dot(lefts, rights.T, PRECISION, products)
    return products


@triton.jit
def row_products(
    left: tl.tuple, right: tl.tuple, place: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr, SLAB: tl.constexpr
) -> tl.tensor:
    """The diagonal of `left @ right.T`, as a column."""
    products = tl.zeros((ROWS, 1), tl.float32)
    for column in tl.range(0, WIDTH, SLAB, num_stages=1):
        lefts = load_rows(left, *place, WIDTH, ROWS, SLAB, column).to(tl.float32)
        rights = load_rows(right, *place, WIDTH, ROWS, SLAB, column).to(tl.float32)
        products += tl.sum(lefts * rights, 1, keep_dims=True)
    return products
