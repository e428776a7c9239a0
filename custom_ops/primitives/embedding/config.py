"""Tiles of the embedding kernels."""

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 2048
# Backward sums this many uses of one row ahead of the rest, so that a common token does not hold the launch up.
BLOCK = 64


def tile_shape(width: int) -> tuple[int, int]:
    columns = min(power_of_two_above(width), TILE_ELEMENTS)
    return min(TILE_ELEMENTS // columns, 128), columns
