"""The exact cut of top-k and top-p, which one program finds among a row's listed tokens.

`head` holds the ids, logits and masses of the first of them. `tail` is what it takes to load the others.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.sampling.tokens.bisection import merge, merge_lanes, partition, pivot_between
from opweld.custom_ops.sampling.tokens.blocks import BLOCK_SIZE, load_logits, mass_of, weight_of
from opweld.custom_ops.sampling.tokens.plan import (
    LOW,
    NUM_TALLIES,
    ROW_MAX,
    SCALE,
    TARGET,
    TOP_K,
    TOP_P,
    as_target,
    scratch_of,
)

# What a search goes by: logits that count one each, logits with their masses, or the ids of the tokens at a cut.
BY_COUNT, BY_MASS, BY_ID = map(tl.constexpr, range(3))


@triton.jit
def open_list(scratch: tl.tuple, row: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, ...]:
    """The list's `tail`."""
    plan, tallies, _, _live, listed = scratch_of(scratch, row, vocab_size)
    length = tl.load(tallies + NUM_TALLIES - 1).to(tl.int32)
    return row, listed, length, tl.load(plan + ROW_MAX), tl.load(plan + SCALE)


@triton.jit
def load_listed(
    logits: tl.tuple, penalty: tl.tuple, tail: tl.tuple, first: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row, listed, length, row_max, scale = tail
    places = first + tl.arange(0, LANES)
    ids = tl.load(listed + places, places < length, 0)
    x = load_logits(logits, penalty, row, ids, places < length)
    return ids, x, mass_of(weight_of(x, row_max, scale))


@triton.jit
def _partition_by(
    entries: tl.tuple, pivot: tl.tensor, cut: tl.tensor, BY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    ids, keys, masses = entries
    if BY == BY_COUNT:
        masses = tl.full(ids.shape, 1, tl.int32)
    if BY == BY_ID:
        keys = tl.where(keys == cut, ids.to(tl.float32), tl.where(keys > cut, INFINITY, -INFINITY))
    return partition(keys, masses, pivot)


@triton.jit
def _probe(
    logits: tl.tuple,
    penalty: tl.tuple,
    head: tl.tuple,
    tail: tl.tuple,
    pivot: tl.tensor,
    cut: tl.tensor,
    BY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The whole list's `partition`."""
    LANES: tl.constexpr = head[0].shape[0]
    mass, up, down = _partition_by(head, pivot, cut, BY)
    for first in range(LANES, tail[2], LANES):
        more = _partition_by(load_listed(logits, penalty, tail, first, LANES), pivot, cut, BY)
        mass, up, down = merge(mass, up, down, *more)
    return merge_lanes(mass, up, down)


@triton.jit
def search(
    logits: tl.tuple,
    penalty: tl.tuple,
    head: tl.tuple,
    tail: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    cut: tl.tensor,
    BY: tl.constexpr,
) -> tl.tensor:
    """The highest key up to `high` at which the target is reached, or else `low`."""
    while low < high:
        mass, up, down = _probe(logits, penalty, head, tail, pivot_between(low, high), cut, BY)
        low, high = tl.where(mass >= target, up, low), tl.where(mass >= target, high, down)
    return low


@triton.jit
def find_cut(
    scratch: tl.tuple,
    logits: tl.tuple,
    penalty: tl.tuple,
    head: tl.tuple,
    tail: tl.tuple,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cut, before min-p, and the mass that top-p takes from the list."""
    plan, _, kept_masses, _live, _listed = scratch_of(scratch, tail[0], vocab_size)
    # The first bracket will do. All that rounds have ruled out is missing from the list, and a step skips that at once.
    cut, row_max, top_k, top_p = tl.load(plan + LOW), tail[3], tl.load(plan + TOP_K), tl.load(plan + TOP_P)
    target = tl.full((), 0, tl.int64)
    if top_k != 0:
        cut = search(logits, penalty, head, tail, cut, row_max, top_k.to(tl.int32), cut, BY_COUNT)
    if top_p < 1:
        if top_k != 0:
            target = as_target(top_p * _probe(logits, penalty, head, tail, cut, cut, BY_MASS)[0].to(tl.float32))
        else:
            blocks = tl.arange(0, BLOCK_N)
            above = tl.load(kept_masses + blocks, blocks < tl.cdiv(vocab_size, BLOCK_SIZE), 0)
            target = as_target(tl.load(plan + TARGET)) - tl.sum(above, 0)
        cut = search(logits, penalty, head, tail, cut, row_max, target, cut, BY_MASS)
    return cut, target
