"""When attention runs by warpgroups, and with which tiles."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.call import Call, padded_width
from opweld.custom_ops.attention.flash.config import Problem
from opweld.custom_ops.attention.flash.varlen import OUTER_SEGMENTS
from opweld.custom_ops.common.tiles import tma_can_read
from opweld.fake_impls.flash import MAX_HEAD_SIZE, SUMMARY_BLOCK

_LONG_RUN = 1024
_SHORTEST_SAVED = 1024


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
    if bias_of(call) is not None:
        return NarrowTiles(128, 64, 2) if q_len > 64 else NarrowTiles(64, 64, 3)
    # Other calls would spill with larger tiles, and over long runs of keys the small ones read too much.
    sequences = 1 if call.segments is None else max(call.segments - OUTER_SEGMENTS, 1)
    run = min(k_len // sequences, max_diag - min_diag)
    return NarrowTiles(64, 64, 4) if run < _LONG_RUN and not call.reads_dense_mask else None


def bias_of(call: Call) -> Tensor | None:
    """A dense mask of 16-bit numbers that TMA can read, with size 1 where it is broadcast."""
    mask = call.mask
    if mask is None or mask.itemsize != 2 or not call.reads_dense_mask or mask.shape[3] != call.arguments["k_len"]:
        return None
    distinct = mask[: None if mask.stride(0) else 1, : None if mask.stride(1) else 1]
    return distinct if tma_can_read(distinct) else None


def may_save_ds(call: Call) -> bool:
    """Whether the kernel of dK visits whole blocks of 128 queries, and saving is quicker than computing again.

    Plain heads of 64 have too little arithmetic for the bytes. At 256 that kernel has no registers to spare.
    """
    if call.problem.width > 128 or (call.problem.width < 128 and is_light(call)):
        return False
    q_len, k_len, min_diag, max_diag = (call.arguments[name] for name in ("q_len", "k_len", "min_diag", "max_diag"))
    is_aligned = max_diag >= k_len - 1 or max_diag % SUMMARY_BLOCK == 0
    return call.mask is None and min_diag <= 1 - q_len and is_aligned and min(q_len, k_len) >= _SHORTEST_SAVED


def is_light(call: Call) -> bool:
    """A boolean mask is read in few blocks, where an additive one may be a bias."""
    return call.problem.mask_bytes <= 1 and all(
        call.arguments[name] is None for name in ("cap_scale", "slopes", "noise")
    )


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
