"""Tiles of the compressor."""

from typing import NamedTuple

from opweld.custom_ops.runtime.launch import power_of_two_above


class Tiles(NamedTuple):
    slots: int
    channels: int
    warps: int


def pool_tiles(slots: int, size: int) -> Tiles:
    """A thread takes four channels of every slot, so that the softmax stays inside it."""
    channels = power_of_two_above(size)
    return Tiles(min(power_of_two_above(slots), 16 if channels <= 1024 else 4), channels, max(channels // 128, 1))
