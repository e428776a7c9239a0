"""Tiles of the scaled GEMMs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opweld.custom_ops.common.quantization import Quantization
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.quantize import SCALE_BLOCK

RANK_STEP = SCALE_BLOCK // 2
"""So many 16-bit values take the place of a step's codes."""


class Tiles(NamedTuple):
    """A tile is `pieces` products side by side, which take turns at the registers of their unpromoted sums."""

    block_m: int
    pieces: int
    piece_n: int
    stages: int
    nanoseconds: tuple[int, int] = (0, 0)
    """For every 128 of K, on an H200 with all SMs at work: with scales by rows, and by blocks."""
    group_m: int = 16


@dataclass(frozen=True)
class Tiling:
    """The kernels' constants."""

    layers: int
    gated: bool
    block_m: int
    pieces: int
    piece_n: int
    stages: int
    group_m: int
    integers: bool
    widens: bool
    """Whether FP8 codes are multiplied as float16."""
    x_by_blocks: bool
    weight_by_blocks: bool
    quantization: Quantization | None
    """Of the result."""
    rank: int = 0
    """Of the adapters' operands."""

    @property
    def block_n(self) -> int:
        """Of the result."""
        return self.piece_n * self.pieces // (1 + self.gated)


BY_WARPGROUPS = (
    Tiles(128, 2, 128, 4, (850, 855)),
    Tiles(128, 1, 128, 6, (475, 515)),
    Tiles(128, 2, 64, 6, (560, 560)),
    Tiles(64, 2, 128, 5, (575, 580)),
    Tiles(64, 1, 128, 8, (280, 315)),
    Tiles(64, 2, 64, 8, (325, 335)),
    Tiles(64, 1, 64, 8, (170, 225)),
)


def warpgroup_tiles(
    gpu: DeviceInfo, M: int, experts: int, widths: Sequence[int], gated: bool, quantizes: bool, by_blocks: bool
) -> Tiles:
    """A block of the result's scales must lie in one piece. Each expert pads its last tile of rows."""

    def cost(tiles: Tiles) -> int:
        across = sum(ceil_div(width * (1 + gated), tiles.pieces * tiles.piece_n) for width in widths)
        down = ceil_div(M, tiles.block_m) if experts == 1 else max(M // tiles.block_m + experts // 2, min(experts, M))
        return ceil_div(across * down, gpu.num_sms) * tiles.nanoseconds[by_blocks]

    fitting = (each for each in BY_WARPGROUPS if each.pieces > gated and (each.piece_n == SCALE_BLOCK or not quantizes))
    return min(fitting, key=cost)


def portable_tiles(M: int, experts: int, gated: bool) -> Tiles:
    """They have eight warps."""
    return Tiles(128 if 64 * experts < M and not gated else 64, 1 + gated, SCALE_BLOCK, 3, group_m=8)


PORTABLE_WARPS = 8
