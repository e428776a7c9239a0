"""The scores of a chunk of queries.

Keys are the rows of the product and heads its columns, so the sum over heads is mostly inside a thread, and costs a
maximum and a multiply-add for each element. The queries stay in shared memory and their weights in registers.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.indexer.visible import visible_to
from opweld.custom_ops.attention.kv_cache.paging import locate, pages_of
from opweld.custom_ops.attention.sparse.plan import part_in, tiles_in
from opweld.custom_ops.common.fp8 import decode_e4m3
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

RUN_TIME = ["first_token", "tokens", "sequences", "q_len", "capacity", "whole", "ratio", "count"]
"""The arguments of both kernels that vary from call to call."""


@triton.jit(do_not_specialize=[*RUN_TIME, "first_head", "page_count"])
def score(
    scores: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    weights: tl.tuple,
    query_scales: tl.tuple,
    key_scales: tl.tuple,
    table: tl.tuple,
    plan: tl.tensor,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    counts: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    whole: tl.tensor,
    ratio: tl.tensor,
    count: tl.tensor,
    first_head: tl.tensor,
    head_count: tl.tensor,
    page_count: tl.tensor,
    PACKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    ADDS: tl.constexpr,
    EMULATED: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Scores from HEADS of the heads. With ADDS they are added to those of the heads before."""
    groups = tl.cdiv(tokens, QUERIES)
    group, part, parts = part_in(tl.program_id(0), plan, groups, tl.num_programs(0))
    if parts == 0:
        return
    if plan is None:  # Later queries see more, so they start first.
        group = groups - 1 - group
    rows = group * QUERIES + tl.arange(0, QUERIES)
    placing = (query_lengths, key_lengths, counts, sequences, q_len, capacity, whole, ratio)
    owners, visible = visible_to(first_token + tl.minimum(rows, tokens - 1), *placing, PACKED, CAUSAL)
    # A query that sees no more than it may choose needs no scores.
    visible = tl.where((rows < tokens) & (visible > count), visible, 0)

    columns, channels = tl.arange(0, QUERIES * HEADS), tl.arange(0, CHANNELS)[None, :]
    token, head = first_token + tl.minimum(group * QUERIES + columns // HEADS, tokens - 1), first_head + columns % HEADS
    batch, index, is_head = token // q_len, token % q_len, head < head_count
    queries = address_4d(query, batch[:, None], index[:, None], head[:, None], channels)
    queries = _operand(tl.load(queries, is_head[:, None] & (channels < SIZE), 0.0), EMULATED)
    weight = load_float(address_3d(weights, batch, index, head), is_head)
    if query_scales is not None:
        weight *= load_float(address_3d(query_scales, batch, index, head), is_head)

    for sequence in range(tl.min(owners), tl.max(owners) + 1):
        seen = tl.where(owners == sequence, visible, 0)
        most = tl.max(seen)
        first_tile, end_tile = tiles_in(part, parts, tl.cdiv(most, KEYS))
        for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
            entries = tile * KEYS + tl.arange(0, KEYS)[:, None]
            pages, slots, exists = _find(table, sequence, tile, most, page_count, PAGE, KEYS)
            keys = tl.load(address_4d(key, pages, slots, 0, channels), exists & (channels < SIZE), 0.0)
            products = _products(_operand(keys, EMULATED), queries, PRECISION)
            weighted = tl.maximum(products, 0).to(tl.float32) * weight[None, :]
            sums = tl.sum(weighted.reshape(KEYS, QUERIES, HEADS), 2)
            if key_scales is not None:
                sums *= load_float(address_2d(key_scales, pages, slots), exists)
            targets, is_scored = address_2d(scores, rows[None, :], entries), seen[None, :] > 0
            if ADDS:
                sums += tl.load(targets, is_scored)
            tl.store(targets, tl.where(exists, sums, -INFINITY), is_scored)


@triton.jit
def _find(
    table: tl.tuple,
    sequence: tl.tensor,
    tile: tl.tensor,
    visible: tl.tensor,
    page_count: tl.tensor,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pages and slots of a tile's keys as a column, and whether they exist."""
    rows = tl.arange(0, KEYS)[:, None]
    if PAGE is not None and PAGE % KEYS == 0:
        pages = tl.load(address_2d(table, sequence, tile // (PAGE // KEYS)))
        slots, exists = tile % (PAGE // KEYS) * KEYS + rows, (pages >= 0) & (pages < page_count)
    else:
        entries = tile * KEYS + rows
        pages = pages_of(table, sequence, entries, entries < visible, PAGE)
        slots, exists = locate(pages, entries, entries < visible, page_count, PAGE)
    return pages, slots, exists


@triton.jit
def _operand(tile: tl.tensor, EMULATED: tl.constexpr) -> tl.tensor:
    if EMULATED:
        tile = decode_e4m3(tile, tl.float16)
    elif tile.dtype == tl.uint8:
        tile = tile.to(tl.float8e4nv, bitcast=True)
    return tile


@triton.jit
def _widened_products(keys: tl.tensor, queries: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The interpreter has no product of int8, and gets that of FP8 wrong."""
    if keys.dtype == tl.float8e4nv:
        keys = _operand(keys.to(tl.uint8, bitcast=True), True)
        queries = _operand(queries.to(tl.uint8, bitcast=True), True)
    return dot(keys.to(tl.float32), queries.to(tl.float32).T, PRECISION)


@interpreted_as(_widened_products)
@triton.jit
def _products(keys: tl.tensor, queries: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return dot(keys, queries.T, PRECISION)
