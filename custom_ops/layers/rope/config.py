"""Tiles of the rotary embedding kernel."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from opweld.custom_ops.runtime.launch import power_of_two_above

TILE_ELEMENTS = 4096
WARP_ELEMENTS = 1024


class RopeTiles(NamedTuple):
    block_t: int
    block_h: int
    num_warps: int = 4


def stride_unit(strides: Iterable[int]) -> int:
    """The power of two that divides them all, where Triton would not find it."""
    unit = math.gcd(16, *strides)
    return unit if unit < 16 else 1


def tiles(q_heads: int, k_heads: int, head_size: int, rotary_dim: int, norm: str | None) -> RopeTiles:
    """The heads of a tile share one read of the tables. Their count divides evenly, unless a norm needs them all."""
    width, counts = power_of_two_above(head_size, least=32), q_heads | k_heads
    vectors = max(TILE_ELEMENTS // width, 1)
    block_h = (
        power_of_two_above(max(q_heads, k_heads)) if norm == "token" else min(max(counts & -counts, 1), 8, vectors)
    )
    if norm == "token" or (norm and rotary_dim < head_size):
        # With several tokens, Triton moves these tiles between layouts, and takes up to 2.6 times the registers.
        elements = block_h * width
        return RopeTiles(max(WARP_ELEMENTS // elements, 1), block_h, min(max(elements // WARP_ELEMENTS, 1), 16))
    return RopeTiles(vectors // block_h, block_h)
