"""The two numbers that backward needs of each row: its log-sum-exp, and its mean of the probabilities' gradient."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.packing import count_tiles, enter_sequence, padded_start
from opweld.custom_ops.attention.flash.slabs import row_products
from opweld.custom_ops.attention.flash.tile_walk import SUMMARY_BLOCK
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import load_float


@triton.jit
def state_offset(flat_head: tl.tensor, q_total: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a head's log-sum-exps and of its means. Both are padded, so that no load needs a mask."""
    padded = count_tiles(q_total, segments, SUMMARY_BLOCK) * SUMMARY_BLOCK
    lse = flat_head.to(tl.int64) * 2 * padded
    return lse, lse + padded


@triton.jit
def row_state(
    state: tl.tensor, flat_head: tl.tensor, q_total: tl.tensor, segments: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    lse, mean = state_offset(flat_head, q_total, segments)
    return state + lse, state + mean


@triton.jit
def read_lse(
    shifted_lse: tl.tensor,
    grad_lse: tl.tensor,
    flat_head: tl.tensor,
    rows: tl.tensor,
    q_origin: tl.tensor,
    q_len: tl.tensor,
    q_total: tl.tensor,
    bounds: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exps, and their gradients."""
    flat_rows = flat_head.to(tl.int64) * q_total + rows
    if bounds is not None:
        flat_rows += q_origin
    lse_grads = 0.0 if grad_lse is None else load_float(grad_lse + flat_rows, rows < q_len)
    # An infinite log-sum-exp makes every probability 0, in rows that see nothing and in the padding.
    lse = tl.load(shifted_lse + flat_rows, rows < q_len, INFINITY)
    return tl.where(lse == -INFINITY, INFINITY, lse), lse_grads


@triton.jit(do_not_specialize=["segments", "q_total", "heads"])
def prepare_backward(
    state: tl.tensor,
    counters: tl.tuple,
    grad_out: tl.tuple,
    grad_lse: tl.tensor,
    out: tl.tuple,
    shifted_lse: tl.tensor,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_total: tl.tensor,
    heads: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Writes the row state for the kernels that attend by warpgroups, and resets the `counters` of their jobs."""
    if tl.program_id(0) == 0:
        for INDEX in tl.static_range(len(counters)):
            tl.store(counters[INDEX], 0)
    tiles = count_tiles(q_total, segments, SUMMARY_BLOCK) * (SUMMARY_BLOCK // QUERIES)
    flat_head, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    q_origin, q_len = flat_head // heads, q_total
    if bounds is not None:
        sequence, first, q_origin, _, extent = enter_sequence(
            bounds, segments, first, (0, 0, 0, 0), SUMMARY_BLOCK, False, False
        )
        q_len = extent[0]
        state += padded_start(q_origin, sequence + 1, SUMMARY_BLOCK)
        if first // SUMMARY_BLOCK * SUMMARY_BLOCK >= q_len:
            return
    rows = first + tl.arange(0, QUERIES)[:, None]
    own = (q_origin, flat_head % heads, first, q_len)
    lse, lse_grads = read_lse(shifted_lse, grad_lse, flat_head, rows, q_origin, q_len, q_total, bounds)
    lse_state, mean_state = row_state(state, flat_head, q_total, segments)
    tl.store(lse_state + rows, lse)
    tl.store(mean_state + rows, row_products(out, grad_out, own, QUERIES, VALUE_SIZE, PADDED_VALUE) - lse_grads)
