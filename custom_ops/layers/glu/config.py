"""Tiles of the gated activation kernels."""

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 2048


def tile_shape(N: int) -> tuple[int, int]:
    """BLOCK_M and BLOCK_N. Tiles are kept narrow so that widths such as 2880 leave few lanes idle."""
    block_n = min(power_of_two_above(N), TILE_ELEMENTS if N % TILE_ELEMENTS == 0 else 256)
    return TILE_ELEMENTS // block_n, block_n
