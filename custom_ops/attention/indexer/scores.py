"""The scores of a chunk of queries.

Keys are the rows of the product and heads its columns, so the sum over heads is mostly inside a thread, and costs a
maximum and a multiply-add for each element. The queries stay in shared memory and their weights in registers.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.indexer.visible import start_of, visible_to
from opweld.custom_ops.attention.kv_cache.paging import locate, pages_of
from opweld.custom_ops.attention.sparse.plan import split_of_item
from opweld.custom_ops.common.fp8 import decode_e4m3
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.split_kv import split_blocks
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

RUN_TIME_SIZES = ["first_token", "num_tokens", "num_seqs", "q_len", "capacity", "default_length", "ratio", "top_k"]
"""The arguments of both kernels that vary from call to call."""


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "first_head", "num_pages"])
def indexer_scores(
    scores: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    weights: tl.tuple,
    query_scales: tl.tuple,
    key_scales: tl.tuple,
    table: tl.tuple,
    mask: tl.tuple,
    plan: tl.tensor,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    num_seqs: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    default_length: tl.tensor,
    ratio: tl.tensor,
    top_k: tl.tensor,
    first_head: tl.tensor,
    num_heads: tl.tensor,
    num_pages: tl.tensor,
    VARLEN: tl.constexpr,
    CAUSAL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    AS_TOPK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    EMULATED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Scores from BLOCK_H of the heads. With ACCUMULATE they are added to those of the heads before.

    AS_TOPK is for `indexer_topk`, which returns the scores, and so needs them all.
    """
    num_q_blocks = tl.cdiv(num_tokens, BLOCK_Q)
    q_block, split, num_splits = split_of_item(tl.program_id(0), plan, num_q_blocks, tl.num_programs(0))
    if num_splits == 0:
        return
    if plan is None:  # Later queries see more, so they start first.
        q_block = num_q_blocks - 1 - q_block
    rows = q_block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    placing = (query_lengths, key_lengths, counts, num_seqs, q_len, capacity, default_length, ratio)
    row_tokens = first_token + tl.minimum(rows, num_tokens - 1)
    owners, visible = visible_to(row_tokens, *placing, VARLEN, CAUSAL)
    # A query that sees no more than it may choose needs no scores to choose by.
    visible = tl.where((rows < num_tokens) & (visible > (0 if AS_TOPK else top_k)), visible, 0)

    columns, offs_d = tl.arange(0, BLOCK_Q * BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    token = first_token + tl.minimum(q_block * BLOCK_Q + columns // BLOCK_H, num_tokens - 1)
    head = first_head + columns % BLOCK_H
    batch, index, is_head = token // q_len, token % q_len, head < num_heads
    queries = address_4d(query, batch[:, None], index[:, None], head[:, None], offs_d)
    queries = _operand(tl.load(queries, is_head[:, None] & (offs_d < SIZE), 0.0), EMULATED)
    weight = load_float(address_3d(weights, batch, index, head), is_head)
    if query_scales is not None:
        weight *= load_float(address_3d(query_scales, batch, index, head), is_head)

    for seq in range(tl.min(owners), tl.max(owners) + 1):
        seen = tl.where(owners == seq, visible, 0)
        max_seen, skipped = tl.max(seen), 0
        if starts is not None:
            skipped = (
                tl.minimum(tl.min(tl.where(seen > 0, start_of(starts, row_tokens), max_seen)), max_seen) // BLOCK_N
            )
        first_block, end_block = split_blocks(split, num_splits, tl.cdiv(max_seen, BLOCK_N) - skipped)
        for n_block in tl.range(skipped + first_block, skipped + end_block, num_stages=STAGES):
            entries = n_block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
            pages, slots, exists = _find(table, seq, n_block, max_seen, num_pages, PAGE_SIZE, BLOCK_N)
            keys = tl.load(address_4d(key, pages, slots, 0, offs_d), exists & (offs_d < SIZE), 0.0)
            qk = _qk(_operand(keys, EMULATED), queries, PRECISION)
            weighted = tl.maximum(qk, 0, tl.PropagateNan.ALL).to(tl.float32) * weight[None, :]
            block_scores = tl.sum(weighted.reshape(BLOCK_N, BLOCK_Q, BLOCK_H), 2)
            if key_scales is not None:
                block_scores *= load_float(address_2d(key_scales, pages, slots), exists)
            targets, is_scored = address_2d(scores, rows[None, :], entries), seen[None, :] > 0
            if ACCUMULATE:
                block_scores += tl.load(targets, is_scored)
            if mask is not None:
                places = address_3d(mask, seq, row_tokens[None, :] % q_len, entries)
                if mask[0].dtype.element_ty == tl.int1:
                    block_scores = tl.where(tl.load(places, exists & is_scored, 0), block_scores, -INFINITY)
                elif not ACCUMULATE:
                    block_scores += load_float(places, exists & is_scored)
            tl.store(targets, tl.where(exists, block_scores, -INFINITY), is_scored)


@triton.jit
def _find(
    table: tl.tuple,
    seq: tl.tensor,
    n_block: tl.tensor,
    visible: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pages and slots of a block's keys as a column, and whether they exist."""
    rows = tl.arange(0, BLOCK_N)[:, None]
    if PAGE_SIZE is not None and PAGE_SIZE % BLOCK_N == 0:
        pages = tl.load(address_2d(table, seq, n_block // (PAGE_SIZE // BLOCK_N)))
        slots, exists = n_block % (PAGE_SIZE // BLOCK_N) * BLOCK_N + rows, (pages >= 0) & (pages < num_pages)
    else:
        entries = n_block * BLOCK_N + rows
        pages = pages_of(table, seq, entries, entries < visible, PAGE_SIZE)
        slots, exists = locate(pages, entries, entries < visible, num_pages, PAGE_SIZE)
    return pages, slots, exists


@triton.jit
def _operand(tile: tl.tensor, EMULATED: tl.constexpr) -> tl.tensor:
    if EMULATED:
        tile = decode_e4m3(tile, tl.float16)
    elif tile.dtype == tl.uint8:
        tile = tile.to(tl.float8e4nv, bitcast=True)
    return tile


@triton.jit
def _widened_qk(keys: tl.tensor, queries: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The interpreter has no product of int8, and gets that of FP8 wrong."""
    if keys.dtype == tl.float8e4nv:
        keys = _operand(keys.to(tl.uint8, bitcast=True), True)
        queries = _operand(queries.to(tl.uint8, bitcast=True), True)
    return dot(keys.to(tl.float32), queries.to(tl.float32).T, PRECISION)


@interpreted_as(_widened_qk)
@triton.jit
def _qk(keys: tl.tensor, queries: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return dot(keys, queries.T, PRECISION)
