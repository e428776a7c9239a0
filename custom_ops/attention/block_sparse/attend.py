"""Flash attention along a plan: one program for each tile of queries."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.block_sparse.plan import load_length, locate_plan
from opweld.custom_ops.attention.flash.scores import load_mask
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.online_softmax import absorb_last_tile, absorb_tile, empty_state, finalize
from opweld.custom_ops.common.tensor_cores import score
from opweld.custom_ops.common.tiles import load_tile, store_tile


@triton.jit
def _block_at(plan: tl.tensor, walked: tl.tensor, count: tl.tensor, KEY_BLOCK: tl.constexpr) -> tl.tensor:
    """The block of the key that follows `walked` others. Without a plan every block is kept."""
    return walked // KEY_BLOCK if plan is None else tl.load(plan + 1 + walked // KEY_BLOCK, walked < count, 0)


@triton.jit(do_not_specialize=["q_len", "k_len", "heads", "group", "q_block"])
def attend_to_blocks(
    out: tl.tuple,
    lse: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    plans: tl.tensor,
    hidden: tl.tuple,
    q_lengths: tl.tuple,
    k_lengths: tl.tuple,
    q_len: tl.tensor,
    k_len: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q_block: tl.tensor,
    score_scale: tl.tensor,
    KEY_BLOCK: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tiles = tl.cdiv(q_len, QUERIES)
    flat_head, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    batch, head = flat_head // heads, flat_head % heads
    rows, lanes = first + tl.arange(0, QUERIES), tl.arange(0, KEYS)[None, :]
    if plans is None:
        plan, count = None, load_length(k_lengths, batch, k_len)
    else:
        plan = locate_plan(plans, flat_head * tl.cdiv(q_len, q_block) + first // q_block, k_len, KEY_BLOCK)
        count = tl.load(plan)
    used_rows = load_length(q_lengths, batch, q_len)
    count = tl.where(first < used_rows, count, 0)

    queries = load_tile(q, batch, head, first, 0, q_len, HEAD_SIZE, QUERIES, PADDED_HEAD)
    state = empty_state(QUERIES, PADDED_VALUE)
    whole = count // KEYS * KEYS
    # Each step looks up the next one's block, which keeps that latency out of the way of the pipelined loads.
    block = _block_at(plan, 0, count, KEY_BLOCK)
    for walked in range(0, whole, KEYS):
        start = tl.multiple_of(block * KEY_BLOCK + walked % KEY_BLOCK, KEYS)
        keys = load_tile(k, batch, head // group, start, 0, k_len, HEAD_SIZE, KEYS, PADDED_HEAD)
        products = score(queries, keys, PRECISION)
        values = load_tile(v, batch, head // group, start, 0, k_len, VALUE_SIZE, KEYS, PADDED_VALUE)
        visible = None if hidden is None else load_mask(hidden, batch, head, rows[:, None], start + lanes, q_len) == 0
        state = absorb_tile(state, products, score_scale, visible, values, PRECISION)
        block = _block_at(plan, walked + KEYS, count, KEY_BLOCK)

    if whole < count:
        start = tl.multiple_of(block * KEY_BLOCK + whole % KEY_BLOCK, KEYS)
        keys = load_tile(k, batch, head // group, start, 0, k_len, HEAD_SIZE, KEYS, PADDED_HEAD)
        products = score(queries, keys, PRECISION)
        values = load_tile(v, batch, head // group, start, 0, k_len, VALUE_SIZE, KEYS, PADDED_VALUE)
        visible = None if hidden is None else load_mask(hidden, batch, head, rows[:, None], start + lanes, q_len) == 0
        state = absorb_last_tile(state, products, score_scale, visible, values, count - whole, PRECISION)

    result, log_total = finalize(state)
    store_tile(out, batch, head, first, q_len, VALUE_SIZE, tl.where((rows < used_rows)[:, None], result, 0.0))
    if lse is not None:
        log_total = tl.where(rows < used_rows, log_total, -INFINITY)
        tl.store(lse + flat_head.to(tl.int64) * q_len + rows, log_total, rows < q_len)
