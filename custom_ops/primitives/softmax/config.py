"""Tiles of the softmax kernels."""

from dataclasses import dataclass

from opweld.custom_ops.common.lookback import most_chunks
from opweld.custom_ops.common.matrices import Matrices
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div

# A program holds this many values of each operand in registers. Rows that fit are read once.
LARGEST_TILE = 16384
# Narrow rows share a program until it has this many.
SMALLEST_TILE = 2048
# The step along a split of a row. It is small so that one row gives many splits.
SPLIT_TILE = 4096
MAX_SPLITS = 128
# Of a row that takes a look-back.
CHUNK, CHUNK_WARPS = 4096, 4
# Along any dimension but the last, this many rows side by side make accesses of 64 bytes or more.
CROSSED_ROWS = 32


@dataclass(frozen=True)
class SoftmaxTiles:
    block_m: int
    block_n: int
    num_splits: int = 1
    """The programs that share a row."""
    num_stages: int = 1

    @property
    def num_warps(self) -> int:
        return min(max(self.block_m * self.block_n // 512, 1), 16)


def takes_lookback(matrices: Matrices) -> bool:
    return LARGEST_TILE < matrices.columns.size <= CHUNK * most_chunks(CHUNK_WARPS) and not matrices.is_crossed


def tiles_for(gpu: DeviceInfo, matrices: Matrices, bytes_per_element: int) -> SoftmaxTiles:
    width = matrices.columns.size
    for elements in (SMALLEST_TILE, 2 * SMALLEST_TILE, LARGEST_TILE // 2, LARGEST_TILE):
        block_m, block_n = matrices.tile(elements, CROSSED_ROWS)
        if block_n >= width:
            return SoftmaxTiles(block_m, block_n)

    row_blocks = matrices.row_blocks(block_m)
    if row_blocks < gpu.num_sms:
        block_m, block_n = matrices.tile(SPLIT_TILE, CROSSED_ROWS)
        num_splits = min(ceil_div(4 * gpu.num_sms, row_blocks), ceil_div(width, block_n), MAX_SPLITS)
        return SoftmaxTiles(block_m, block_n, num_splits, num_stages=2)

    # The fewer rows are under way, the more of each is still in L2 for its second reading. With more tiles ahead, a
    # program would have its SM to itself, and nothing would hide its reductions.
    tiles_ahead = min(gpu.shared_memory * 3 // 4 // (block_m * block_n * bytes_per_element), 2)
    return SoftmaxTiles(block_m, block_n, num_stages=tiles_ahead + 1)
