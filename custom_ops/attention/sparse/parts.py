"""What becomes of a part of a token's keys: the result itself if it is the only one, and else a share in a merge.

A part leaves its own softmax's result, in the output's dtype, with its largest score and its sum of exponentials.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.merge import normalize, shifted_exp
from opweld.custom_ops.attention.sparse.plan import part_in, slots_of
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch


@triton.jit
def job_count(slots: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """A job is a tile of heads of a slot."""
    return slots * ((HEADS + ROWS - 1) // ROWS)


@triton.jit
def part_of_job(
    job: tl.tensor, plan: tl.tensor, tokens: tl.tensor, slots: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The slot, the first head, the token, the part and the parts. Late tokens see the most, so they start first."""
    HEAD_TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    slot = slots - 1 - job // HEAD_TILES
    token, part, parts = part_in(slot, plan, tokens, slots)
    return slot, job % HEAD_TILES * ROWS, token, part, parts


@triton.jit
def conclude(
    lse: tl.tensor,
    partial_states: tl.tensor,
    sinks: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Stores the softmax's state, and returns the factor of its weighted sums."""
    factor, log_total = normalize(top, total, sinks, tl.minimum(heads, HEADS - 1))
    if lse is not None:
        tl.store(lse + token.to(tl.int64) * HEADS + heads, log_total, (heads < HEADS) & (parts == 1))
    if partial_states is not None:
        tl.store(partial_states + (slot * HEADS + heads) * 2, top, heads < HEADS)
        tl.store(partial_states + (slot * HEADS + heads) * 2 + 1, total, heads < HEADS)
        factor = tl.where(parts == 1, factor, normalize(top, total, None, heads)[0])
    return factor


@triton.jit
def store_sums(
    out: tl.tensor,
    partial_sums: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    channels: tl.tensor,
    sums: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    target = out + token.to(tl.int64) * (HEADS * SIZE)
    if partial_sums is not None:
        target = tl.where(parts == 1, target, partial_sums + slot.to(tl.int64) * (HEADS * SIZE))
    tl.store(target + heads * SIZE + channels, sums, (heads < HEADS) & (channels < SIZE))


@triton.jit(do_not_specialize=["tokens", "slots"])
def merge_parts(
    out: tl.tensor,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
    sinks: tl.tensor,
    plan: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes one head of one token. The sink joins here, once."""
    gdc_wait_and_launch(USE_GDC)
    token, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, parts = slots_of(token, plan, tokens, slots)
    if parts <= 1:
        return
    channels = tl.arange(0, PADDED)
    top, total, sums = -INFINITY, 0.0, tl.zeros((PADDED,), tl.float32)
    for start in range(0, parts, PARTS):
        present = start + tl.arange(0, PARTS)[:, None] < parts
        rows = (first + start + tl.arange(0, PARTS)[:, None]) * HEADS + head
        tops = tl.load(partial_states + 2 * rows, present, -INFINITY)
        totals = tl.load(partial_states + 2 * rows + 1, present, 0.0)
        results = tl.load(partial_sums + rows.to(tl.int64) * SIZE + channels, present & (channels < SIZE), 0.0)
        new_top = tl.maximum(top, tl.max(tops))
        weights, decay, top = totals * shifted_exp(tops, new_top), shifted_exp(top, new_top), new_top
        total, sums = total * decay + tl.sum(weights), sums * decay + tl.sum(weights * results.to(tl.float32), 0)
    factor, log_total = normalize(top, total, sinks, head)
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE + channels, sums * factor, channels < SIZE)
    if lse is not None:
        tl.store(lse + tl.program_id(0), log_total)
