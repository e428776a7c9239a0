"""Tiles of the rotary embedding kernel."""

from typing import NamedTuple

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 4096


class RopeTiles(NamedTuple):
    block_t: int
    block_h: int
    num_warps: int = 4


def tiles(q_heads: int, k_heads: int, head_size: int, norm: str | None) -> RopeTiles:
    """The heads of a tile share one read of the tables. Their count divides evenly, unless a norm needs them all."""
    width = power_of_two_above(head_size, least=32)
    vectors = max(TILE_ELEMENTS // width, 1)
    if norm == "token":
        block_h = power_of_two_above(max(q_heads, k_heads))
        # With one token the weights have the tile's own layout, and need not pass through shared memory.
        return RopeTiles(1, block_h, min(max(block_h * width // 1024, 1), 16))
    counts = q_heads | k_heads
    block_h = min(max(counts & -counts, 1), 8, vectors)
    return RopeTiles(vectors // block_h, block_h)
