"""Tiles of the summing kernel. They do not depend on the GPU, so neither does the order of the additions."""

from opweld.custom_ops.common.matrices import Matrices

# Each pass divides the data by up to this. That many products of int8 cannot overflow an int32.
TILE_ELEMENTS = 8192
# When columns are summed, this many of them side by side fill a cache line of 16-bit values.
CROSSED_ROWS = 64
# Eight 128-bit loads for each thread.
BYTES_PER_WARP = 4096


def tile_shape(matrices: Matrices) -> tuple[int, int]:
    return matrices.tile(TILE_ELEMENTS, CROSSED_ROWS)


def num_warps(matrices: Matrices, tile_bytes: int) -> int:
    """Where columns are summed, each further warp has all of a tile's sums to exchange."""
    return 2 if matrices.is_crossed else min(max(tile_bytes // BYTES_PER_WARP, 4), 16)
