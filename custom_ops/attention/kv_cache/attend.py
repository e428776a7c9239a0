"""Split-KV attention over a cache, paged or not.

A tile's rows are the pairs of a token and a query head that share a KV head, so a decode step reads each key once.
The host fixes the number of splits from the cache's capacity, and each program finds its share of the keys from the
lengths on the device: one CUDA graph serves every length, and keeps every split busy.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.scores import apply_softcap
from opweld.custom_ops.attention.kv_cache.codec import hadamard
from opweld.custom_ops.attention.kv_cache.paging import load_bound, locate, pages_of
from opweld.custom_ops.attention.kv_cache.planes import join_planes, load_planes, plane_count, split_planes
from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import normalize, online_softmax
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import split_keys, store_stats
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float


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
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    ROPE_SIZE_PADDED: tl.constexpr,
    KEY_KIND: tl.constexpr,
    VALUE_KIND: tl.constexpr,
    KEY_GROUPS: tl.constexpr,
    VALUE_GROUPS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With one split the result goes to `out` and `lse`, and otherwise to the partial tensors for `combine_splits`."""
    gdc_wait_and_launch(USE_GDC)
    NUM_QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    # Tiles of rows that read the same keys run side by side, those with the most keys to read first.
    num_m_blocks = tl.cdiv(q_len * NUM_QUERIES_PER_KV, BLOCK_M)
    start_m, rest = (num_m_blocks - 1 - tl.program_id(0) % num_m_blocks) * BLOCK_M, tl.program_id(0) // num_m_blocks
    kv_head, split, seq = rest % NUM_KV_HEADS, rest // NUM_KV_HEADS % num_splits, rest // NUM_KV_HEADS // num_splits
    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
    tokens, heads = offs_m // NUM_QUERIES_PER_KV, kv_head * NUM_QUERIES_PER_KV + offs_m % NUM_QUERIES_PER_KV

    offs_k = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    queries = tl.load(address_4d(q, seq, heads, tokens, offs_k), (tokens < q_len) & (offs_k < HEAD_SIZE), 0.0)
    if KEY_KIND != "plain":
        queries = hadamard(queries.to(tl.float32)).to(queries.dtype)
    query_planes = split_planes(queries, KEY_KIND)
    if q_rope is not None:
        offs_r = tl.arange(0, ROPE_SIZE_PADDED)[None, :]
        q_pe = tl.load(address_4d(q_rope, seq, heads, tokens, offs_r), (tokens < q_len) & (offs_r < ROPE_SIZE), 0.0)
    if slopes is not None:
        slope = load_float(address_2d(slopes, seq, heads), tokens < q_len)

    length = load_bound(lengths, seq, capacity, capacity)
    num_tokens = load_bound(q_lengths, seq, q_len, q_len)
    diagonal = length - num_tokens if BOTTOM_RIGHT else 0
    last_token = tl.minimum((start_m + BLOCK_M - 1) // NUM_QUERIES_PER_KV, num_tokens - 1)
    first_key = tl.maximum(load_bound(starts, seq, 0, capacity), start_m // NUM_QUERIES_PER_KV + diagonal - window_left)
    end_key = tl.minimum(length, last_token + diagonal + window_right + 1)
    begin, end = split_keys(first_key, end_key, split, num_splits, BLOCK_N)
    own_keys = tokens + diagonal
    first_visible = tl.maximum(own_keys - window_left, first_key)
    last_visible = tl.where(tokens < num_tokens, tl.minimum(own_keys + window_right, end - 1), -1)

    row_max = tl.full((BLOCK_M, 1), -INFINITY, tl.float32)
    row_sum = tl.zeros((BLOCK_M, 1), tl.float32)
    PLANES: tl.constexpr = plane_count(VALUE_KIND)
    acc = (tl.zeros((BLOCK_M, VALUE_SIZE_PADDED // PLANES), tl.float32),) * PLANES
    # The tensor cores give 16 x 8 results at a time, so eight rows go on the narrow side and the products are taken
    # transposed. Blocks are loaded as the product with the values takes them, or Triton would not pipeline that load.
    KEY_AXIS: tl.constexpr = 1 if BLOCK_M < 16 else 0
    next_pages = _block_pages(table, seq, begin, end, BLOCK_N, PAGE_SIZE, KEY_AXIS)
    for start_n in range(begin, end, BLOCK_N):
        # Each step looks up the next block's pages, which keeps the table's latency out of the way of the loads.
        pages, next_pages = next_pages, _block_pages(table, seq, start_n + BLOCK_N, end, BLOCK_N, PAGE_SIZE, KEY_AXIS)
        place = _place(pages, kv_head, start_n, first_key, end, num_pages, BLOCK_N, PAGE_SIZE, KEY_AXIS)
        key_planes = load_planes(
            keys, place, queries.dtype, HEAD_SIZE, HEAD_SIZE_PADDED, KEY_KIND, KEY_GROUPS, ALIGNED, WHOLE_SCALE=True
        )
        qk = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for PLANE in tl.static_range(len(key_planes)):
            qk = _qk(query_planes[PLANE], key_planes[PLANE], qk, KEY_AXIS, PRECISION)
        if q_rope is not None:
            rope_planes = load_planes(rope_keys, place, queries.dtype, ROPE_SIZE, ROPE_SIZE_PADDED, "plain", 1, ALIGNED)
            qk = _qk(q_pe, rope_planes[0], qk, KEY_AXIS, PRECISION)
        scores = apply_softcap(qk, cap_scale, queries.dtype) * score_scale

        offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
        visible = (offs_n >= first_visible) & (offs_n <= last_visible)
        if table is not None:
            visible &= place[4] if PAGE_SIZE % BLOCK_N == 0 or KEY_AXIS == 1 else place[4].T
        if slopes is not None:
            scores -= slope * tl.abs(offs_n - own_keys)
        if mask is not None:
            inside = (tokens < q_len) & (offs_n < mask[5])
            entries = tl.load(address_4d(mask, seq, heads, tokens, offs_n), inside, 0)
            if entries.dtype.is_floating():
                scores += entries.to(tl.float32)
                visible &= entries != -INFINITY  # Adding it would not hide a NaN.
            else:
                visible &= entries != 0
        scores = tl.where(visible, scores, -INFINITY)

        p, alpha, row_max, row_sum = online_softmax(scores, None, row_max, row_sum, LOG2_E, KEEP_DIMS=True)
        planes = load_planes(
            values, place, queries.dtype, VALUE_SIZE, VALUE_SIZE_PADDED, VALUE_KIND, VALUE_GROUPS, ALIGNED
        )
        earlier, acc = acc, ()
        for PLANE in tl.static_range(PLANES):
            acc += (_pv(p.to(queries.dtype), planes[PLANE], earlier[PLANE] * alpha, KEY_AXIS, PRECISION),)

    joined = join_planes(acc)
    offs_d = tl.arange(0, VALUE_SIZE_PADDED)[None, :]
    flat_rows = (seq.to(tl.int64) * NUM_HEADS + heads) * q_len + tokens
    stored = (tokens < q_len) & (offs_d < VALUE_SIZE)
    if partial_out is None:
        factor, row_lse = normalize(row_max, row_sum, sinks, heads)
        tl.store(address_4d(out, seq, heads, tokens, offs_d), joined * factor, stored)
        tl.store(lse + flat_rows, row_lse, tokens < q_len)
    else:
        tl.store(partial_out + (flat_rows * num_splits + split) * VALUE_SIZE + offs_d, joined, stored)
        store_stats(partial_stats, flat_rows, split, num_splits, (row_max, row_sum), tokens < q_len)


@triton.jit
def _qk(
    queries: tl.tensor, plane: tl.tensor, acc: tl.tensor, KEY_AXIS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return dot(queries, plane.T, PRECISION, acc) if KEY_AXIS == 0 else dot(plane.T, queries.T, PRECISION, acc.T).T


@triton.jit
def _pv(p: tl.tensor, plane: tl.tensor, acc: tl.tensor, KEY_AXIS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    return dot(p, plane, PRECISION, acc) if KEY_AXIS == 0 else dot(plane, p.T, PRECISION, acc.T).T


@triton.jit
def _block_pages(
    table: tl.tuple,
    seq: tl.tensor,
    start_n: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """One page for the whole block where it cannot straddle two, and else one for each key."""
    positions = start_n
    if PAGE_SIZE is not None and PAGE_SIZE % BLOCK_N != 0:
        positions = start_n + tl.arange(0, BLOCK_N).expand_dims(1 - KEY_AXIS)
    return pages_of(table, seq, positions, positions < end, PAGE_SIZE)


@triton.jit
def _place(
    pages: tl.tensor,
    head: tl.tensor,
    start_n: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    num_pages: tl.tensor,
    BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tuple:
    """Where a block's keys are, which of them are filled, and which lie in the cache whether filled or not."""
    steps = tl.arange(0, BLOCK_N).expand_dims(1 - KEY_AXIS)
    offs_n = start_n + steps
    slots, filled = locate(pages, offs_n, (offs_n >= first_key) & (offs_n < end), num_pages, PAGE_SIZE)
    readable = filled
    if PAGE_SIZE is not None and PAGE_SIZE % BLOCK_N == 0:
        # Within one page a thread's addresses differ by constants, and one test keeps them all in bounds.
        slots = tl.cast(start_n % PAGE_SIZE, tl.int64) + steps
        readable = (pages >= 0) & (pages < num_pages)
    elif PAGE_SIZE is None:
        slots = tl.cast(start_n, tl.int64) + steps
    return pages, head, slots, filled, readable
