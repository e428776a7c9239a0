"""Tiles of the tiled GEMM and of the skinny one, and which of them a product goes to."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from opweld.custom_ops.gemm.tiles import GemmTiles
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

STAGING_BLOCK = 64
REDUCE_BLOCK = 512
MAX_SKINNY_M = 32
BOUND_STEP = 128
"""A product whose K has a bound on the device reads fewer than so many past it, or past 1."""
PREFETCH_BYTES, PREFETCH_STEP_BYTES = 4096, 64
"""Of each of a skinny program's rows of weights."""
_MAX_EARLY_WIDTH = 2048
_EARLY_WEIGHTS = 8192
"""What four warps hold in 32 registers a thread."""
_VOCABULARY = 32768
_LONG_K = 8192

# What a multiprocessor loads in the two microseconds or so that the launch of a split-K reduction adds.
_SPLIT_K_BYTES = 128 << 10
# A product with tiles enough for fewer splits than this fills the GPU with smaller tiles instead.
_MIN_SPLIT_K = 4
# A layer that narrows by so much gains from split-K even if its smallest tiles fill half of the GPU.
_MIN_ASPECT = 4
# For the barriers, and for a bias on its way to the threads that need it.
_SPARE_BYTES = 2048
_SUBTILE_N = 32
# Copying an operand moves its bytes twice more. Each of its lines must meet so many of the other's to earn that back.
_MIN_REUSE = 256


@dataclass(frozen=True)
class Tiles(GemmTiles):
    """`block_n` is of both weights together, if the product is gated. `block_k` is for 16 bits: float32 takes half."""

    group_m: int = 16


THROUGH_TMA = (Tiles(128, 256, 64, 8, 3), Tiles(128, 128, 64, 8, 5), Tiles(64, 128, 64, 4, 6), Tiles(64, 64, 64, 4, 8))
THROUGH_POINTERS = (Tiles(128, 128, 32, 4, 4, group_m=8), Tiles(64, 64, 64, 4, 4, group_m=8))
IN_FLOAT32 = (Tiles(64, 128, 32, 4, 3, group_m=8), Tiles(16, 64, 64, 4, 3, group_m=8))


class Problem(NamedTuple):
    batch: int
    M: int
    N: int
    K: int
    parts: int
    """2 for a gate and its up layer, which have N columns each."""
    value_bytes: int


class Plan(NamedTuple):
    """`tiles` has its `block_n` for each weight, and its `block_k` in the problem's own values."""

    tiles: Tiles
    split_k: int
    k_tiles: int
    """Of each split."""
    num_tiles: int
    """Tiles of all batches and splits."""
    cost: int


def is_skinny(dtype: torch.dtype, M: int, N: int, K: int) -> bool:
    """Whether the skinny GEMM takes the product. It has no split-K, so a small N with a large K leaves the GPU idle."""
    few_rows = M <= 8 if dtype == torch.float32 else M <= MAX_SKINNY_M  # It multiplies float32 without tensor cores.
    return few_rows and (N >= 1024 or K <= 4096)


def wants_split_k(num_sms: int, M: int, N: int, K: int) -> bool:
    """Whether even the smallest tiles leave most of the GPU idle, for many steps."""
    shares = num_sms // max(ceil_div(M, 64) * ceil_div(N, 64), 1)
    return K >= 4096 and (shares >= _MIN_SPLIT_K or (shares >= 2 and K >= _MIN_ASPECT * N))


def staging_pays(problem: Problem, lines: int) -> bool:
    return problem.batch * problem.M * problem.N * problem.parts >= lines * _MIN_REUSE


