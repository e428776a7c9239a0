"""Tiles of the softmax kernels."""

from dataclasses import dataclass

from opweld.custom_ops.common.matrices import Matrices
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div

# A program holds this many values of each operand in registers. Rows that fit are read once.
LARGEST_TILE = 16384
# Narrow rows share a program until it has this many.
SMALLEST_TILE = 2048
# The step along a slice of a row. It is small so that one row gives many slices.
SLICE_TILE = 4096
MOST_SLICES = 128
# Along any dimension but the last, this many rows side by side make accesses of 64 bytes or more.
CROSSED_ROWS = 32


@dataclass(frozen=True)
class SoftmaxTiles:
    rows: int
    columns: int
    slices: int = 1
    """The programs that share a row."""
    stages: int = 1

    @property
    def warps(self) -> int:
        return min(max(self.rows * self.columns // 512, 1), 16)


def tiles_for(gpu: DeviceInfo, matrices: Matrices, bytes_per_element: int) -> SoftmaxTiles:
    width = matrices.columns.size
    for elements in (SMALLEST_TILE, 2 * SMALLEST_TILE, LARGEST_TILE // 2, LARGEST_TILE):
        rows, columns = matrices.tile(elements, CROSSED_ROWS)
        if columns >= width:
            return SoftmaxTiles(rows, columns)

    bands = matrices.row_blocks(rows)
    if bands < gpu.num_sms:
        rows, columns = matrices.tile(SLICE_TILE, CROSSED_ROWS)
        slices = min(ceil_div(4 * gpu.num_sms, bands), ceil_div(width, columns), MOST_SLICES)
        return SoftmaxTiles(rows, columns, slices, stages=2)

    # The fewer rows are under way, the more of each is still in L2 for its second reading. With more tiles ahead, a
    # program would have its multiprocessor to itself, and nothing would hide its reductions.
    tiles_ahead = min(gpu.shared_memory * 3 // 4 // (rows * columns * bytes_per_element), 2)
    return SoftmaxTiles(rows, columns, stages=tiles_ahead + 1)
