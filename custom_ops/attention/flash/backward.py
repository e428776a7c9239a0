"""Flash attention backward, as two kernels that each own what they write.

Both recompute the probabilities. That is seven matmuls where one kernel with atomic adds needs five, but the result
is the same on every run, and no float32 copy of the queries' gradient is held. `saved_grads` spares some of them.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.block_list import SUMMARY_BLOCK, block_start, find_blocks, load_shifts
from opweld.custom_ops.attention.flash.dropout import find_words
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES, shift_sink
from opweld.custom_ops.attention.flash.preprocess import read_lse, row_state
from opweld.custom_ops.attention.flash.scores import add_alibi, apply_mask, apply_softcap, load_alibi
from opweld.custom_ops.attention.flash.split_d import dot_split_d, row_dots, split_d_idx
from opweld.custom_ops.attention.flash.tile_scheduler import schedule_program
from opweld.custom_ops.attention.flash.varlen import count_tiles, padded_start, seqlen_info
from opweld.custom_ops.common.dropout import is_kept, load_words
from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import load_tile, store_tile


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def attention_backward_queries(
    grad_q: tl.tuple,
    state: tl.tensor,
    grad_out: tl.tuple,
    grad_lse: tl.tensor,
    out: tl.tuple,
    shifted_lse: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    summary: tl.tuple,
    sinks: tl.tensor,
    slopes: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    l2_swizzle: tl.tensor,
    scale: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_D: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
    EXACT_DELTA: tl.constexpr,
) -> None:
    """dQ. It runs first, and also leaves the row state.

    A row's delta, `sum(p * dp)`, is `out . grad_out`. Where one key has nearly all the probability, delta must cancel
    that key's `dp`, and a float32 result shows that the two sums round differently. So with EXACT_DELTA a first sweep
    takes delta from the very values that it is subtracted from.
    """
    WIDE: tl.constexpr = HEAD_SIZE > HEAD_SIZE_PADDED or VALUE_SIZE > VALUE_SIZE_PADDED
    start_d = split_d_idx(SPLIT_D) * HEAD_SIZE_PADDED
    num_m_blocks = count_tiles(q_len, segments, SUMMARY_BLOCK) * (SUMMARY_BLOCK // BLOCK_M)
    flat_head, rank = schedule_program(num_m_blocks, l2_swizzle, SPLIT_D)
    batch, head = flat_head // heads, flat_head % heads
    start_m = (num_m_blocks - 1 - rank) * BLOCK_M
    q_origin, k_origin, q_total, k_total, extent = batch, batch, q_len, k_len, (q_len, k_len, min_diag, max_diag)
    if bounds is not None:
        batch, start_m, q_origin, k_origin, extent = seqlen_info(
            bounds, segments, start_m, extent, SUMMARY_BLOCK, False, BOTTOM_RIGHT
        )
        q_len, k_len = extent[0], extent[1]
        state += padded_start(q_origin, batch + 1, SUMMARY_BLOCK)
        if start_m // SUMMARY_BLOCK * SUMMARY_BLOCK >= q_len:
            return
    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]

    own = (q_origin, head, start_m, q_len)
    if WIDE:
        delta = row_dots(out, grad_out, own, BLOCK_M, VALUE_SIZE, VALUE_SIZE_PADDED)
    else:
        grad_outputs = load_rows(grad_out, *own, VALUE_SIZE, BLOCK_M, VALUE_SIZE_PADDED)
        outputs = load_rows(out, *own, VALUE_SIZE, BLOCK_M, VALUE_SIZE_PADDED)
        delta = tl.sum(outputs.to(tl.float32) * grad_outputs.to(tl.float32), 1, keep_dims=True)
    lse, lse_grads = read_lse(shifted_lse, grad_lse, flat_head, offs_m, q_origin, q_len, q_total, bounds)
    delta -= lse_grads
    lse_ptr, delta_ptr = row_state(state, flat_head, q_total, segments)
    if start_d == 0:
        tl.store(lse_ptr + offs_m, lse)
        tl.store(delta_ptr + offs_m, delta)
    if start_m >= q_len:
        return

    blocks = find_blocks(summary, batch, head, start_m, extent, BLOCK_M, BLOCK_N, False)
    shifts = load_shifts(summary, batch, head, offs_m, extent)
    alibi = load_alibi(slopes, batch, head, start_m, extent, False, BOTTOM_RIGHT)
    if noise is not None:
        query_noise, key_noise = find_words(noise, flat_head, (q_total, k_total), (q_origin, k_origin), bounds)
        query_words = load_words(query_noise, start_m + tl.arange(0, BLOCK_M), q_len)
    if not WIDE:
        queries = load_rows(q, *own, HEAD_SIZE, BLOCK_M, HEAD_SIZE_PADDED)
    dq = tl.zeros((BLOCK_M, HEAD_SIZE_PADDED), tl.float32)
    p_dp, row_sum = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    for SWEEP in tl.static_range(0 if EXACT_DELTA else 1, 2):
        for MASKED in tl.static_range(2):
            start_n = block_start(blocks, 0, BLOCK_N, MASKED)
            for step in range(blocks[MASKED]):
                other = (k_origin, head // num_queries_per_kv, start_n, k_len)
                keys = load_rows(k, *other, HEAD_SIZE, BLOCK_N, HEAD_SIZE_PADDED, start_d)
                if WIDE:
                    qk = dot_split_d(q, own, k, other, BLOCK_M, BLOCK_N, HEAD_SIZE, HEAD_SIZE_PADDED, PRECISION)
                    dp = dot_split_d(
                        grad_out, own, v, other, BLOCK_M, BLOCK_N, VALUE_SIZE, VALUE_SIZE_PADDED, PRECISION
                    )
                else:
                    values = load_rows(v, *other, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED)
                    qk = dot(queries, keys.T, PRECISION)
                    dp = dot(grad_outputs, values.T, PRECISION)
                if noise is not None:
                    key_words = load_words(key_noise, start_n + tl.arange(0, BLOCK_N), k_len)
                    dp = tl.where(is_kept(query_words, key_words, drop_below), dp * keep_scale, 0.0)
                p, capped, live = recompute_p(
                    qk, lse, score_scale, cap_scale, alibi, mask, mask_fill, shifts, batch, head,
                    offs_m, start_n + tl.arange(0, BLOCK_N)[None, :], extent, keys.dtype, MASKED,
                )  # fmt: skip
                if SWEEP == 0:
                    p_dp += tl.sum(p * dp, 1, keep_dims=True)
                    row_sum += tl.sum(p, 1, keep_dims=True)
                else:
                    ds = compute_ds(p, dp, delta, capped, live, cap_scale, mask_fill, MASKED)
                    dq = dot(ds.to(keys.dtype), keys, PRECISION, dq)
                start_n = block_start(blocks, step + 1, BLOCK_N, MASKED)
        if SWEEP == 0:
            if sinks is not None:
                row_sum += tl.exp2(shift_sink(tl.load(sinks + head).to(tl.float32), shifts) - lse)
            # The sum is 1 but for the rounding of the log-sum-exp, which the division takes out again.
            delta = tl.div_rn(p_dp, tl.where(row_sum == 0, 1.0, row_sum)) - lse_grads
            tl.debug_barrier()  # Another thread may have made the first store.
            if start_d == 0:
                tl.store(delta_ptr + offs_m, delta)
    store_tile(grad_q, q_origin, head, start_m, q_len, HEAD_SIZE, dq * scale, start_d)


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "heads_per_split"])
def attention_backward_keys(
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    state: tl.tensor,
    grad_out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    heads_per_split: tl.tensor,
    l2_swizzle: tl.tensor,
    scale: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_D: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """dK and dV of one block of keys, summed over `heads_per_split` of the query heads that read them.

    Tiles are transposed, keys by queries, so that each matmul's left operand is the last one's result in registers.
    """
    WIDE: tl.constexpr = HEAD_SIZE > HEAD_SIZE_PADDED or VALUE_SIZE > VALUE_SIZE_PADDED
    start_dk, start_dv = split_d_idx(SPLIT_D) * HEAD_SIZE_PADDED, split_d_idx(SPLIT_D) * VALUE_SIZE_PADDED
    flat_split, rank = schedule_program(count_tiles(k_len, segments, BLOCK_N), l2_swizzle, SPLIT_D)
    batch, first_head = flat_split * heads_per_split // heads, flat_split * heads_per_split % heads
    start_n = rank * BLOCK_N
    sequence = batch
    q_origin, k_origin, q_total, k_total, extent = batch, batch, q_len, k_len, (q_len, k_len, min_diag, max_diag)
    if bounds is not None:
        sequence, start_n, q_origin, k_origin, extent = seqlen_info(
            bounds, segments, start_n, extent, BLOCK_N, True, BOTTOM_RIGHT
        )
        q_len, k_len = extent[0], extent[1]
        state += padded_start(q_origin, sequence + 1, SUMMARY_BLOCK)
        if start_n >= k_len:
            return
    offs_n = start_n + tl.arange(0, BLOCK_N)[:, None]
    own = (k_origin, first_head // num_queries_per_kv, start_n, k_len)
    if not WIDE:
        keys = load_rows(k, *own, HEAD_SIZE, BLOCK_N, HEAD_SIZE_PADDED)
        values = load_rows(v, *own, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED)
    dk = tl.zeros((BLOCK_N, HEAD_SIZE_PADDED), tl.float32)
    dv = tl.zeros((BLOCK_N, VALUE_SIZE_PADDED), tl.float32)

    for head in range(first_head, first_head + heads_per_split):
        blocks = find_blocks(summary, batch, head, start_n, extent, BLOCK_N, BLOCK_M, True)
        lse_ptr, delta_ptr = row_state(state, batch * heads + head, q_total, segments)
        alibi = load_alibi(slopes, sequence, head, start_n, extent, True, BOTTOM_RIGHT)
        if noise is not None:
            flat_head = batch * heads + head
            query_noise, key_noise = find_words(noise, flat_head, (q_total, k_total), (q_origin, k_origin), bounds)
            key_words = load_words(key_noise, start_n + tl.arange(0, BLOCK_N), k_len)
        for MASKED in tl.static_range(2):
            start_m = block_start(blocks, 0, BLOCK_M, MASKED)
            for step in range(blocks[MASKED]):
                offs_m = start_m + tl.arange(0, BLOCK_M)
                other = (q_origin, head, start_m, q_len)
                queries = load_rows(q, *other, HEAD_SIZE, BLOCK_M, HEAD_SIZE_PADDED, start_dk)
                grad_outputs = load_rows(grad_out, *other, VALUE_SIZE, BLOCK_M, VALUE_SIZE_PADDED, start_dv)
                lse, delta = tl.load(lse_ptr + offs_m)[None, :], tl.load(delta_ptr + offs_m)[None, :]
                shifts = load_shifts(summary, batch, head, offs_m[None, :], extent)
                if WIDE:
                    qk = dot_split_d(k, own, q, other, BLOCK_N, BLOCK_M, HEAD_SIZE, HEAD_SIZE_PADDED, PRECISION)
                    dp = dot_split_d(
                        v, own, grad_out, other, BLOCK_N, BLOCK_M, VALUE_SIZE, VALUE_SIZE_PADDED, PRECISION
                    )
                else:
                    qk = dot(keys, queries.T, PRECISION)
                    dp = dot(values, grad_outputs.T, PRECISION)
                if noise is not None:
                    kept = is_kept(key_words, load_words(query_noise, offs_m, q_len), drop_below)
                    dp = tl.where(kept, dp * keep_scale, 0.0)
                p, capped, live = recompute_p(
                    qk, lse, score_scale, cap_scale, alibi, mask, mask_fill, shifts, batch, head,
                    offs_m[None, :], offs_n, extent, queries.dtype, MASKED,
                )  # fmt: skip
                ds = compute_ds(p, dp, delta, capped, live, cap_scale, mask_fill, MASKED).to(queries.dtype)
                if noise is not None:
                    p = tl.where(kept, p, 0.0)
                dv = dot(p.to(queries.dtype), grad_outputs, PRECISION, dv)
                dk = dot(ds, queries, PRECISION, dk)
                start_m = block_start(blocks, step + 1, BLOCK_M, MASKED)
    if noise is not None:
        dv *= keep_scale
    store_tile(grad_k, k_origin, first_head // heads_per_split, start_n, k_len, HEAD_SIZE, dk * scale, start_dk)
    store_tile(grad_v, k_origin, first_head // heads_per_split, start_n, k_len, VALUE_SIZE, dv, start_dv)


@triton.jit(do_not_specialize=["kv_heads", "k_len"])
def reduce_dkdv(
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    partial_k: tl.tuple,
    partial_v: tl.tuple,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds up dK and dV over the splits of a key head's query heads."""
    _sum_tile(grad_k, partial_k, kv_heads, k_len, NUM_SPLITS, HEAD_SIZE, HEAD_SIZE_PADDED, BLOCK_N)
    _sum_tile(grad_v, partial_v, kv_heads, k_len, NUM_SPLITS, VALUE_SIZE, VALUE_SIZE_PADDED, BLOCK_N)


