"""Attention of one tile of a sequence's queries to some of its blocks of keys. Scores are in base 2."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.scores import apply_softcap
from opweld.custom_ops.attention.kv_cache.mainloop import attend_keys, empty_planes_state, planes_of_queries
from opweld.custom_ops.attention.kv_cache.paged.sequences import Sequence, Step
from opweld.custom_ops.attention.kv_cache.paging import pages_of
from opweld.custom_ops.attention.kv_cache.planes import join_planes
from opweld.custom_ops.common.numerics import LN_2
from opweld.custom_ops.common.online_softmax import absorb_tile, empty_state, normalize
from opweld.custom_ops.common.split_kv import store_stats
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import address_3d, load_tile

_PAGES_AT_ONCE = tl.constexpr(512)


@triton.jit
def tile_tokens(sequence: Sequence, tile: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row of q, and its number of tokens."""
    return sequence.start + tile * TILING.tokens, tl.minimum(sequence.count - tile * TILING.tokens, TILING.tokens)


@triton.jit
def tile_rows(group: tl.tensor, count: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As columns: each row's token within the tile, its head, and whether it is in use."""
    offs_m = tl.arange(0, TILING.block_m)[:, None]
    tokens, members = offs_m // TILING.group_size, offs_m % TILING.group_size
    members += group % TILING.groups_per_kv * TILING.group_size
    heads = group // TILING.groups_per_kv * TILING.queries_per_kv + tl.minimum(members, TILING.queries_per_kv - 1)
    return tokens, heads, (tokens < count) & (members < TILING.queries_per_kv)


@triton.jit
def store_out(
    out: tl.tensor, row: tl.tensor, rows: tl.tuple, result: tl.tensor, CACHE: tl.constexpr, TILING: tl.constexpr
) -> None:
    tokens, heads, used = rows
    offs_d = tl.arange(0, CACHE.value_size_padded)[None, :]
    first = out + row.to(tl.int64) * (TILING.num_heads * CACHE.value_size)
    offsets = (tokens * TILING.num_heads + heads) * CACHE.value_size + offs_d
    tl.store(first + offsets, result, used & (offs_d < CACHE.value_size))


@triton.jit
def attend_tile(
    results: tl.tuple,
    q: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    whole_keys: tl.tuple,
    whole_values: tl.tuple,
    sinks: tl.tensor,
    step: Step,
    sequence: Sequence,
    tile: tl.tensor,
    group: tl.tensor,
    blocks: tl.tuple,
    splitting: tl.tuple,
    num_pages: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    CACHE: tl.constexpr,
    TILING: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`blocks` is a range of the sequence's, and `splitting` is the split, `num_splits` and the first partial row.

    With `whole_keys` and `whole_values`, which are for `load_tile`, blocks that every row sees in full take no masks.
    """
    BLOCK_N: tl.constexpr = TILING.block_n
    row, count = tile_tokens(sequence, tile, TILING)
    tokens, heads, used = tile_rows(group, count, TILING)
    offs_k = tl.arange(0, CACHE.head_size_padded)[None, :]
    queries = tl.load(address_3d(q, row + tokens, heads, offs_k), used & (offs_k < CACHE.head_size), 0.0)
    query_planes = planes_of_queries(queries, CACHE)

    first_own = sequence.length - sequence.count + tile * TILING.tokens
    first_key = tl.maximum(first_own - step.window_left, 0)
    begin = tl.maximum(sequence.first_block + blocks[0], first_key // BLOCK_N) * BLOCK_N
    end = tl.minimum((sequence.first_block + blocks[1]) * BLOCK_N, tl.minimum(first_own + count, sequence.end_key))
    sight = first_own + tokens - step.window_left, tl.minimum(first_own + tokens, end - 1)
    table, kv_head = (step.pages + sequence.page_offset, 0, 1), group // TILING.groups_per_kv
    if whole_keys is None:
        row_max, row_sum, acc = attend_keys(
            empty_planes_state(TILING.block_m, CACHE), query_planes, keys, values, table, 0, kv_head, num_pages,
            (first_key, begin, end), sight, score_scale, cap_scale, CACHE, BLOCK_N, 1.0, PRECISION, FROM_ZERO=True,
        )  # fmt: skip
    else:
        full_begin = tl.cdiv(tl.maximum(first_own + count - 1 - step.window_left, begin), BLOCK_N) * BLOCK_N
        full_end = tl.maximum(tl.minimum(first_own + 1, end), 0) // BLOCK_N * BLOCK_N
        has_full = (full_begin < full_end) & _pages_exist(table[0], full_begin, full_end, num_pages, CACHE.page_size)
        full_begin, full_end = tl.where(has_full, full_begin, begin), tl.where(has_full, full_end, begin)
        row_max, row_sum, acc = _attend_full_blocks(
            queries, whole_keys, whole_values, table, kv_head, full_begin, full_end, score_scale, cap_scale,
            CACHE, BLOCK_N, PRECISION,
        )  # fmt: skip
        # The window's edge and the diagonal. In a loop that was not unrolled, the products would run one by one.
        edges = (first_key, begin, full_begin), (first_key, full_end, end)
        for EDGE in tl.static_range(2):
            row_max, row_sum, acc = attend_keys(
                (row_max, row_sum, acc), query_planes, keys, values, table, 0, kv_head, num_pages, edges[EDGE], sight,
                score_scale, cap_scale, CACHE, BLOCK_N, 1.0, PRECISION, FROM_ZERO=True,
            )  # fmt: skip

    out, partial_out, partial_stats = results
    split, num_splits, first_partial = splitting
    joined = join_planes(acc)
    if num_splits == 1:
        factor = normalize(row_max * LN_2, row_sum, sinks, heads)[0]
        store_out(out, row, (tokens, heads, used), joined * factor, CACHE, TILING)
    else:
        first, flat_rows = first_partial.to(tl.int64) * TILING.num_heads, tokens * TILING.num_heads + heads
        offs_d = tl.arange(0, CACHE.value_size_padded)[None, :]
        parts = partial_out + (first + flat_rows * num_splits + split) * CACHE.value_size
        tl.store(parts + offs_d, joined, used & (offs_d < CACHE.value_size))
        store_stats(partial_stats + 2 * first, flat_rows, split, num_splits, (row_max, row_sum), used)


@triton.jit
def _pages_exist(
    pages: tl.tensor, begin: tl.tensor, end: tl.tensor, num_pages: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Whether the cache has every page of these keys. Asked once, it spares each block a mask."""
    missing, first, last = tl.zeros((_PAGES_AT_ONCE,), tl.int1), begin // PAGE_SIZE, tl.cdiv(end, PAGE_SIZE)
    for offset in range(0, last - first, _PAGES_AT_ONCE):
        entries = first + offset + tl.arange(0, _PAGES_AT_ONCE)
        listed = tl.load(pages + entries, entries < last, 0)
        missing |= (listed < 0) | (listed >= num_pages)
    return tl.max(missing.to(tl.int32)) == 0


@triton.jit
def _attend_full_blocks(
    queries: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tuple,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    CACHE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The state for `attend_keys`, after plain blocks that each lie within a page."""
    PAGE_SIZE: tl.constexpr = CACHE.page_size
    state = empty_state(queries.shape[0], CACHE.value_size_padded)
    next_page = pages_of(table, 0, begin, begin < end, PAGE_SIZE)
    for offset in range(0, end - begin, BLOCK_N):
        start_n = begin + offset
        place = next_page.to(tl.int32), kv_head, start_n % PAGE_SIZE, 0, PAGE_SIZE
        next_page = pages_of(table, 0, start_n + BLOCK_N, start_n + BLOCK_N < end, PAGE_SIZE)
        # Loaded together, these share their barriers. A second set would leave no room for two programs on an SM.
        key_block = load_tile(keys, *place, CACHE.head_size, BLOCK_N, CACHE.head_size_padded)
        value_block = load_tile(values, *place, CACHE.value_size, BLOCK_N, CACHE.value_size_padded)
        qk = apply_softcap(dot(queries, key_block.T, PRECISION), cap_scale, queries.dtype)
        state = absorb_tile(state, qk, score_scale, None, value_block, PRECISION)
    return state[0][:, None], state[1][:, None], (state[2],)
