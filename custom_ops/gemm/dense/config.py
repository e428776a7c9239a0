"""Tiles of the tiled GEMM and of the skinny one, and which of them a product goes to."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

STAGED_SIDE = 64
SUMMED_VALUES = 512
MAX_SKINNY_M = 32
_VOCABULARY = 32768

# What a multiprocessor loads in the two microseconds or so that the launch which sums the splits adds.
_SPLIT_BYTES = 128 << 10
# A product with tiles enough for fewer splits than this fills the GPU with smaller tiles instead.
_LEAST_SPLITS = 4
# For the barriers, and for a bias on its way to the threads that need it.
_SPARE_BYTES = 2048
_STORED_COLUMNS = 32
# Copying an operand moves its bytes twice more. Each of its lines must meet so many of the other's to earn that back.
_LEAST_REUSE = 256


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    """Of both weights together, if the product is gated."""
    depth: int
    """In 16-bit values. float32 takes half as many."""
    warps: int
    stages: int
    band: int = 16
    """Row tiles that run side by side."""


THROUGH_TMA = (Tiles(128, 256, 64, 8, 3), Tiles(128, 128, 64, 8, 5), Tiles(64, 128, 64, 4, 6), Tiles(64, 64, 64, 4, 8))
THROUGH_POINTERS = (Tiles(128, 128, 32, 4, 4, band=8), Tiles(64, 64, 64, 4, 4, band=8))
IN_FLOAT32 = (Tiles(64, 128, 32, 4, 3, band=8), Tiles(16, 64, 64, 4, 3, band=8))


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    parts: int
    """2 for a gate and its up layer, which have `columns` each."""
    value_bytes: int


class Plan(NamedTuple):
    """`tiles` has its columns for each weight, and its depth in the problem's own values."""

    tiles: Tiles
    splits: int
    steps: int
    """Of each split."""
    works: int
    """Tiles of all batches and splits."""
    cost: int


def streams_its_weight(dtype: torch.dtype, rows: int, columns: int, depth: int) -> bool:
    """Whether the kernel for few rows takes the product. It does not split, so few deep columns leave the GPU idle."""
    most_rows = 8 if dtype == torch.float32 else MAX_SKINNY_M  # It multiplies float32 without the tensor cores.
    return rows <= most_rows and (columns >= 1024 or depth <= 4096)


def staging_pays(problem: Problem, lines: int) -> bool:
    return problem.batch * problem.rows * problem.columns * problem.parts >= lines * _LEAST_REUSE


def plan_of(gpu: DeviceInfo, problem: Problem, tma: bool) -> Plan:
    candidates = THROUGH_TMA if tma else IN_FLOAT32 if problem.value_bytes == 4 else THROUGH_POINTERS
    choices = (False, True) if problem.parts == 1 else (False,)
    plans = (_plan(gpu, problem, tiles, may_split) for tiles in candidates for may_split in choices)
    return min(plans, key=lambda plan: plan.cost)