@triton.jit
def _sum_tile(
    grad: tl.tuple,
    partial: tl.tuple,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_PADDED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    num_n_blocks = tl.cdiv(k_len, BLOCK_N)
    batch, head = tl.program_id(0) // num_n_blocks // kv_heads, tl.program_id(0) // num_n_blocks % kv_heads
    start_n = tl.program_id(0) % num_n_blocks * BLOCK_N
    acc = tl.zeros((BLOCK_N, WIDTH_PADDED), tl.float32)
    for split in tl.range(NUM_SPLITS, loop_unroll_factor=4):
        acc += load_tile(partial, batch, head * NUM_SPLITS + split, start_n, 0, k_len, WIDTH, BLOCK_N, WIDTH_PADDED)
    store_tile(grad, batch, head, start_n, k_len, WIDTH, acc)


@triton.jit
def recompute_p(
    qk: tl.tensor,
    lse: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    alibi: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    shifts: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    extent: tl.tuple,
    dtype: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's probabilities in float32, with what `compute_ds` needs to know of how they came about."""
    capped = apply_softcap(qk, cap_scale, dtype)
    scores, live = add_alibi(capped * score_scale, alibi, offs_m, offs_n), True
    if MASKED:
        scores, live = apply_mask(scores, mask, mask_fill, shifts, batch, head, offs_m, offs_n, extent)
    return tl.exp2(scores - lse), capped, live


@triton.jit
def compute_ds(
    p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    capped: tl.tensor,
    live: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """The gradient of `qk`, short of the factor `scale`."""
    ds = p * (dp - delta)
    if cap_scale is not None:
        ds *= 1 - capped * capped
    if MASKED and mask_fill is not None:
        ds = tl.where(live, ds, 0.0)
    return ds
