"""Split-KV attention over a cache, paged or not.

A tile's rows are the pairs of a token and a query head that share a KV head, so a decode step reads each key once.
The host fixes the number of splits from the cache's capacity, and each program finds its share of the keys from the
lengths on the device: one CUDA graph serves every length, and keeps every split busy.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.append import norm_and_rope
from opweld.custom_ops.attention.kv_cache.codec import store_rows
from opweld.custom_ops.attention.kv_cache.mainloop import attend_keys, empty_planes_state, planes_of_queries
from opweld.custom_ops.attention.kv_cache.paging import load_bound
from opweld.custom_ops.attention.kv_cache.planes import join_planes
from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.common.online_softmax import normalize
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, launch_next, prefetch, prefetch_vector
from opweld.custom_ops.common.split_kv import split_keys, store_stats
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float, load_tile


@triton.jit(do_not_specialize=["q_len", "capacity", "num_pages", "num_splits", "window_left", "window_right"])
def split_kv_attention(
    out: tl.tuple,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    q: tl.tuple,
    q_rope: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    rope_keys: tl.tuple,
    table: tl.tuple,
    lengths: tl.tuple,
    starts: tl.tuple,
    q_lengths: tl.tuple,
    mask: tl.tuple,
    slopes: tl.tuple,
    sinks: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    tables: tl.tuple,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    positions: tl.tuple,
    q_len: tl.tensor,
    capacity: tl.tensor,
    num_pages: tl.tensor,
    num_splits: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    CACHE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPE_SIZE_PADDED: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PREFETCHED_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With one split the result goes to `out` and `lse`, and otherwise to the partial tensors for `combine_splits`.

    Given `k` and `v`, which are of one token, it first does the work of `append_tokens`.
    """
    launch_next(USE_GDC)
    NUM_QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    # Tiles of rows that read the same keys run side by side, those with the most keys to read first.
    num_m_blocks = tl.cdiv(q_len * NUM_QUERIES_PER_KV, BLOCK_M)
    start_m, rest = (num_m_blocks - 1 - tl.program_id(0) % num_m_blocks) * BLOCK_M, tl.program_id(0) // num_m_blocks
    kv_head, split, seq = rest % NUM_KV_HEADS, rest // NUM_KV_HEADS % num_splits, rest // NUM_KV_HEADS // num_splits
    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
    tokens, heads = offs_m // NUM_QUERIES_PER_KV, kv_head * NUM_QUERIES_PER_KV + offs_m % NUM_QUERIES_PER_KV

    if PREFETCHED_KEYS:  # Bounds that the previous kernel has yet to write only spoil the guess.
        first = load_bound(starts, seq, 0, capacity, True)
        last = load_bound(lengths, seq, capacity, capacity, True)
        first, last = split_keys(tl.maximum(first, last - q_len - window_left), last, split, num_splits, BLOCK_N)
        if first < last:
            slots = tl.minimum(first + tl.arange(0, PREFETCHED_KEYS)[:, None], last - 1)
            _prefetch_rows(keys[0], seq, kv_head, slots, CACHE.head_size, CACHE.head_size_padded, USE_GDC)
            _prefetch_rows(values[0], seq, kv_head, slots, CACHE.value_size, CACHE.value_size_padded, USE_GDC)
    if q_weight is not None:
        prefetch_vector(q_weight, CACHE.head_size, USE_GDC)
    if k_weight is not None:
        prefetch_vector(k_weight, CACHE.head_size, USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    length = load_bound(lengths, seq, capacity, capacity)
    num_tokens = load_bound(q_lengths, seq, q_len, q_len)
    first_key = load_bound(starts, seq, 0, capacity)
    if k is not None:
        position = tl.load(address_2d(positions, seq, 0))
        new_value = load_tile(v, seq, kv_head, 0, 0, 1, CACHE.value_size, BLOCK_M, CACHE.value_size_padded)
    queries = norm_and_rope(
        q, seq, heads, tokens, q_len, tables, q_weight, eps, weight_offset,
        CACHE.head_size, CACHE.head_size_padded, ROTARY_DIM, TABLE_WIDTH, INTERLEAVED,
    )  # fmt: skip
    if k is not None:
        new_key = norm_and_rope(
            k, seq, kv_head, tl.arange(0, BLOCK_M)[:, None], 1, tables, k_weight, eps, weight_offset,
            CACHE.head_size, CACHE.head_size_padded, ROTARY_DIM, TABLE_WIDTH, INTERLEAVED,
        )  # fmt: skip
    query_planes = planes_of_queries(queries, CACHE)
    q_pe, slope = None, None
    if q_rope is not None:
        offs_r = tl.arange(0, ROPE_SIZE_PADDED)[None, :]
        q_pe = tl.load(address_4d(q_rope, seq, heads, tokens, offs_r), (tokens < q_len) & (offs_r < ROPE_SIZE), 0.0)
    if slopes is not None:
        slope = load_float(address_2d(slopes, seq, heads), tokens < q_len)

    diagonal = length - num_tokens if BOTTOM_RIGHT else 0
    last_token = tl.minimum((start_m + BLOCK_M - 1) // NUM_QUERIES_PER_KV, num_tokens - 1)
    first_key = tl.maximum(first_key, start_m // NUM_QUERIES_PER_KV + diagonal - window_left)
    end_key = tl.minimum(length, last_token + diagonal + window_right + 1)
    begin, end = split_keys(first_key, end_key, split, num_splits, BLOCK_N)
    if k is not None:  # The one split that reads the token writes it. If none does, the first.
        is_read = (position >= first_key) & (position < end_key)
        is_own = tl.where(is_read, (position >= begin) & (position < end), split == 0)
        rows = tl.arange(0, BLOCK_M)[:, None]
        written = is_own & (position >= 0) & (position < capacity) & (rows == 0)
        store_rows(keys, seq, kv_head, position + rows, written, new_key, None, CACHE.head_size, "plain", 1, False)
        store_rows(values, seq, kv_head, position + rows, written, new_value, None, CACHE.value_size, "plain", 1, False)
        tl.debug_barrier()
    own_keys = tokens + diagonal
    first_visible = tl.maximum(own_keys - window_left, first_key)
    last_visible = tl.where(tokens < num_tokens, tl.minimum(own_keys + window_right, end - 1), -1)

    row_max, row_sum, acc = attend_keys(
        empty_planes_state(BLOCK_M, CACHE), query_planes, keys, values, table, seq, kv_head, num_pages,
        (first_key, begin, end), (first_visible, last_visible), score_scale, cap_scale, CACHE, BLOCK_N, LOG2_E,
        PRECISION, q_pe, rope_keys, ROPE_SIZE, slope, own_keys, mask, (heads, tokens, q_len),
    )  # fmt: skip

    joined = join_planes(acc)
    offs_d = tl.arange(0, CACHE.value_size_padded)[None, :]
    flat_rows = (seq.to(tl.int64) * NUM_HEADS + heads) * q_len + tokens
    stored = (tokens < q_len) & (offs_d < CACHE.value_size)
    if partial_out is None:
        factor, row_lse = normalize(row_max, row_sum, sinks, heads)
        tl.store(address_4d(out, seq, heads, tokens, offs_d), joined * factor, stored)
        tl.store(lse + flat_rows, row_lse, tokens < q_len)
    else:
        tl.store(partial_out + (flat_rows * num_splits + split) * CACHE.value_size + offs_d, joined, stored)
        store_stats(partial_stats, flat_rows, split, num_splits, (row_max, row_sum), tokens < q_len)


@triton.jit
def _prefetch_rows(
    rows: tl.tuple,
    seq: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    offs_d = tl.minimum(tl.arange(0, (SIZE_PADDED + 31) // 32)[None, :] * 32, SIZE - 1)
    prefetch(address_4d(rows, seq, head, slots, offs_d), USE_GDC)
