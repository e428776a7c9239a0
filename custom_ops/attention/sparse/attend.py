"""Attention over gathered keys, for any GPU and size. A program takes some heads of one token, over part of its keys.

A tile of keys is read once, and serves both products.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.merge import shifted_exp
from opweld.custom_ops.attention.sparse.fp8 import GROUP, decode_group, load_encoded, narrowed
from opweld.custom_ops.attention.sparse.keys import CAPACITY, entries_in, reach_of, rows_in
from opweld.custom_ops.attention.sparse.parts import conclude, job_count, part_of_job, store_sums
from opweld.custom_ops.attention.sparse.plan import tiles_in
from opweld.custom_ops.attention.sparse.tokens import place_of
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import accumulate, dot
from opweld.custom_ops.common.tiles import address_3d

RUN_TIME_SIZES = ["sequences", "tokens", "slots", "reach_back", "ratio"]


@triton.constexpr_function
def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def attend(
    out: tl.tensor,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
    q: tl.tuple,
    q_rotary: tl.tuple,
    window: tl.tuple,
    entries: tl.tuple,
    rotary: tl.tuple,
    indices: tl.tuple,
    mask: tl.tuple,
    counts: tl.tensor,
    cu_seqlens: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    plan: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    reach_back: tl.tensor,
    ratio: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    # The channels are taken in blocks: an FP8 row's groups, or else all at once. True float32 adds term by term, and
    # one sum over a whole head would be less accurate than torch's.
    QUANTIZED: tl.constexpr = window[0].dtype.element_ty == tl.uint8
    BLOCK: tl.constexpr = GROUP if QUANTIZED or (PRECISION == "ieee" and SIZE > GROUP) else _padded(SIZE)
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    lanes, channels = tl.arange(0, KEYS), tl.arange(0, BLOCK)[None, :]
    for job in range(tl.program_id(0), job_count(slots, HEADS, ROWS), tl.num_programs(0)):
        slot, first_head, token, part, parts = part_of_job(job, plan, tokens, slots, HEADS, ROWS)
        if parts > 0:
            heads = first_head + tl.arange(0, ROWS)[:, None]
            queries: tl.tuple = ()
            sums: tl.tuple = ()
            for INDEX in tl.static_range(BLOCKS):
                inside = (heads < HEADS) & (INDEX * BLOCK + channels < SIZE)
                queries += (tl.load(address_3d(q, token, heads, INDEX * BLOCK + channels), inside, 0.0),)
                sums += (tl.zeros((ROWS, BLOCK), tl.float32),)
            if rotary is not None:
                rotary_channels = tl.arange(0, _padded(ROTARY_SIZE))[None, :]
                inside = (heads < HEADS) & (rotary_channels < ROTARY_SIZE)
                rotary_queries = tl.load(address_3d(q_rotary, token, heads, rotary_channels), inside, 0.0)

            sequence, position = place_of(token, cu_seqlens, lengths, sequences, tokens // sequences, window[CAPACITY])
            tiles, reach = reach_of(
                token, position, lanes, window, entries, indices, counts, reach_back, ratio, HAS_ENTRIES
            )
            first, past = tiles_in(part, parts, tiles)
            query = (token, sequence, position - reach_back, past)

            top, total = tl.full((ROWS, 1), -INFINITY, tl.float32), tl.zeros((ROWS, 1), tl.float32)
            for tile in range(first, past):
                found = entries_in(tile, lanes, query, reach, indices)
                rows, rotary_rows, present = rows_in(
                    tile,
                    lanes,
                    found,
                    query,
                    reach,
                    window,
                    entries,
                    rotary,
                    mask,
                    WINDOW_PAGE,
                    ENTRY_PAGE,
                    HAS_ENTRIES,
                )
                keys: tl.tuple = ()
                if QUANTIZED:
                    encoded = load_encoded(rows[:, None], present[:, None], channels)
                    for INDEX in tl.static_range(BLOCKS):
                        keys += (narrowed(decode_group(encoded, INDEX), queries[0].dtype),)
                else:
                    for INDEX in tl.static_range(BLOCKS):
                        block = INDEX * BLOCK + channels
                        keys += (tl.load(rows[:, None] + block, present[:, None] & (block < SIZE), 0.0),)
                scores = tl.zeros((ROWS, KEYS), tl.float32)
                for INDEX in tl.static_range(BLOCKS):
                    scores = accumulate(queries[INDEX], keys[INDEX].T, PRECISION, scores)
                if rotary is not None:
                    inside_rows = present[:, None] & (rotary_channels < ROTARY_SIZE)
                    rotary_keys = tl.load(rotary_rows[:, None] + rotary_channels, inside_rows, 0.0)
                    scores = dot(rotary_queries, rotary_keys.T, PRECISION, scores)
                scores = tl.where(present[None, :], scores * scale, -INFINITY)

                new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
                weights, decay, top = shifted_exp(scores, new_top), shifted_exp(top, new_top), new_top
                total = total * decay + tl.sum(weights, 1, keep_dims=True)
                earlier, sums = sums, ()
                for INDEX in tl.static_range(BLOCKS):
                    sums += (dot(weights.to(keys[0].dtype), keys[INDEX], PRECISION, earlier[INDEX] * decay),)

            factor = conclude(lse, partial_states, sinks, token, slot, parts, heads, top, total, HEADS)
            for INDEX in tl.static_range(BLOCKS):
                store_sums(
                    out,
                    partial_sums,
                    token,
                    slot,
                    parts,
                    heads,
                    INDEX * BLOCK + channels,
                    sums[INDEX] * factor,
                    HEADS,
                    SIZE,
                )
