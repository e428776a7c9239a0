"""Tiles of the matrix product, and which kernel a product goes to."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from opweld.custom_ops.gemm.linear.config import MOST_ROWS
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div

STAGED_SIDE = 64
SUMMED_VALUES = 512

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
    most_rows = 8 if dtype == torch.float32 else MOST_ROWS  # It multiplies float32 without the tensor cores.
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
