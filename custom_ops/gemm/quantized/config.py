"""Tiles of the quantised products."""

from dataclasses import dataclass, replace

import torch

from opweld.custom_ops.gemm.quantized.source import Format
from opweld.custom_ops.gemm.tiles import GemmTiles
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

REDUCE_BLOCK_M = 8
"""Of the split-K reduction."""

FEW_ROWS = 16
_MAX_SPLIT_K, _MAX_STAGES = 8, 8
# A second launch takes as long as so many inputs of a tile.
_MIN_K_PER_SPLIT = 1024
_RESERVED_PER_PROGRAM = 1024


@dataclass(frozen=True)
class Tiles(GemmTiles):
    """`block_n` is of the weights, so a gated product has half as many results. `block_k` is of one slice."""

    slices: int = 1
    """Of K, among a program's warps (sliced-K)."""
    split_k: int = 1
    prefetched_tiles: int = 0
    tma: bool = False

    def k_per_split(self, K: int) -> int:
        """In whole steps."""
        step = self.slices * self.block_k
        return ceil_div(K, self.split_k * step) * step

    def arguments(self) -> dict[str, int]:
        return super().arguments() | {"SLICES": self.slices, "STAGES": self.num_stages}


FLOAT32_TILES = Tiles(16, 64, 32, 4, 2)


def linear_tiles(gpu: DeviceInfo, dtype: torch.dtype, format: Format, M: int, N: int) -> Tiles:
    """N counts the outputs of all the weights in the launch."""
    if dtype == torch.float32:
        return FLOAT32_TILES
    if M <= FEW_ROWS:
        return _few_rows(gpu, format, M, N)
    tiles = many_row_tiles(gpu, format, M if M > 128 else min(M, 64))
    programs = ceil_div(M, tiles.block_m) * ceil_div(N, tiles.block_n)
    if gpu.is_hopper and tiles.block_m <= 64 and not format.across:
        # Deeper steps are faster, as long as all the programs are still resident at once.
        if programs <= 2 * gpu.num_sms:
            tiles = replace(tiles, block_k=128, prefetched_tiles=16)
        elif tiles.block_m == 32:
            tiles = replace(tiles, block_k=128, num_stages=3)
    return _with_split_k(gpu, replace(tiles, tma=gpu.has_tma), programs, format.inputs)


def stage_bytes(format: Format, tiles: Tiles) -> int:
    """The shared memory of each stage of a sliced product but the first."""
    step = tiles.slices * tiles.block_k
    factors = (format.scales is not None) * format.scale_bits // 8 * tiles.block_n
    factors += (format.zeros is not None) * 32 * tiles.block_n // format.strip
    spans = step // format.span(tiles.block_k)
    return step * 2 * (tiles.block_n // format.in_word + tiles.block_m) + spans * factors


def sliced_tiles(format: Format, M: int, slices: int) -> Tiles:
    # int4 pays for its zero points and scales once for each slice, so that one should be a whole group.
    block_k = 128 if format.kind == "int4" and not format.across else 64
    return Tiles(power_of_two_above(M, least=8), 64, block_k, num_warps=slices, num_stages=3, slices=slices)


def _few_rows(gpu: DeviceInfo, format: Format, M: int, N: int) -> Tiles:
    tiles, programs = replace(sliced_tiles(format, M, slices=4), prefetched_tiles=32), ceil_div(N, 64)
    if not gpu.is_hopper or format.across:
        return _with_split_k(gpu, tiles, programs, format.inputs)
    fills_once = 1.5 * gpu.num_sms < programs <= 2 * gpu.num_sms
    if fills_once and tiles.block_m > 8 and format.kind == "int4" and format.group >= tiles.block_k:
        # At 16 rows a tile of 64 outputs reads as many bytes of them as of its weights.
        return replace(tiles, block_n=128, slices=8, num_warps=8)
    if programs <= gpu.num_sms and format.inputs <= 4 * _MIN_K_PER_SPLIT:
        tiles = replace(tiles, slices=8, num_warps=8)
    else:
        tiles = _with_split_k(gpu, tiles, programs, format.inputs)
    return _spread_evenly(gpu, format, tiles, programs * tiles.split_k)


def many_row_tiles(gpu: DeviceInfo, format: Format, M: int) -> Tiles:
    """Two programs to a multiprocessor take turns: one decodes while the tensor cores work for the other."""
    block_m = min(power_of_two_above(M, least=32), 128 if gpu.is_hopper else 64)
    return Tiles(block_m, 4 * format.strip if block_m <= 64 else 128, 64, 4, 4 if gpu.is_hopper else 3)


def _with_split_k(gpu: DeviceInfo, tiles: Tiles, programs: int, K: int) -> Tiles:
    split_k = max(min(2 * gpu.num_sms // programs, K // _MIN_K_PER_SPLIT, _MAX_SPLIT_K), 1)
    return replace(tiles, split_k=ceil_div(K, replace(tiles, split_k=split_k).k_per_split(K)))


def _spread_evenly(gpu: DeviceInfo, format: Format, tiles: Tiles, programs: int) -> Tiles:
    """With as many stages as leave a multiprocessor no room for more than its share of the programs.

    A dependent launch (PDL) starts wherever the one before it leaves room, and would crowd onto the SMs that are
    free first: a narrow layer then takes twice as long. A wide 4-bit layer gains from room for two whole launches.
    """
    share = ceil_div(programs, gpu.num_sms)
    allowed = (share, 2 * share) if share > 1 and tiles.split_k == 1 and format.in_word == 4 else (share,)
    for num_stages in range(tiles.num_stages, _MAX_STAGES + 1):
        taken = (num_stages - 1) * stage_bytes(format, tiles) + _RESERVED_PER_PROGRAM
        if (gpu.shared_memory + _RESERVED_PER_PROGRAM) // taken in allowed:
            return replace(tiles, num_stages=num_stages)
    return tiles
