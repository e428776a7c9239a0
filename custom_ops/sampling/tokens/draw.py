"""The choice of a token: of a block first, and then within it.

Each choice is a race, which the reference describes. Unlike a search of the running sum, a race seldom has another
winner when the logits are rounded differently. Two races take one random number for each block, not each token.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.sampling.tokens.blocks import (
    BLOCK_SIZE,
    UNIT_MASS,
    find_counts,
    load_logits,
    load_setting,
    load_stats,
    load_temperature,
    weight_of,
)
from opweld.custom_ops.sampling.tokens.cut import find_cut, load_listed, open_list
from opweld.custom_ops.sampling.tokens.plan import FLOOR, NUM_LIVE, scratch_of


@triton.jit
def _race(
    weights: tl.tensor, seed: tl.tensor, offset: tl.tensor, entrants: tl.tensor, STREAM: tl.constexpr
) -> tl.tensor:
    zeros = tl.zeros_like(entrants)
    bits = tl.philox(seed, zeros + offset.to(tl.int32), zeros + (offset >> 32).to(tl.int32), entrants, zeros + STREAM)[
        0
    ]
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - uniform), corrected for what the subtraction rounds away. The short times are those that win.
    rest = 1 - uniform
    times = tl.where(rest == 1, uniform, tl.log(rest) * uniform / (rest - 1))
    return tl.argmax(tl.where(weights > 0, weights / times, -1.0), 0)


@triton.jit
def _argmax(x: tl.tensor, is_nan: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """As in torch: the first NaN, or else the first maximum."""
    places = tl.arange(0, x.shape[0])
    return tl.min(tl.where(is_nan, places, tl.where(x == row_max, places + x.shape[0], 2 * x.shape[0])), 0) % x.shape[0]


@triton.jit
def _apply_filters(
    scratch: tl.tuple,
    logits: tl.tuple,
    penalty: tl.tuple,
    row: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cut, and each block's mass from there up."""
    plan, _, kept_masses, _live, _listed = scratch_of(scratch, row, vocab_size)
    tail, floor = open_list(scratch, row, vocab_size), tl.load(plan + FLOOR)
    ids, x, masses = load_listed(logits, penalty, tail, 0, LANES)
    cut = tl.maximum(find_cut(scratch, logits, penalty, (ids, x, masses), tail, vocab_size, BLOCK_N)[0], floor)
    tl.debug_barrier()
    tl.atomic_add(kept_masses + ids // BLOCK_SIZE, masses, x >= cut, sem="relaxed")
    for first in range(LANES, tail[2], LANES):
        ids, x, masses = load_listed(logits, penalty, tail, first, LANES)
        tl.atomic_add(kept_masses + ids // BLOCK_SIZE, masses, x >= cut, sem="relaxed")
    tl.debug_barrier()
    blocks = tl.arange(0, BLOCK_N)
    return cut, tl.load(kept_masses + blocks, blocks < tl.cdiv(vocab_size, BLOCK_SIZE), 0, cache_modifier=".cg")


@triton.jit
def choose_token(
    tokens: tl.tensor,
    logprobs: tl.tensor,
    scratch: tl.tuple,
    stats: tl.tensor,
    logits: tl.tuple,
    penalty: tl.tuple,
    temperature: tl.tuple,
    seeds: tl.tuple,
    offsets: tl.tuple,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`scratch` is None if no row has a filter."""
    row = tl.program_id(0).to(tl.int64)
    gdc_wait_and_launch(USE_GDC)
    seed, offset = load_setting(seeds, row), load_setting(offsets, row).to(tl.int64)
    samples, heat, scale = load_temperature(temperature, row)
    row_max, block_max, masses, has_nan = load_stats(stats, row, vocab_size, scale, BLOCK_N)
    cut = tl.full((), -INFINITY, tl.float32)
    if scratch is not None:  # noqa: SIM102  (only this condition is a constant)
        if tl.load(scratch_of(scratch, row, vocab_size)[0] + NUM_LIVE) != 0:
            cut, masses = _apply_filters(scratch, logits, penalty, row, vocab_size, BLOCK_N, LANES)

    if samples:
        block = _race(masses.to(tl.float32), seed, offset, tl.arange(0, BLOCK_N), 0)
    else:
        block = _argmax(block_max, has_nan, row_max)
    ids = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = load_logits(logits, penalty, row, ids, ids < vocab_size)
    log_total = tl.log(tl.sum(masses, 0).to(tl.float32) * (1 / UNIT_MASS))
    if samples:
        place = _race(tl.where(x >= cut, weight_of(x, row_max, scale), 0.0), seed, offset, ids, 1)
    else:
        place = _argmax(x, x != x, row_max)
    token, is_sound = block * BLOCK_SIZE + place, tl.abs(row_max) < INFINITY
    logprob = tl.div_rn(tl.max(tl.where(ids == token, x, -INFINITY), 0) - row_max, heat) - log_total
    token = tl.where(samples & ~is_sound, -1, token)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.where(is_sound, logprob, float("nan")))
    if penalty is not None:
        count, has_slot = find_counts(penalty, row, token)
        tl.atomic_add(count, 2, has_slot & (token >= 0), sem="relaxed")
