"""The gradient of an additive mask, which is that of the scores, summed wherever the mask is broadcast.

A program owns one tile of the mask, and recomputes it for each sequence and head that share it. So the sum has a fixed
order, and no gradient is held for each of those.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.backward import softmax_backward
from opweld.custom_ops.attention.flash.dropout import find_words, is_kept, load_words
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.row_state import row_state
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.attention.flash.slabs import products_by_slab
from opweld.custom_ops.attention.flash.tile_walk import load_shifts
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
    summary: tl.tuple,
    slopes: tl.tuple,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_heads: tl.tensor,
    batch_share: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SUMS_QUERIES: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_FLOAT32: tl.constexpr,
) -> None:
    """`batch_share` sequences share a record of the mask. With SUMS_QUERIES, `grad_mask` has a row a tile."""
    DTYPE: tl.constexpr = tl.float32 if IS_FLOAT32 else tl.float16
    q_tiles, k_tiles = tl.cdiv(q_len, QUERIES), tl.cdiv(k_len, KEYS)
    line, k_tile = tl.program_id(0) // k_tiles, tl.program_id(0) % k_tiles
    record, q_tile = line // q_tiles, line % q_tiles
    mask_batch, mask_head, head_share = record // mask_heads, record % mask_heads, heads // mask_heads
    first, start, extent = q_tile * QUERIES, k_tile * KEYS, (q_len, k_len, lowest, highest)
    rows, columns = first + tl.arange(0, QUERIES), start + tl.arange(0, KEYS)
    shifts = load_shifts(summary, mask_batch, mask_head, rows, extent)[:, None]

    total = tl.zeros((QUERIES, KEYS), tl.float32)
    meets_band = (start + KEYS > first + lowest) & (start < first + QUERIES + highest)
    for sharer in range(tl.where(meets_band, batch_share * head_share, 0)):
        batch, head = mask_batch + sharer // head_share, mask_head + sharer % head_share
        by_query, by_key = (batch, head, first, q_len), (batch, head // group, start, k_len)
        products = products_by_slab(q, by_query, k, by_key, QUERIES, KEYS, HEAD_SIZE, PADDED_HEAD, PRECISION)
        grad_weights = products_by_slab(
            grad_out, by_query, v, by_key, QUERIES, KEYS, VALUE_SIZE, PADDED_VALUE, PRECISION
        )
        if noise is not None:
            query_noise, key_noise = find_words(noise, batch * heads + head, (q_len, k_len), None, None)
            kept = is_kept(load_words(query_noise, rows, q_len), load_words(key_noise, columns, k_len), drop_below)
            grad_weights = tl.where(kept, grad_weights * keep_scale, 0.0)
        lse_state, mean_state = row_state(state, batch * heads + head, q_len, None)
        lse, mean_grad = tl.load(lse_state + rows)[:, None], tl.load(mean_state + rows)[:, None]
        alibi = None if slopes is None else load_alibi(slopes, batch, head, first, extent, False, BOTTOM_RIGHT)
        weights, _ = softmax_backward(
            products, grad_weights, lse, mean_grad, score_scale, cap_scale, alibi, mask, None, shifts,
            mask_batch, mask_head, rows[:, None], columns[None, :], extent, DTYPE, True,
        )  # fmt: skip
        # The mask is added after the softcap, so the products' gradient would have a factor too many.
        total += weights * (grad_weights - mean_grad)

    row_count = q_len
    if SUMS_QUERIES:
        total, rows, row_count = tl.sum(total, 0, keep_dims=True), q_tile + tl.arange(0, 1), q_tiles
    inside = (rows < row_count)[:, None] & (columns < k_len)[None, :]
    tl.store(address_4d(grad_mask, mask_batch, mask_head, rows[:, None], columns[None, :]), total, inside)
