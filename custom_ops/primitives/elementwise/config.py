"""Tiles of the elementwise kernel."""

from opweld.custom_ops.common.matrices import Matrices

# With four warps, each thread has two 128-bit loads of 16-bit values in flight.
TILE_ELEMENTS = 2048
CACHE_LINE_BYTES = 128


def tile_shape(matrices: Matrices, element_size: int) -> tuple[int, int]:
    """A tile that is read one way and written the other is square, and at least a cache line long on both sides."""
    side = max(CACHE_LINE_BYTES // element_size, 64)
    return matrices.tile(side * side if matrices.is_crossed else TILE_ELEMENTS, side)


def num_warps(elements: int) -> int:
    return 8 if elements > 4096 else 4
