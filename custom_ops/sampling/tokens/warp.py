"""The kernels that only `warp_logits` has. They write the scores, which the others then read as logits."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.sampling.tokens.blocks import load_setting
from opweld.custom_ops.sampling.tokens.cut import BY_ID, find_cut, load_listed, open_list, search
from opweld.custom_ops.sampling.tokens.plan import (
    FIRST_TIE,
    FLOOR,
    NUM_FIELDS,
    NUM_LIVE,
    ROW_MAX,
    plan_row,
    scratch_of,
)


@triton.jit
def _locate_tile(vocab_size: tl.tensor, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    num_tiles = tl.cdiv(vocab_size, BLOCK_V)
    return (tl.program_id(0) // num_tiles).to(tl.int64), tl.program_id(0) % num_tiles * BLOCK_V


@triton.jit(do_not_specialize=["num_seen"])
def scale_logits(
    scores: tl.tensor,
    logits: tl.tuple,
    seen: tl.tuple,
    first_seen: tl.tuple,
    num_seen: tl.tensor,
    penalty: tl.tensor,
    inverse_penalty: tl.tensor,
    inverse_temperature: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK_V: tl.constexpr,
    BLOCK_SEEN: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Writes a tile, and then its seen tokens again with their penalty. One that was seen twice gets the same twice."""
    row, start = _locate_tile(vocab_size, BLOCK_V)
    scores += row * vocab_size
    ids = start + tl.arange(0, BLOCK_V)
    gdc_wait_and_launch(USE_GDC)
    x = tl.load(address_2d(logits, row, ids), ids < vocab_size).to(tl.float32)
    tl.store(scores + ids, x * inverse_temperature, ids < vocab_size)
    if seen is not None:
        skipped = 0 if first_seen is None else load_setting(first_seen, row)
        tl.debug_barrier()
        for first in range(0, num_seen, BLOCK_SEEN):
            places = first + tl.arange(0, BLOCK_SEEN)
            tokens = tl.load(address_2d(seen, row, places), (places >= skipped) & (places < num_seen), -1)
            is_here = (tokens >= start) & (tokens < tl.minimum(start + BLOCK_V, vocab_size))
            y = tl.load(address_2d(logits, row, tokens), is_here).to(tl.float32)
            tl.store(scores + tokens, y * tl.where(y < 0, penalty, inverse_penalty) * inverse_temperature, is_here)


@triton.jit(do_not_specialize=["top_k"])
def plan_alike(
    is_sound: tl.tensor,
    scratch: tl.tuple,
    stats: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
    FEW_BLOCKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Plans rows that all have the same settings."""
    row = tl.program_id(0).to(tl.int64)
    gdc_wait_and_launch(USE_GDC)
    p, least = tl.full((), top_p, tl.float32), tl.full((), min_p, tl.float32)
    has_distribution = plan_row(scratch, stats, None, row, top_k, p, least, vocab_size, BLOCK_N, FEW_BLOCKS)
    if is_sound is not None:
        tl.store(is_sound + row, has_distribution)


@triton.jit
def raise_floor(
    scratch: tl.tuple,
    logits: tl.tuple,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """From min-p's cut to that of all three filters. Of the tokens at its cut, top-p keeps the last ones."""
    row = tl.program_id(0).to(tl.int64)
    plan = scratch_of(scratch, row, vocab_size)[0]
    gdc_wait_and_launch(USE_GDC)
    if tl.load(plan + NUM_LIVE) != 0:
        tail, floor = open_list(scratch, row, vocab_size), tl.load(plan + FLOOR)
        head = load_listed(logits, None, tail, 0, LANES)
        cut, target = find_cut(scratch, logits, None, head, tail, vocab_size, BLOCK_N)
        first_tie = tl.full((), 0.0, tl.float32)
        if (target > 0) & (cut >= floor):
            first_tie = search(logits, None, head, tail, first_tie, first_tie + vocab_size, target, cut, BY_ID)
        tl.debug_barrier()
        tl.store(plan + FLOOR, tl.maximum(cut, floor))
        tl.store(plan + FIRST_TIE, first_tie)


@triton.jit
def mask_scores(
    scores: tl.tensor,
    plans: tl.tensor,
    times: tl.tuple,
    vocab_size: tl.tensor,
    BLOCK_V: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    row, start = _locate_tile(vocab_size, BLOCK_V)
    plan, ids = plans + row * NUM_FIELDS, start + tl.arange(0, BLOCK_V)
    scores += row * vocab_size + ids
    gdc_wait_and_launch(USE_GDC)
    x, cut, first_tie = tl.load(scores, ids < vocab_size), tl.load(plan + FLOOR), tl.load(plan + FIRST_TIE).to(tl.int32)
    x = tl.where((x < cut) | ((x == cut) & (ids < first_tie)), -INFINITY, x)
    if times is not None:
        row_max = tl.load(plan + ROW_MAX)
        x = tl.exp(x - tl.where(row_max < INFINITY, row_max, float("nan"))) / tl.load(
            address_2d(times, row, ids), ids < vocab_size, 1.0
        )
    tl.store(scores, x, ids < vocab_size)
