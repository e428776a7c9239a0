"""The gradient of an additive mask, which is that of the scores, summed wherever the mask is broadcast.

A program owns one tile of the mask, and recomputes it for each sequence and head that share it. So the sum has a fixed
order, and no gradient is held for each of those.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.backward import recompute_p
from opweld.custom_ops.attention.flash.block_list import load_shifts
from opweld.custom_ops.attention.flash.dropout import find_words
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.preprocess import row_state
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.attention.flash.split_d import dot_split_d
from opweld.custom_ops.common.dropout import is_kept, load_words
from opweld.custom_ops.common.tiles import address_4d


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "mask_heads", "batch_share"])
def mask_gradient(
    grad_mask: tl.tuple,
    state: tl.tensor,
    grad_out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    summary: tl.tuple,
    slopes: tl.tuple,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    mask_heads: tl.tensor,
    batch_share: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SUMS_QUERIES: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_FLOAT32: tl.constexpr,
) -> None:
    """`batch_share` sequences share a record of the mask. With SUMS_QUERIES, `grad_mask` has a row a tile."""
    DTYPE: tl.constexpr = tl.float32 if IS_FLOAT32 else tl.float16
    num_m_blocks, num_n_blocks = tl.cdiv(q_len, BLOCK_M), tl.cdiv(k_len, BLOCK_N)
    block_row, n_block = tl.program_id(0) // num_n_blocks, tl.program_id(0) % num_n_blocks
    record, m_block = block_row // num_m_blocks, block_row % num_m_blocks
    mask_batch, mask_head, head_share = record // mask_heads, record % mask_heads, heads // mask_heads
    start_m, start_n, extent = m_block * BLOCK_M, n_block * BLOCK_N, (q_len, k_len, min_diag, max_diag)
    offs_m, offs_n = start_m + tl.arange(0, BLOCK_M), start_n + tl.arange(0, BLOCK_N)
    shifts = load_shifts(summary, mask_batch, mask_head, offs_m, extent)[:, None]

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    meets_window = (start_n + BLOCK_N > start_m + min_diag) & (start_n < start_m + BLOCK_M + max_diag)
    for sharer in range(tl.where(meets_window, batch_share * head_share, 0)):
        batch, head = mask_batch + sharer // head_share, mask_head + sharer % head_share
        by_query, by_key = (batch, head, start_m, q_len), (batch, head // num_queries_per_kv, start_n, k_len)
        qk = dot_split_d(q, by_query, k, by_key, BLOCK_M, BLOCK_N, HEAD_SIZE, HEAD_SIZE_PADDED, PRECISION)
        dp = dot_split_d(grad_out, by_query, v, by_key, BLOCK_M, BLOCK_N, VALUE_SIZE, VALUE_SIZE_PADDED, PRECISION)
        if noise is not None:
            query_noise, key_noise = find_words(noise, batch * heads + head, (q_len, k_len), None, None)
            kept = is_kept(load_words(query_noise, offs_m, q_len), load_words(key_noise, offs_n, k_len), drop_below)
            dp = tl.where(kept, dp * keep_scale, 0.0)
        lse_ptr, delta_ptr = row_state(state, batch * heads + head, q_len, None)
        lse, delta = tl.load(lse_ptr + offs_m)[:, None], tl.load(delta_ptr + offs_m)[:, None]
        alibi = load_alibi(slopes, batch, head, start_m, extent, False, BOTTOM_RIGHT)
        p, _, _ = recompute_p(
            qk, lse, score_scale, cap_scale, alibi, mask, mask_fill, shifts, mask_batch, mask_head,
            offs_m[:, None], offs_n[None, :], extent, DTYPE, True,
        )  # fmt: skip
        # The mask is added after the softcap, so `compute_ds` would have a factor too many.
        acc += p * (dp - delta)

    row_count = q_len
    if SUMS_QUERIES:
        acc, offs_m, row_count = tl.sum(acc, 0, keep_dims=True), m_block + tl.arange(0, 1), num_m_blocks
    inside = (offs_m < row_count)[:, None] & (offs_n < k_len)[None, :]
    tl.store(address_4d(grad_mask, mask_batch, mask_head, offs_m[:, None], offs_n[None, :]), acc, inside)
