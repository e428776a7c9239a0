"""A warpgroup's matmuls (wgmma), and the layouts of their accumulators."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from opweld.custom_ops.common.hopper.pipeline import matrix_at
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_4d

WGMMA_M = gl.constexpr(64)
"""The rows that one consumer owns."""


@gluon.constexpr_function
def acc_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """A warp has 16 rows."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def coalesced_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """For 16-bit values in global memory: a thread has 16 bytes of a row, and a warp whole runs of `columns`."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])


@gluon.jit
def zero_acc(COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.full([16 * gl.num_warps(), COLUMNS], 0.0, gl.float32, acc_layout(COLUMNS, gl.num_warps()))


@gluon.jit
def empty_softmax(COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`row_max` and `row_sum` for scores of so many COLUMNS."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.SliceLayout(1, acc_layout(COLUMNS, gl.num_warps()))
    return gl.full([ROWS], -INFINITY, gl.float32, LAYOUT), gl.full([ROWS], 0.0, gl.float32, LAYOUT)


@gluon.jit
def positions_in(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return gl.arange(0, tile.shape[AXIS], gl.SliceLayout(1 - AXIS, tile.type.layout))


@gluon.jit
def issue_wgmma(
    owned: gl.shared_memory_descriptor,
    index: tl.tensor,
    streamed: gl.shared_memory_descriptor,
    block_iter: tl.tensor,
    spent: tl.tensor = None,
) -> tl.tensor:
    """`owned[index] @ streamed.T`, left running.

    The compiler cannot tell that `block_iter` is never negative. So it does not keep a descriptor for every 16 channels
    of the own block in registers, and it gives the result the registers of `spent`, as though that might be added.
    """
    own, transposed = matrix_at(owned, index + (block_iter >> 31)), streamed.permute((1, 0))
    if spent is None:
        running = hopper.warpgroup_mma(own, transposed, zero_acc(streamed.shape[0]), use_acc=False, is_async=True)
    else:
        running = hopper.warpgroup_mma(own, transposed, spent, use_acc=block_iter < 0, is_async=True)
    return running


@gluon.jit
def as_operand(tile: tl.tensor, dtype: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A result as the left operand of a wgmma with COLUMNS. Each thread keeps the values that it has."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, acc_layout(COLUMNS, gl.num_warps()), 2)
    return gl.convert_layout(tile.to(dtype), LAYOUT, assert_trivial=True)


@gluon.jit
def scale_rows(acc: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def store_rows(
    target: tl.tuple,
    origin: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    """As `tiles.store_tile`."""
    offs_m, offs_d = start + positions_in(tile, 0)[:, None], positions_in(tile, 1)[None, :]
    gl.store(address_4d(target, origin, head, offs_m, offs_d), tile, (offs_m < length) & (offs_d < WIDTH))
