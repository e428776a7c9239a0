"""When attention runs by warpgroups, and with which tiles."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.call import Call, padded_width
from opweld.custom_ops.attention.flash.config import Problem
from opweld.custom_ops.attention.flash.varlen import OUTER_SEGMENTS
from opweld.fake_impls.flash import MAX_HEAD_SIZE

# Of the output, for each program that finds the row state.
STATE_VALUES = 4096
_LONG_RUN = 1024


class Tiles(NamedTuple):
    streamed: int
    """Rows of a streamed block."""
    stages: tuple[int, int, int]
    """Of the pipelines of own blocks, of streamed first operands and of streamed second ones."""


class NarrowTiles(NamedTuple):
    block_m: int
    block_n: int
    programs_per_sm: int


def serves(call: Call, *operands: Tensor, differentiates: bool = False) -> bool:
    problem, narrower = call.problem, padded_width(min(operand.shape[3] for operand in operands))
    if not (differentiates or call.reads_dense_mask):  # Forward reads one row of any other mask.
        problem = replace(problem, mask_bytes=0)
    return fits(problem, narrower) and pays(problem, differentiates) and call.reads_by_tma(*operands)


def narrow_tiles(call: Call, *operands: Tensor) -> NarrowTiles | None:
    """None for a call that is not for the kernel of narrow heads."""
    problem = call.problem
    fit = all(padded_width(operand.shape[3]) == 64 for operand in operands) and problem.dtype != torch.float32
    if not problem.gpu.specializes_warps or not fit or problem.q_len <= 16 or not call.reads_by_tma(*operands):
        return None
    q_len, k_len, min_diag, max_diag = (call.arguments[name] for name in ("q_len", "k_len", "min_diag", "max_diag"))
    if is_plain(call) and call.segments is None:
        if min(q_len, k_len) >= (_LONG_RUN if call.is_local else 512):
            return NarrowTiles(128, 128, 2)
        return NarrowTiles(64, 128, 2) if 64 < k_len <= 128 and not call.is_local else NarrowTiles(64, 64, 4)
    # Other calls would spill with larger tiles, and over long runs of keys the small ones read too much.
    sequences = 1 if call.segments is None else max(call.segments - OUTER_SEGMENTS, 1)
    run = min(k_len // sequences, max_diag - min_diag)
    return NarrowTiles(64, 64, 4) if run < _LONG_RUN and not call.reads_dense_mask else None


def is_plain(call: Call) -> bool:
    """Whether each query sees a run of keys from the first on, with nothing done to a score but a positive scale."""
    given = call.arguments
    alters_scores = any(given[name] is not None for name in ("mask", "cap_scale", "slopes", "noise"))
    all_see_the_first = call.segments is None and given["min_diag"] <= 1 - given["q_len"] and given["max_diag"] >= 0
    return (all_see_the_first or not call.is_local) and not alters_scores and given["score_scale"] > 0


def fits(problem: Problem, narrower_width: int) -> bool:
    """A tile's rows are swizzled in runs of 64 channels. A warpgroup with no queries would only multiply zeros."""
    suits = narrower_width >= 64 and problem.width <= MAX_HEAD_SIZE and problem.dtype != torch.float32
    return problem.gpu.specializes_warps and suits and problem.q_len > 64


def pays(problem: Problem, differentiates: bool) -> bool:
    """Full blocks are quicker than in the portable kernels, and mask blocks slower, most of all under a dense mask.

    So narrow heads, whose full blocks gain least, need long runs of them.
    """
    if differentiates and problem.mask_bytes:
        return problem.width > 128 or (problem.width > 64 and problem.q_len > 4096)
    return problem.width > 64 or (problem.q_len >= 2048 and not problem.mask_bytes) or problem.q_len >= 4096


def forward_tiles(problem: Problem) -> Tiles:
    if problem.width > 128:
        return Tiles(64, (1, 2, 2))
    return Tiles(128, (2, 2, 2) if problem.width > 64 else (2, 3, 3))


def dq_tiles(problem: Problem, is_light: bool) -> Tiles:
    """`is_light` if most steps need no registers for a cap, a bias or dropout."""
    if problem.width > 128:
        return Tiles(64, (1, 2, 1))
    if not is_light:
        return Tiles(64, (2, 3, 3))
    return Tiles(128, (1, 3, 2) if problem.width > 64 else (2, 3, 3))


def dk_tiles(problem: Problem, is_light: bool) -> Tiles:
    if problem.width > 128:
        return Tiles(64, (1, 2, 1))
    if problem.width > 64:
        return Tiles(64 if is_light else 32, (2, 3, 2))
    return Tiles(64, (2, 3, 3))


def dv_tiles(problem: Problem) -> Tiles | None:
    """For a launch of its own, where the accumulators of dK and dV would not fit in the registers together."""
    return Tiles(64, (1, 2, 2)) if problem.width > 128 else None
