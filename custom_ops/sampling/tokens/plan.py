"""A row's plan: a lower bound on its cut, from the blocks' maxima alone, and the live blocks, which reach that bound.

The cut is the lowest logit that the filters keep. The maxima are tokens too, so where they alone fill the top k or the
top p, the cut can be no lower. In a peaked row that leaves a few dozen blocks, and no other is read again.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.sampling.speculation.splits import FLOAT32_MAX
from opweld.custom_ops.sampling.tokens.bisection import merge_lanes, partition, pivot_between
from opweld.custom_ops.sampling.tokens.blocks import (
    BLOCK_SIZE,
    UNIT_MASS,
    load_setting,
    load_stats,
    load_temperature,
    mass_of,
    weight_of,
)

# A plan's fields, in float32, which holds the integers among them exactly.
ROW_MAX, SCALE, TOP_K, TOP_P = map(tl.constexpr, range(4))
TARGET = tl.constexpr(4)
"""The mass that the first filter keeps. For top-k every token counts as a whole unit."""
FLOOR = tl.constexpr(5)
"""Min-p's cut."""
LOW, HIGH = map(tl.constexpr, (6, 7))
"""The bracket. Tokens from `HIGH` up are kept, and those below `LOW` are not."""
NUM_LIVE = tl.constexpr(8)
"""0 for a row that no filter applies to."""
NARROWS = tl.constexpr(9)
FIRST_TIE = tl.constexpr(10)
"""For `warp_logits`: the lowest id that is kept among the tokens at the cut."""
NUM_FIELDS = tl.constexpr(16)

NUM_PIVOTS = tl.constexpr(16)
NUM_TALLIES = tl.constexpr(64)
"""One for each pivot of each round, and last the list's length."""

_BOUND_STEPS = tl.constexpr(7)


@triton.jit
def scratch_of(scratch: tl.tuple, row: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row's plan, its tallies, each block's kept mass, the live blocks, and the list of tokens in the bracket."""
    plans, tallies, masses, live, listed = scratch
    blocks = row * tl.cdiv(vocab_size, BLOCK_SIZE)
    return (
        plans + row * NUM_FIELDS,
        tallies + row * NUM_TALLIES,
        masses + blocks,
        live + blocks,
        listed + row * vocab_size,
    )


@triton.jit
def as_target(mass: tl.tensor) -> tl.tensor:
    """The best token is always kept."""
    return tl.maximum(mass, 1.0).to(tl.int64)


@triton.jit
def _lower_bound(block_max: tl.tensor, masses: tl.tensor, row_max: tl.tensor, target: tl.tensor) -> tl.tensor:
    """-inf if the maxima fall short of the target."""
    mass, low, _ = merge_lanes(*partition(block_max, masses, -FLOAT32_MAX))
    low, high = tl.where(mass >= target, low, -INFINITY), row_max
    for _step in range(tl.where(mass >= target, _BOUND_STEPS, 0)):
        if low < high:
            mass, up, down = merge_lanes(*partition(block_max, masses, pivot_between(low, high)))
            low, high = tl.where(mass >= target, up, low), tl.where(mass >= target, high, down)
    return low


@triton.jit
def plan_row(
    scratch: tl.tuple,
    stats: tl.tensor,
    temperature: tl.tuple,
    row: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
    FEW_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Returns whether the row has a distribution."""
    plan, tallies, kept_masses, live, _ = scratch_of(scratch, row, vocab_size)
    samples, heat, scale = load_temperature(temperature, row)
    row_max, block_max, block_masses, _has_nan = load_stats(stats, row, vocab_size, scale, BLOCK_N)
    is_sound = tl.abs(row_max) < INFINITY
    has_k, has_p = (top_k > 0) & (top_k < vocab_size), top_p < 1
    filters = samples & is_sound & (has_k | has_p | (min_p > 0))
    floor = tl.where(min_p > 0, row_max + tl.log(tl.minimum(min_p, 1.0)) * heat, -INFINITY)
    floor = tl.where(filters, tl.maximum(floor, -FLOAT32_MAX), -INFINITY)
    tl.store(plan + ROW_MAX, row_max)
    tl.store(plan + FLOOR, floor)
    tl.store(plan + FIRST_TIE, 0.0)

    num_live, narrows = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    if filters:
        low, high, is_loose = floor, floor, tl.full((), 0, tl.int32)
        if has_k | has_p:
            total = tl.sum(block_masses, 0).to(tl.float32)
            target = tl.where(has_k, top_k.to(tl.float32) * UNIT_MASS, top_p * total)
            masses = mass_of(tl.where(has_k, 1.0, weight_of(block_max, row_max, scale)))
            low, high = _lower_bound(block_max, masses, row_max, as_target(target)), tl.full((), INFINITY, tl.float32)
            is_loose = (low == -INFINITY).to(tl.int32)
            # Even a whole vocabulary of tokens below this would not make up what top-p drops.
            negligible = row_max + heat * tl.log((1 - top_p) * total * (0.875 / UNIT_MASS) / vocab_size)
            # Top-p is a share of all that top-k keeps, so under top-k nothing else may raise the bound.
            low = tl.where(has_k, tl.maximum(low, -FLOAT32_MAX), tl.maximum(low, floor))
            low = tl.where(has_k | (is_loose == 0), low, tl.maximum(low, negligible))
            tl.store(plan + TARGET, target)
        blocks, is_live = tl.arange(0, BLOCK_N), block_max >= low
        tl.store(live + (tl.cumsum(is_live.to(tl.int32), 0) - 1), blocks, is_live)
        num_live = tl.sum(is_live.to(tl.int32), 0)
        narrows = ((low < high) & ((is_loose != 0) | (num_live > FEW_BLOCKS))).to(tl.int32)
        tl.store(kept_masses + blocks, 0, blocks < tl.cdiv(vocab_size, BLOCK_SIZE))
        tl.store(tallies + tl.arange(0, NUM_TALLIES), 0)
        tl.store(plan + SCALE, scale)
        tl.store(plan + TOP_K, tl.where(has_k, top_k, 0).to(tl.float32))
        tl.store(plan + TOP_P, top_p)
        tl.store(plan + LOW, low)
        tl.store(plan + HIGH, high)
    tl.store(plan + NUM_LIVE, num_live.to(tl.float32))
    tl.store(plan + NARROWS, narrows.to(tl.float32))
    return is_sound


@triton.jit
def plan_rows(
    scratch: tl.tuple,
    stats: tl.tensor,
    temperature: tl.tuple,
    top_k: tl.tuple,
    top_p: tl.tuple,
    min_p: tl.tuple,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
    FEW_BLOCKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    gdc_wait_and_launch(USE_GDC)
    k = tl.full((), 0, tl.int32) if top_k is None else load_setting(top_k, row)
    p = tl.full((), 1.0, tl.float32) if top_p is None else load_setting(top_p, row)
    least = tl.full((), 0.0, tl.float32) if min_p is None else load_setting(min_p, row)
    plan_row(scratch, stats, temperature, row, k, p, least, vocab_size, BLOCK_N, FEW_BLOCKS)
