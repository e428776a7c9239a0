"""Tiles of the packing kernels."""

from typing import NamedTuple

from opweld.custom_ops.runtime.launch import power_of_two_above

# Tokens times groups that a program counts for itself. With 8 ranks, one launch then packs up to 256 tokens.
COUNTED_MARKS = 2048
# Values that a program holds of one row. Each program repeats the counting, so a row is cut into few parts.
MAX_BLOCK_N = 8192
NUM_WARPS = 4
UNPACK_BLOCK = 256


class PackTiles(NamedTuple):
    block_m: int
    groups: int
    block_n: int


def pack_tiles(groups: int, width: int) -> PackTiles:
    padded = power_of_two_above(groups)
    return PackTiles(min(COUNTED_MARKS // padded, 256), padded, min(power_of_two_above(width), MAX_BLOCK_N))


def spread_block_n(width: int, slots: int) -> int:
    """Backward holds this many columns of each of a token's rows."""
    return min(power_of_two_above(width), 8192 // slots, 1024)
