"""A warpgroup's products, and the layouts of their results."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from opweld.custom_ops.attention.flash.hopper.loader import ROWS
from opweld.custom_ops.attention.flash.hopper.rings import matrix_at
from opweld.custom_ops.common.tiles import address_4d


@gluon.constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zero_sums(COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.full([ROWS, COLUMNS], 0.0, gl.float32, sums_layout(COLUMNS))


@gluon.jit
def positions_in(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return gl.arange(0, tile.shape[AXIS], gl.SliceLayout(1 - AXIS, tile.type.layout))


@gluon.jit
def begin_products(
    owned: gl.shared_memory_descriptor,
    index: tl.tensor,
    streamed: gl.shared_memory_descriptor,
    passed: tl.tensor,
    spent: tl.tensor = None,
) -> tl.tensor:
    """`owned[index] @ streamed.T`, left running.

    The compiler cannot tell that `passed` is never negative. So it does not keep a descriptor for every 16 channels of
    the own tile in registers, and it gives the result the registers of `spent`, as though that might be added.
    """
    own, transposed = matrix_at(owned, index + (passed >> 31)), streamed.permute((1, 0))
    if spent is None:
        running = hopper.warpgroup_mma(own, transposed, zero_sums(streamed.shape[0]), use_acc=False, is_async=True)
    else:
        running = hopper.warpgroup_mma(own, transposed, spent, use_acc=passed < 0, is_async=True)
    return running


@gluon.jit
def as_operand(tile: tl.tensor, dtype: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A result as the left operand of a product with COLUMNS. Each thread keeps the values that it has."""
    return gl.convert_layout(tile.to(dtype), gl.DotOperandLayout(0, sums_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def scale_rows(sums: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return sums * gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def store_rows(
    target: tl.tuple,
    origin: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    """As `tiles.store_tile`."""
    rows, columns = first + positions_in(tile, 0)[:, None], positions_in(tile, 1)[None, :]
    gl.store(address_4d(target, origin, head, rows, columns), tile, (rows < length) & (columns < WIDTH))