def plan_of(gpu: DeviceInfo, problem: Problem, tma: bool, bounded: str | None = None) -> Plan:
    """A `bounded` M may turn out far smaller, and a long K is then what is left to fill the GPU with."""
    candidates = THROUGH_TMA if tma else IN_FLOAT32 if problem.value_bytes == 4 else THROUGH_POINTERS
    choices = (False, True) if problem.parts == 1 and bounded != "K" else (False,)
    if bounded == "M" and problem.K >= _VOCABULARY:
        plan = _plan(gpu, problem, candidates[0], False)
        return Plan(plan.tiles, _MIN_SPLIT_K, ceil_div(plan.k_tiles, _MIN_SPLIT_K), plan.num_tiles * _MIN_SPLIT_K, 0)
    if tma and problem.M <= 128 and wants_split_k(gpu.num_sms // problem.batch, problem.M, problem.N, problem.K):
        candidates = THROUGH_TMA[2:]  # Memory bounds it, so taller tiles would only leave more partial sums.
    plans = (_plan(gpu, problem, tiles, may_split) for tiles in candidates for may_split in choices)
    return min(plans, key=lambda plan: plan.cost)


def _plan(gpu: DeviceInfo, problem: Problem, tiles: Tiles, may_split: bool) -> Plan:
    """The cost is the bytes that the busiest multiprocessor moves. Large tiles move fewer; small ones fill a wave."""
    step_bytes = (tiles.block_m + tiles.block_n) * tiles.block_k * 2
    tiles = replace(tiles, block_n=tiles.block_n // problem.parts, block_k=tiles.block_k * 2 // problem.value_bytes)
    count = problem.batch * ceil_div(problem.M, tiles.block_m) * ceil_div(problem.N, tiles.block_n)
    all_k_tiles = ceil_div(problem.K, tiles.block_k)
    shares = gpu.num_sms // count
    k_tiles = ceil_div(all_k_tiles, shares) if may_split and shares >= _MIN_SPLIT_K else all_k_tiles
    split_k = ceil_div(all_k_tiles, k_tiles)
    # The partial sums of a split are written in float32, and read again.
    value_bytes, launch_bytes = (problem.value_bytes, 0) if split_k == 1 else (8, _SPLIT_K_BYTES)
    stored = tiles.block_m * tiles.block_n * value_bytes + launch_bytes
    cost = ceil_div(count * split_k, gpu.num_sms) * (k_tiles * step_bytes + stored)
    return Plan(tiles, split_k, k_tiles, count * split_k, cost)


def epilogue_subtile(gpu: DeviceInfo, problem: Problem, tiles: Tiles, stored_bytes: int, stores_by_tma: bool) -> int:
    """How many subtiles a persistent program's result leaves in, for one to fit in shared memory beside the stages."""
    if not stores_by_tma:  # Each value of a subtile then takes an address in registers.
        return power_of_two_above(tiles.block_n // _SUBTILE_N)
    stage = (tiles.block_m + tiles.block_n * problem.parts) * tiles.block_k * problem.value_bytes
    room = gpu.shared_memory - tiles.num_stages * stage - _SPARE_BYTES
    return power_of_two_above(ceil_div(tiles.block_m * tiles.block_n * stored_bytes, room))


@dataclass(frozen=True)
class SkinnyTiles(GemmTiles):
    num_stages: int = 1
    early_steps: int = 0
    """Of a GEMV, whose weights it loads while the previous kernel runs."""


def skinny_tiles(gpu: DeviceInfo, dtype: torch.dtype, M: int, N: int, K: int, gated: bool) -> SkinnyTiles:
    """N counts the outputs of all the layers in the launch, and a gate and its up layer once."""
    if M == 1:
        return _gemv_tiles(N, K, gated)
    block_m = min(power_of_two_above(M, least=8), MAX_SKINNY_M)
    if dtype == torch.float32:
        return SkinnyTiles(block_m, 16, 64, 4, 2)
    wide = N // gpu.num_sms >= 48
    if not gpu.is_hopper:
        return SkinnyTiles(block_m, 32 if wide else 16, 256, 4, 2)
    per_sm = ceil_div(N, gpu.num_sms)
    if K >= _LONG_K and per_sm <= 32 and not gated:  # An SM's one program must keep all its loads in flight.
        return SkinnyTiles(block_m, 16, 1024, 8, 3) if per_sm <= 16 else SkinnyTiles(block_m, 32, 512, 8, 4)
    if block_m == 8:
        return SkinnyTiles(8, 32, 256, 4, 4) if N >= _VOCABULARY else SkinnyTiles(8, 16, 512, 4, 3)
    return SkinnyTiles(block_m, 32, 256, 4, 3) if wide else SkinnyTiles(block_m, 16, 512, 4, 3)


def transposed_skinny_tiles(gpu: DeviceInfo, dtype: torch.dtype, M: int, N: int) -> SkinnyTiles:
    """For weights that are contiguous along N, of which a program must take whole sectors.

    Even one row goes to the tensor cores, which turn the tile round as they read it from shared memory.
    """
    block_m = min(power_of_two_above(M, least=8), MAX_SKINNY_M)
    if dtype == torch.float32:
        return SkinnyTiles(block_m, 32, 64, 4, 3)
    # As wide as leaves a program for nearly every multiprocessor, and as deep as makes a step 32 KiB on Hopper.
    block_n = 64 if N // gpu.num_sms >= 56 else 32 if N // gpu.num_sms >= 28 else 16
    return SkinnyTiles(block_m, block_n, min((16384 if gpu.is_hopper else 4096) // block_n, 512), 4, 4)


def constant_gemv_tiles(N: int, K: int, gated: bool) -> SkinnyTiles:
    """For weights that may be loaded early. A program holds a fixed number while it waits: whole rows, unless long."""
    if min(N, K) > _MAX_EARLY_WIDTH:  # A wide model's layers keep memory busy as they are, and would lose 6%.
        return _gemv_tiles(N, K, gated)
    if N >= _VOCABULARY:
        return replace(_gemv_tiles(N, K, gated), early_steps=1)
    held, block_k = _EARLY_WEIGHTS // (1 + gated), min(1024, power_of_two_above(K, least=256))
    steps = ceil_div(K, block_k)
    block_n = max(power_of_two_above(held // (steps * block_k) + 1) // 2, 2 if K > 4096 and not gated else 1)
    return SkinnyTiles(1, block_n, block_k, block_k // 256, early_steps=min(steps, held // (block_n * block_k)))


def _gemv_tiles(N: int, K: int, gated: bool) -> SkinnyTiles:
    """Chosen by the time of whole decode steps: alone, a launch hides what its start and its tail cost."""
    if K <= 1024:
        return SkinnyTiles(1, 2, power_of_two_above(K, least=256), 1 if K <= 512 else 2)
    if N >= _VOCABULARY or (gated and K > 2048):
        # Over many waves of programs, short steps win: they take few registers, so more programs share an SM.
        return SkinnyTiles(1, 4, 1024, 4)
    if K <= 4096:
        # A program reads its row in one step, so only many small programs keep loads in flight.
        return SkinnyTiles(1, 1, 2048, 2) if K <= 2048 else SkinnyTiles(1, 1, 4096, 4)
    return SkinnyTiles(1, 8, 2048, 8) if N >= 4096 else SkinnyTiles(1, 2, 4096, 4)