def _plan(gpu: DeviceInfo, problem: Problem, tiles: Tiles, may_split: bool) -> Plan:
    """The cost is the bytes that the busiest multiprocessor moves. Large tiles move fewer; small ones fill a wave."""
    step_bytes = (tiles.rows + tiles.columns) * tiles.depth * 2
    tiles = replace(tiles, columns=tiles.columns // problem.parts, depth=tiles.depth * 2 // problem.value_bytes)
    count = problem.batch * ceil_div(problem.rows, tiles.rows) * ceil_div(problem.columns, tiles.columns)
    all_steps = ceil_div(problem.depth, tiles.depth)
    shares = gpu.num_sms // count
    steps = ceil_div(all_steps, shares) if may_split and shares >= _LEAST_SPLITS else all_steps
    splits = ceil_div(all_steps, steps)
    # The sums of a split are written in float32, and read again.
    value_bytes, launch_bytes = (problem.value_bytes, 0) if splits == 1 else (8, _SPLIT_BYTES)
    stored = tiles.rows * tiles.columns * value_bytes + launch_bytes
    cost = ceil_div(count * splits, gpu.num_sms) * (steps * step_bytes + stored)
    return Plan(tiles, splits, steps, count * splits, cost)


def halvings_of(gpu: DeviceInfo, problem: Problem, tiles: Tiles, stored_bytes: int, stores_by_tma: bool) -> int:
    """How often a persistent program halves its result, for a piece to fit in shared memory beside the stages."""
    if not stores_by_tma:  # Each value of a piece then takes an address in registers.
        return (tiles.columns // _STORED_COLUMNS - 1).bit_length()
    stage = (tiles.rows + tiles.columns * problem.parts) * tiles.depth * problem.value_bytes
    room = gpu.shared_memory - tiles.stages * stage - _SPARE_BYTES
    return (ceil_div(tiles.rows * tiles.columns * stored_bytes, room) - 1).bit_length()


@dataclass(frozen=True)
class SkinnyTiles:
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1
    prefetched_bytes: int = 4096
    """Of each of a program's rows of weights."""
    prefetch_step_bytes: int = 64


def skinny_tiles(gpu: DeviceInfo, dtype: torch.dtype, rows: int, inputs: int, outputs: int, gated: bool) -> SkinnyTiles:
    """`outputs` counts those of all the layers in the launch, and a gate and its up layer once."""
    if rows == 1:
        return _one_row_tiles(inputs, outputs, gated)
    tile_rows = min(power_of_two_above(rows, least=8), MAX_SKINNY_M)
    if dtype == torch.float32:
        return SkinnyTiles(tile_rows, 16, 64, 4, 2)
    wide = outputs >= 48 * gpu.num_sms
    if not gpu.is_hopper:
        return SkinnyTiles(tile_rows, 32 if wide else 16, 256, 4, 2)
    if tile_rows == 8:
        return SkinnyTiles(8, 32, 256, 4, 4) if outputs >= _VOCABULARY else SkinnyTiles(8, 16, 512, 4, 3)
    return SkinnyTiles(tile_rows, 32, 256, 4, 3) if wide else SkinnyTiles(tile_rows, 16, 512, 4, 3)


def transposed_skinny_tiles(gpu: DeviceInfo, dtype: torch.dtype, rows: int, outputs: int) -> SkinnyTiles:
    """For weights that are contiguous across their outputs, of which a program must take whole sectors.

    Even one row goes to the tensor cores, which turn the tile round as they read it from shared memory.
    """
    tile_rows = min(power_of_two_above(rows, least=8), MAX_SKINNY_M)
    if dtype == torch.float32:
        return SkinnyTiles(tile_rows, 32, 64, 4, 3)
    # As wide as leaves a program for nearly every multiprocessor, and as deep as makes a step 32 KiB on Hopper.
    width = 64 if outputs >= 56 * gpu.num_sms else 32 if outputs >= 28 * gpu.num_sms else 16
    return SkinnyTiles(tile_rows, width, min((16384 if gpu.is_hopper else 4096) // width, 512), 4, 4)


def _one_row_tiles(inputs: int, outputs: int, gated: bool) -> SkinnyTiles:
    """Chosen by the time of whole decode steps: alone, a launch hides what its start and its tail cost."""
    if inputs <= 1024:
        return SkinnyTiles(1, 2, power_of_two_above(inputs, least=256), 1 if inputs <= 512 else 2)
    if outputs >= _VOCABULARY or (gated and inputs > 2048):
        # Over many waves of programs, short steps win: they take few registers, so more programs share an SM.
        return SkinnyTiles(1, 4, 1024, 4)
    if inputs <= 4096:
        # A program reads its row in one step, so only many small programs keep loads in flight.
        return SkinnyTiles(1, 1, 2048, 2) if inputs <= 2048 else SkinnyTiles(1, 1, 4096, 4)
    return SkinnyTiles(1, 8, 2048, 8) if outputs >= 4096 else SkinnyTiles(1, 2, 4096, 4)
