"""The row state: what backward needs of each query, its log-sum-exp and its delta, which is `sum(p * dp)`."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.block_list import SUMMARY_BLOCK
from opweld.custom_ops.attention.flash.split_d import row_dots
from opweld.custom_ops.attention.flash.varlen import count_tiles, padded_start, seqlen_info
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import load_float


@triton.jit
def state_offset(flat_head: tl.tensor, q_total: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a head's log-sum-exps and of its deltas. Both are padded, so that no load needs a mask."""
    padded = count_tiles(q_total, segments, SUMMARY_BLOCK) * SUMMARY_BLOCK
    lse = flat_head.to(tl.int64) * 2 * padded
    return lse, lse + padded


@triton.jit
def row_state(
    state: tl.tensor, flat_head: tl.tensor, q_total: tl.tensor, segments: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    lse, delta = state_offset(flat_head, q_total, segments)
    return state + lse, state + delta


@triton.jit
def read_lse(
    shifted_lse: tl.tensor,
    grad_lse: tl.tensor,
    flat_head: tl.tensor,
    offs_m: tl.tensor,
    q_origin: tl.tensor,
    q_len: tl.tensor,
    q_total: tl.tensor,
    bounds: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exps, and their gradients."""
    flat_rows = flat_head.to(tl.int64) * q_total + offs_m
    if bounds is not None:
        flat_rows += q_origin
    lse_grads = 0.0 if grad_lse is None else load_float(grad_lse + flat_rows, offs_m < q_len)
    # An infinite log-sum-exp makes every probability 0, in rows that see nothing and in the padding.
    lse = tl.load(shifted_lse + flat_rows, offs_m < q_len, INFINITY)
    return tl.where(lse == -INFINITY, INFINITY, lse), lse_grads


@triton.jit(do_not_specialize=["segments", "q_total", "heads"])
def backward_preprocess(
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
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Writes the row state for the kernels that attend by warpgroups, and resets the `counters` of their tiles."""
    if tl.program_id(0) == 0:
        for INDEX in tl.static_range(len(counters)):
            tl.store(counters[INDEX], 0)
    num_m_blocks = count_tiles(q_total, segments, SUMMARY_BLOCK) * (SUMMARY_BLOCK // BLOCK_M)
    flat_head, start_m = tl.program_id(0) // num_m_blocks, tl.program_id(0) % num_m_blocks * BLOCK_M
    q_origin, q_len = flat_head // heads, q_total
    if bounds is not None:
        sequence, start_m, q_origin, _, extent = seqlen_info(
            bounds, segments, start_m, (0, 0, 0, 0), SUMMARY_BLOCK, False, False
        )
        q_len = extent[0]
        state += padded_start(q_origin, sequence + 1, SUMMARY_BLOCK)
        if start_m // SUMMARY_BLOCK * SUMMARY_BLOCK >= q_len:
            return
    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
    own = (q_origin, flat_head % heads, start_m, q_len)
    lse, lse_grads = read_lse(shifted_lse, grad_lse, flat_head, offs_m, q_origin, q_len, q_total, bounds)
    lse_ptr, delta_ptr = row_state(state, flat_head, q_total, segments)
    tl.store(lse_ptr + offs_m, lse)
    tl.store(delta_ptr + offs_m, row_dots(out, grad_out, own, BLOCK_M, VALUE_SIZE, VALUE_SIZE_PADDED) - lse_grads)
