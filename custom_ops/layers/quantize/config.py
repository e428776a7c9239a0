"""Tiles of the quantisers."""

from typing import NamedTuple

from opweld.custom_ops.runtime.launch import power_of_two_above

# A row up to this width is held in registers. A wider one is read twice, unless its scales are by blocks.
WIDEST_ROW = 16384
_CHUNK = 2048
BLOCK_WARPS = 8


class RowTiles(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int


def row_tiles(N: int, by_blocks: bool) -> RowTiles:
    block_n = power_of_two_above(N) if (_CHUNK if by_blocks else WIDEST_ROW) >= N else _CHUNK
    block_m = min(max(4096 // block_n, 1), 64)
    return RowTiles(block_m, block_n, min(max(block_m * block_n // 1024, 1), 16))
