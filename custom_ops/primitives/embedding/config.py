"""Tiles of the embedding kernels."""

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 2048
# Backward sums this many uses of one row ahead of the rest, so that a common token does not hold the launch up.
BLOCK_K = 64


def tile_shape(N: int) -> tuple[int, int]:
    block_n = min(power_of_two_above(N), TILE_ELEMENTS)
    return min(TILE_ELEMENTS // block_n, 128), block_n
