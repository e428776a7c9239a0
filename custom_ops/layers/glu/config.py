"""Tiles of the gated activation kernels."""

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 2048


def tile_shape(width: int) -> tuple[int, int]:
    """Rows and columns. Tiles are kept narrow so that widths such as 2880 leave few lanes idle."""
    columns = min(power_of_two_above(width), TILE_ELEMENTS if width % TILE_ELEMENTS == 0 else 256)
    return TILE_ELEMENTS // columns, columns
