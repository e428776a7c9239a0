"""Tiles of the cache kernels."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

MAX_SPLITS = 256
PREFETCHED_KEYS = 64
"""The first of a split, which its program asks for while the previous kernel runs."""
_REGISTERS = 1 << 16


@dataclass(frozen=True)
class Tiles:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 2

    @property
    def maxnreg(self) -> int | None:
        """What a thread may use if that many programs are to be resident, where that is a limit. It comes in eights."""
        registers = _REGISTERS // (32 * self.num_warps * self.programs_per_sm) // 8 * 8
        return registers if registers < 256 else None


def attention_tiles(gpu: DeviceInfo, dtype: torch.dtype, rows: int, width: int, stored: torch.dtype) -> Tiles:
    """`rows` counts the tokens times the query heads of a KV head, and `width` is the larger padded head size.

    Keys are `stored` as uint8 only in FP8.
    """
    quantized = stored != dtype
    if dtype == torch.float32:
        return Tiles(16, 32 if width <= 64 else 16, 4, 1)
    if width > 256:
        return Tiles(16, 32 if gpu.is_hopper else 16, 4, 2, 1)
    if quantized and rows <= 8:
        # Instructions bound these formats, and warps that share a tile spend many on exchanging its scores.
        if gpu.is_hopper and width <= 128:
            return Tiles(8, 32, 1, 3, 8 if stored == torch.uint8 else 12)
        return Tiles(8, 32 if width <= 128 else 16, 1, 3 if gpu.is_hopper else 2, 8)
    block_m = min(power_of_two_above(rows, least=16), 64)
    if width > 128:
        return Tiles(min(block_m, 32), 32, 4, 3 if gpu.is_hopper else 2)
    if gpu.is_hopper and block_m == 16 and width == 128 and not quantized:
        # The fourth stage speeds 32 sequences of 4,096 tokens up by 30%, and costs a single long one 3%.
        return Tiles(16, 64, 4, 4)
    return Tiles(block_m, 64, 4, 3 if gpu.is_hopper else 2, 3 if quantized and block_m == 16 else 2)


def num_splits_for(gpu: DeviceInfo, tiles: Tiles, programs: int, reachable_keys: int) -> int:
    """As many as fill the GPU in one wave. A second wave would leave most of it idle."""
    resident = gpu.num_sms * tiles.programs_per_sm
    return max(min(resident // programs, ceil_div(reachable_keys, tiles.block_n), MAX_SPLITS), 1)


def tokens_per_program(length: int, width: int) -> int:
    """A decode step has one size of tile and every prompt another, so that new lengths compile nothing."""
    return 1 if length <= 16 else max(2048 // width, 1)
