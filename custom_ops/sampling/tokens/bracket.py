"""The passes over a row's live blocks, split among programs: rounds that narrow its bracket, and the listing of it.

A round tallies the mass above each of its pivots, and later launches read the new bracket off those tallies. They only
shorten the list. A bound moves only where no rounding could have put it on the wrong side of the cut.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.sampling.tokens.blocks import ids_of, load_logits, mass_of, weight_of
from opweld.custom_ops.sampling.tokens.plan import (
    HIGH,
    LOW,
    NARROWS,
    NUM_LIVE,
    NUM_PIVOTS,
    NUM_TALLIES,
    ROW_MAX,
    SCALE,
    TARGET,
    TOP_K,
    scratch_of,
)

# Over twice the worst error of a tile's sum in float32.
_MARGIN = tl.constexpr(2.0**-17)
# Top-k may have no finite bound, so pivots go no further than this below the top.
_WIDEST_SPAN = tl.constexpr(32.0)


@triton.jit
def _pivots(low: tl.tensor, high: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    top = tl.minimum(high, row_max)
    step = tl.minimum(top - low, _WIDEST_SPAN) * (1 / (NUM_PIVOTS + 1))
    return tl.maximum(top - step * (tl.arange(0, NUM_PIVOTS) + 1).to(tl.float32), low)


@triton.jit
def load_bracket(plan: tl.tensor, tallies: tl.tensor, rounds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """After this many rounds."""
    low, high, row_max = tl.load(plan + LOW), tl.load(plan + HIGH), tl.load(plan + ROW_MAX)
    for index in range(tl.where(tl.load(plan + NARROWS) != 0, rounds, 0)):
        pivots, target = _pivots(low, high, row_max), tl.load(plan + TARGET)
        masses = tl.load(tallies + index * NUM_PIVOTS + tl.arange(0, NUM_PIVOTS)).to(tl.float32)
        low = tl.max(tl.where(masses > target * (1 + _MARGIN), pivots, low), 0)
        high = tl.min(tl.where(masses < target * (1 - _MARGIN), pivots, high), 0)
    return low, high


@triton.jit
def _load_tile(
    logits: tl.tuple,
    penalty: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    places: tl.tensor,
    num_live: tl.tensor,
    vocab_size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The blocks at these places among the live ones, and their logits."""
    blocks = tl.load(live + places, places < num_live, 0)
    ids = ids_of(blocks)
    return blocks, load_logits(logits, penalty, row, ids, (places < num_live)[:, None] & (ids < vocab_size))


@triton.jit(do_not_specialize=["num_splits", "rounds"])
def narrow_bracket(
    scratch: tl.tuple,
    logits: tl.tuple,
    penalty: tl.tuple,
    vocab_size: tl.tensor,
    num_splits: tl.tensor,
    rounds: tl.tensor,
    TILE_BLOCKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """One more round, after `rounds`."""
    row, start = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits * TILE_BLOCKS
    plan, tallies, _, live, _listed = scratch_of(scratch, row, vocab_size)
    gdc_wait_and_launch(USE_GDC)
    num_live = tl.load(plan + NUM_LIVE).to(tl.int32)
    if (tl.load(plan + NARROWS) != 0) & (start < num_live):
        row_max, scale, counts_tokens = tl.load(plan + ROW_MAX), tl.load(plan + SCALE), tl.load(plan + TOP_K) != 0
        low, high = load_bracket(plan, tallies, rounds)
        pivots, masses = _pivots(low, high, row_max), tl.zeros((NUM_PIVOTS,), tl.int64)
        for first in range(start, num_live, num_splits * TILE_BLOCKS):
            x = _load_tile(logits, penalty, row, live, first + tl.arange(0, TILE_BLOCKS), num_live, vocab_size)[1]
            x = x.reshape(x.numel)
            weights = tl.where(counts_tokens, 1.0, weight_of(x, row_max, scale))
            masses += mass_of(tl.sum(tl.where(x[None, :] >= pivots[:, None], weights[None, :], 0.0), 1))
        tl.atomic_add(tallies + rounds * NUM_PIVOTS + tl.arange(0, NUM_PIVOTS), masses, sem="relaxed")


@triton.jit(do_not_specialize=["num_splits", "rounds"])
def list_bracket(
    scratch: tl.tuple,
    logits: tl.tuple,
    penalty: tl.tuple,
    vocab_size: tl.tensor,
    num_splits: tl.tensor,
    rounds: tl.tensor,
    TILE_BLOCKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Lists the tokens in the bracket, in any order, and sums each block's mass above it."""
    row, start = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits * TILE_BLOCKS
    plan, tallies, kept_masses, live, listed = scratch_of(scratch, row, vocab_size)
    gdc_wait_and_launch(USE_GDC)
    num_live = tl.load(plan + NUM_LIVE).to(tl.int32)
    if start < num_live:
        row_max, scale, has_k = tl.load(plan + ROW_MAX), tl.load(plan + SCALE), tl.load(plan + TOP_K) != 0
        low, high = load_bracket(plan, tallies, rounds)
        high = tl.where(has_k, INFINITY, high)  # Top-p may yet cut anywhere in the top k.
        for first in range(start, num_live, num_splits * TILE_BLOCKS):
            places = first + tl.arange(0, TILE_BLOCKS)
            blocks, x = _load_tile(logits, penalty, row, live, places, num_live, vocab_size)
            if high < INFINITY:
                above = mass_of(tl.where(x >= high, weight_of(x, row_max, scale), 0.0))
                tl.store(kept_masses + blocks, tl.sum(above, 1), places < num_live)
            if low < high:
                inside = ((x >= low) & (x < high)).to(tl.int32)
                sizes = tl.sum(inside, 1)
                length = tl.atomic_add(tallies + NUM_TALLIES - 1, tl.sum(sizes, 0).to(tl.int64), sem="relaxed")
                starts = length.to(tl.int32) + tl.cumsum(sizes, 0) - sizes
                tl.store(listed + (starts[:, None] + tl.cumsum(inside, 1) - 1), ids_of(blocks), inside != 0)
