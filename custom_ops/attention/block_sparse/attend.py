"""Flash attention along a block list: one program for each tile of queries."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.block_sparse.block_list import load_length, locate_list
from opweld.custom_ops.attention.flash.scores import load_mask
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.online_softmax import absorb_last_tile, absorb_tile, empty_state, finalize
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import score
from opweld.custom_ops.common.tiles import load_tile, store_tile


@triton.jit
def _block_at(block_list: tl.tensor, walked: tl.tensor, count: tl.tensor, KEY_BLOCK: tl.constexpr) -> tl.tensor:
    """The block of the key that follows `walked` others. Without a list every block is kept."""
    index = walked // KEY_BLOCK
    return index if block_list is None else tl.load(block_list + 1 + index, walked < count, 0)


@triton.jit(do_not_specialize=["q_len", "k_len", "heads", "num_queries_per_kv", "q_block"])
def attend_to_blocks(
    out: tl.tuple,
    lse: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    block_lists: tl.tensor,
    hidden: tl.tuple,
    q_lengths: tl.tuple,
    k_lengths: tl.tuple,
    q_len: tl.tensor,
    k_len: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    q_block: tl.tensor,
    score_scale: tl.tensor,
    KEY_BLOCK: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    num_m_blocks = tl.cdiv(q_len, BLOCK_M)
    flat_head, start_m = tl.program_id(0) // num_m_blocks, tl.program_id(0) % num_m_blocks * BLOCK_M
    batch, head = flat_head // heads, flat_head % heads
    offs_m, lanes = start_m + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    if block_lists is None:
        block_list, count = None, load_length(k_lengths, batch, k_len)
    else:
        row = flat_head * tl.cdiv(q_len, q_block) + start_m // q_block
        block_list = locate_list(block_lists, row, k_len, KEY_BLOCK)
        count = tl.load(block_list)
    used_rows = load_length(q_lengths, batch, q_len)
    count = tl.where(start_m < used_rows, count, 0)

    queries = load_tile(q, batch, head, start_m, 0, q_len, HEAD_SIZE, BLOCK_M, HEAD_SIZE_PADDED)
    state = empty_state(BLOCK_M, VALUE_SIZE_PADDED)
    full_end = count // BLOCK_N * BLOCK_N
    # Each step looks up the next one's block, which keeps that latency out of the way of the pipelined loads.
    block = _block_at(block_list, 0, count, KEY_BLOCK)
    for walked in range(0, full_end, BLOCK_N):
        start_n = tl.multiple_of(block * KEY_BLOCK + walked % KEY_BLOCK, BLOCK_N)
        kv_head, offs_n = head // num_queries_per_kv, start_n + lanes
        keys = load_tile(k, batch, kv_head, start_n, 0, k_len, HEAD_SIZE, BLOCK_N, HEAD_SIZE_PADDED)
        qk = score(queries, keys, PRECISION)
        values = load_tile(v, batch, kv_head, start_n, 0, k_len, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED)
        visible = None if hidden is None else load_mask(hidden, batch, head, offs_m[:, None], offs_n, q_len) == 0
        state = absorb_tile(state, qk, score_scale, visible, values, PRECISION)
        block = _block_at(block_list, walked + BLOCK_N, count, KEY_BLOCK)

    if full_end < count:
        start_n = tl.multiple_of(block * KEY_BLOCK + full_end % KEY_BLOCK, BLOCK_N)
        kv_head, offs_n = head // num_queries_per_kv, start_n + lanes
        keys = load_tile(k, batch, kv_head, start_n, 0, k_len, HEAD_SIZE, BLOCK_N, HEAD_SIZE_PADDED)
        qk = score(queries, keys, PRECISION)
        values = load_tile(v, batch, kv_head, start_n, 0, k_len, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED)
        visible = None if hidden is None else load_mask(hidden, batch, head, offs_m[:, None], offs_n, q_len) == 0
        state = absorb_last_tile(state, qk, score_scale, visible, values, count - full_end, PRECISION)

    result, row_lse = finalize(state)
    store_tile(out, batch, head, start_m, q_len, VALUE_SIZE, tl.where((offs_m < used_rows)[:, None], result, 0.0))
    if lse is not None:
        row_lse = tl.where(offs_m < used_rows, row_lse, -INFINITY)
        tl.store(lse + flat_head.to(tl.int64) * q_len + offs_m, row_lse, offs_m < q_len)
