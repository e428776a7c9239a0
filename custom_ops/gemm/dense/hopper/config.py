"""Which tiles the layers take, for which of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    """Of both weights together, if the product is gated."""
    block_k: int
    stages: int
    nanoseconds: int
    """For every 64 of K, on an H200 with all SMs at work."""
    group_m: int = 16


@dataclass(frozen=True)
class Tiling:
    """The kernel's constants. Triton 3.6 would turn a tuple's into run-time values."""

    layers: int
    parts: int
    block_m: int
    block_n: int
    """Of each part."""
    block_k: int
    stages: int
    group_m: int
    segments: int = 0
    """In backward, the layers whose outputs lie end to end along K."""


class Band(NamedTuple):
    """A launch, for the rows from `first_row` up to `end_row`."""

    tiles: Tiles
    first_row: int
    end_row: int
    num_tiles: int


CANDIDATES = (
    Tiles(128, 256, 64, 4, 670),
    Tiles(128, 128, 64, 6, 360),
    Tiles(64, 128, 128, 4, 225),
    Tiles(64, 64, 128, 6, 160),
)
_LAUNCH_NANOSECONDS = 3000


def bands_of(gpu: DeviceInfo, M: int, widths: Sequence[int], K: int, parts: int) -> list[Band]:
    """A last wave of large tiles that would leave most SMs idle goes to a second launch, with smaller ones."""

    def band(tiles: Tiles, first_row: int, end_row: int) -> Band:
        across = sum(ceil_div(width, tiles.block_n // parts) for width in widths)
        return Band(tiles, first_row, end_row, ceil_div(end_row - first_row, tiles.block_m) * across)

    def nanoseconds(bands: list[Band]) -> int:
        steps = (ceil_div(each.num_tiles, gpu.num_sms) * ceil_div(K, 64) * each.tiles.nanoseconds for each in bands)
        return sum(steps) + len(bands) * _LAUNCH_NANOSECONDS

    largest, *smaller = CANDIDATES
    plans = [[band(tiles, 0, M)] for tiles in CANDIDATES]
    in_whole_waves = plans[0][0].num_tiles // gpu.num_sms * gpu.num_sms
    if 0 < (row := in_whole_waves // band(largest, 0, 1).num_tiles * largest.block_m) < M:
        plans += [[band(largest, 0, row), band(tiles, row, M)] for tiles in smaller]
    return min(plans, key=nanoseconds)
