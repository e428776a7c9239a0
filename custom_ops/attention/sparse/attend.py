"""Attention over gathered keys, for any GPU and size. A tile is some heads of one token, over one split of its keys.

A block of keys is read once, and serves both QK and PV.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse.fp8 import GROUP, decode_group, load_encoded, narrowed
from opweld.custom_ops.attention.sparse.keys import CAPACITY, entries_in, query_of, rows_in, visible_keys
from opweld.custom_ops.attention.sparse.splits import count_tiles, finalize_split, schedule_tile, store_out
from opweld.custom_ops.attention.sparse.tokens import locate_token
from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import split_blocks
from opweld.custom_ops.common.tensor_cores import accumulate, dot
from opweld.custom_ops.common.tiles import address_3d

RUN_TIME_SIZES = ["num_seqs", "num_tokens", "num_items", "window_left", "ratio"]


@triton.constexpr_function
def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def sparse_attention(
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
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
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    window_left: tl.tensor,
    ratio: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    # The channels are taken in blocks: an FP8 row's groups, or else all at once. True float32 adds term by term, and
    # one sum over a whole head would be less accurate than torch's.
    QUANTIZED: tl.constexpr = window[0].dtype.element_ty == tl.uint8
    BLOCK_D: tl.constexpr = GROUP if QUANTIZED or (PRECISION == "ieee" and SIZE > GROUP) else _padded(SIZE)
    D_BLOCKS: tl.constexpr = (SIZE + BLOCK_D - 1) // BLOCK_D
    offs_n, offs_d = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    for tile in range(tl.program_id(0), count_tiles(num_items, NUM_HEADS, BLOCK_M), tl.num_programs(0)):
        item, first_head, token, split, num_splits = schedule_tile(
            tile, plan, num_tokens, num_items, NUM_HEADS, BLOCK_M
        )
        if num_splits > 0:
            heads = first_head + tl.arange(0, BLOCK_M)[:, None]
            queries: tl.tuple = ()
            acc: tl.tuple = ()
            for INDEX in tl.static_range(D_BLOCKS):
                inside = (heads < NUM_HEADS) & (offs_d + INDEX * BLOCK_D < SIZE)
                queries += (tl.load(address_3d(q, token, heads, offs_d + INDEX * BLOCK_D), inside, 0.0),)
                acc += (tl.zeros((BLOCK_M, BLOCK_D), tl.float32),)
            if rotary is not None:
                offs_r = tl.arange(0, _padded(ROTARY_SIZE))[None, :]
                inside = (heads < NUM_HEADS) & (offs_r < ROTARY_SIZE)
                rotary_queries = tl.load(address_3d(q_rotary, token, heads, offs_r), inside, 0.0)

            seq, position = locate_token(token, cu_seqlens, lengths, num_seqs, num_tokens // num_seqs, window[CAPACITY])
            blocks, bounds = visible_keys(
                token, position, offs_n, window, entries, indices, counts, window_left, ratio, HAS_ENTRIES
            )
            first, end = split_blocks(split, num_splits, blocks)
            query = query_of(token, seq, position, end, window, window_left)

            row_max, row_sum = tl.full((BLOCK_M, 1), -INFINITY, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
            for n_block in range(first, end):
                found = entries_in(n_block, offs_n, query, bounds, indices)
                rows, rotary_rows, present = rows_in(
                    n_block, offs_n, found, query, bounds, window, entries, rotary, mask,
                    WINDOW_PAGE, ENTRY_PAGE, HAS_ENTRIES,
                )  # fmt: skip
                keys: tl.tuple = ()
                if QUANTIZED:
                    encoded = load_encoded(rows[:, None], present[:, None], offs_d)
                    for INDEX in tl.static_range(D_BLOCKS):
                        keys += (narrowed(decode_group(encoded, INDEX), queries[0].dtype),)
                else:
                    for INDEX in tl.static_range(D_BLOCKS):
                        offs = offs_d + INDEX * BLOCK_D
                        keys += (tl.load(rows[:, None] + offs, present[:, None] & (offs < SIZE), 0.0),)
                scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                for INDEX in tl.static_range(D_BLOCKS):
                    scores = accumulate(queries[INDEX], keys[INDEX].T, PRECISION, scores)
                if rotary is not None:
                    inside_rows = present[:, None] & (offs_r < ROTARY_SIZE)
                    rotary_keys = tl.load(rotary_rows[:, None] + offs_r, inside_rows, 0.0)
                    scores = dot(rotary_queries, rotary_keys.T, PRECISION, scores)
                scores = tl.where(present[None, :], scores * scale, -INFINITY)

                p, alpha, row_max, row_sum = online_softmax(scores, None, row_max, row_sum, LOG2_E, KEEP_DIMS=True)
                earlier, acc = acc, ()
                for INDEX in tl.static_range(D_BLOCKS):
                    acc += (dot(p.to(keys[0].dtype), keys[INDEX], PRECISION, earlier[INDEX] * alpha),)

            factor = finalize_split(
                lse, partial_stats, sinks, token, item, num_splits, heads, row_max, row_sum, NUM_HEADS
            )
            for INDEX in tl.static_range(D_BLOCKS):
                offs, result = offs_d + INDEX * BLOCK_D, acc[INDEX] * factor
                store_out(out, partial_out, token, item, num_splits, heads, offs, result, NUM_HEADS, SIZE)
