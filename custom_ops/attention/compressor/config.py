"""Tiles of the compressor."""

from typing import NamedTuple

from opweld.custom_ops.runtime.launch import power_of_two_above


class Tiles(NamedTuple):
    block_n: int
    block_d: int
    num_warps: int


def pool_tiles(slots: int, size: int) -> Tiles:
    """A thread takes four channels of every slot, so that the softmax stays inside it."""
    block_d = power_of_two_above(size)
    return Tiles(min(power_of_two_above(slots), 16 if block_d <= 1024 else 4), block_d, max(block_d // 128, 1))
