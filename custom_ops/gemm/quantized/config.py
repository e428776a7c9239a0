"""Tiles of the quantised products."""

from dataclasses import dataclass, replace

import torch

from opweld.custom_ops.gemm.quantized.source import Format
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

FINISHED_ROWS = 8
"""Of a program that adds partial sums up."""

FEW_ROWS = 16
_MOST_SPLITS, _MOST_STAGES = 8, 8
# A second launch takes as long as so many inputs of a tile.
_LEAST_SHARE = 1024
_RESERVED_PER_PROGRAM = 1024


@dataclass(frozen=True)
class Tiles:
    rows: int
    outputs: int
    """Of the weights. A gated product has half as many results."""
    slices: int
    depth: int
    """Of one slice."""
    warps: int
    stages: int
    splits: int = 1
    """Of the inputs, among programs."""
    prefetched_tiles: int = 0
    tma: bool = False

    def share(self, inputs: int) -> int:
        """The inputs of each split, in whole steps."""
        step = self.slices * self.depth
        return ceil_div(inputs, self.splits * step) * step


FLOAT32_TILES = Tiles(16, 64, 1, 32, 4, 2)


def linear_tiles(gpu: DeviceInfo, dtype: torch.dtype, format: Format, rows: int, outputs: int) -> Tiles:
    """`outputs` counts those of all the weights in the launch."""
    if dtype == torch.float32:
        return FLOAT32_TILES
    if rows <= FEW_ROWS:
        return _few_rows(gpu, format, rows, outputs)
    tiles = many_row_tiles(gpu, format, rows if rows > 128 else min(rows, 64))
    programs = ceil_div(rows, tiles.rows) * ceil_div(outputs, tiles.outputs)
    if gpu.is_hopper and tiles.rows <= 64 and not format.across:
        # Deeper steps are faster, as long as all the programs are still resident at once.
        if programs <= 2 * gpu.num_sms:
            tiles = replace(tiles, depth=128, prefetched_tiles=16)
        elif tiles.rows == 32:
            tiles = replace(tiles, depth=128, stages=3)
    return _split(gpu, replace(tiles, tma=gpu.has_tma), programs, format.inputs)


def stage_bytes(format: Format, tiles: Tiles) -> int:
    """The shared memory of each stage of a sliced product but the first."""
    inputs = tiles.slices * tiles.depth
    factors = (format.scales is not None) * format.scale_bits // 8 * tiles.outputs
    factors += (format.zeros is not None) * 32 * tiles.outputs // format.strip
    spans = inputs // format.span(tiles.depth)
    return inputs * 2 * (tiles.outputs // format.in_word + tiles.rows) + spans * factors


def sliced_tiles(format: Format, rows: int, slices: int) -> Tiles:
    # int4 pays for its zero points and scales once for each slice, so that one should be a whole group.
    depth = 128 if format.kind == "int4" and not format.across else 64
    return Tiles(power_of_two_above(rows, least=8), 64, slices, depth, slices, 3)


def _few_rows(gpu: DeviceInfo, format: Format, rows: int, outputs: int) -> Tiles:
    tiles, programs = replace(sliced_tiles(format, rows, slices=4), prefetched_tiles=32), ceil_div(outputs, 64)
    if not gpu.is_hopper or format.across:
        return _split(gpu, tiles, programs, format.inputs)
    fills_once = 1.5 * gpu.num_sms < programs <= 2 * gpu.num_sms
    if fills_once and tiles.rows > 8 and format.kind == "int4" and format.group >= tiles.depth:
        # At 16 rows a tile of 64 outputs reads as many bytes of them as of its weights.
        return replace(tiles, outputs=128, slices=8, warps=8)
    if programs <= gpu.num_sms and format.inputs <= 4 * _LEAST_SHARE:
        tiles = replace(tiles, slices=8, warps=8)
    else:
        tiles = _split(gpu, tiles, programs, format.inputs)
    return _spread_evenly(gpu, format, tiles, programs * tiles.splits)


def many_row_tiles(gpu: DeviceInfo, format: Format, rows: int) -> Tiles:
    """Two programs to a multiprocessor take turns: one decodes while the tensor cores work for the other."""
    tile_rows = min(power_of_two_above(rows, least=32), 128 if gpu.is_hopper else 64)
    return Tiles(tile_rows, 4 * format.strip if tile_rows <= 64 else 128, 1, 64, 4, 4 if gpu.is_hopper else 3)


def _split(gpu: DeviceInfo, tiles: Tiles, programs: int, inputs: int) -> Tiles:
    splits = max(min(2 * gpu.num_sms // programs, inputs // _LEAST_SHARE, _MOST_SPLITS), 1)
    return replace(tiles, splits=ceil_div(inputs, replace(tiles, splits=splits).share(inputs)))


def _spread_evenly(gpu: DeviceInfo, format: Format, tiles: Tiles, programs: int) -> Tiles:
    """With as many stages as leave a multiprocessor no room for more than its share of the programs.

    A chained launch starts wherever the one before it leaves room, and would crowd onto the multiprocessors that are
    free first: a narrow layer then takes twice as long. A wide 4-bit layer gains from room for two whole launches.
    """
    share = ceil_div(programs, gpu.num_sms)
    allowed = (share, 2 * share) if share > 1 and tiles.splits == 1 and format.in_word == 4 else (share,)
    for stages in range(tiles.stages, _MOST_STAGES + 1):
        taken = (stages - 1) * stage_bytes(format, tiles) + _RESERVED_PER_PROGRAM
        if (gpu.shared_memory + _RESERVED_PER_PROGRAM) // taken in allowed:
            return replace(tiles, stages=stages)
    return tiles
