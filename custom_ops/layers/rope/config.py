"""Tiles of the rotary embedding kernel."""

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 4096


def tile_shape(q_heads: int, k_heads: int, head_size: int) -> tuple[int, int]:
    """BLOCK_T and BLOCK_H. The heads share one read of the tables, and their count divides evenly."""
    vectors = max(TILE_ELEMENTS // power_of_two_above(head_size, least=32), 1)
    counts = q_heads | k_heads
    block_h = min(max(counts & -counts, 1), 8, vectors)
    return vectors // block_h, block_h
