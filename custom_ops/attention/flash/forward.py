"""Flash attention forward: one program for each block of queries, with an online softmax in base 2."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.block_list import block_start, find_blocks, load_shifts
from opweld.custom_ops.attention.flash.dropout import find_words
from opweld.custom_ops.attention.flash.saved_probs import save_factor, save_place, save_step
from opweld.custom_ops.attention.flash.scores import add_alibi, apply_mask, apply_softcap, load_alibi
from opweld.custom_ops.attention.flash.split_d import dot_split_d, split_d_idx
from opweld.custom_ops.attention.flash.tile_scheduler import schedule_program, schedule_tile
from opweld.custom_ops.attention.flash.varlen import count_tiles, seqlen_info
from opweld.custom_ops.common.dropout import is_kept, load_words
from opweld.custom_ops.common.numerics import INFINITY, LN_2, LOG2_E
from opweld.custom_ops.common.online_softmax import add_sink, online_softmax
from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import store_tile

RUN_TIME_SIZES = [
    "segments", "q_len", "k_len", "min_diag", "max_diag", "heads", "num_queries_per_kv", "l2_swizzle", "drop_below",
]  # fmt: skip
# Shifted against a row masked by a dtype's minimum, a sink would overflow. Any huge value wins just as surely.
LARGEST_SINK = tl.constexpr(1e30)


@triton.jit
def shift_sink(sink: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    return tl.minimum((sink - shifts) * LOG2_E, LARGEST_SINK, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def softmax_step(
    qk: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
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
) -> tuple[tl.tensor, ...]:
    """`online_softmax` for one block of `qk`, after the softcap, the bias and the mask."""
    scores = apply_softcap(qk, cap_scale, dtype)
    if MASKED or alibi is not None:
        scores = add_alibi(scores * score_scale, alibi, offs_m, offs_n)
        if MASKED:
            scores, _ = apply_mask(scores, mask, mask_fill, shifts, batch, head, offs_m, offs_n, extent)
        step = online_softmax(scores, None, row_max, row_sum)
    else:
        step = online_softmax(scores, score_scale, row_max, row_sum)
    return step


@triton.jit
def finalize_rows(
    row_max: tl.tensor, row_sum: tl.tensor, shifts: tl.tensor, sinks: tl.tensor, head: tl.tensor, keep_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The factor that makes `acc` the output, the natural log-sum-exp, and the shifted one in base 2."""
    unshifted_max = row_max * LN_2 + shifts
    alpha, saw_nothing = 1.0, row_sum == 0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        shifted_sink = shift_sink(sink, shifts)
        unshifted_max = tl.where(shifted_sink > row_max, sink, unshifted_max)
        alpha, row_max, row_sum = add_sink(row_max, row_sum, shifted_sink, 1.0)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    if keep_scale is not None:
        alpha *= keep_scale
    log_sum = tl.log2(row_sum)
    return tl.where(saw_nothing, 0.0, alpha / row_sum), unshifted_max + log_sum * LN_2, row_max + log_sum


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "first_tile", "total_tiles"])
def attention_forward(
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    saved: tl.tuple,
    first_tile: tl.tensor,
    total_tiles: tl.tensor,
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
    STAGES: tl.constexpr,
    MASKED_STAGES: tl.constexpr,
) -> None:
    """With `saved`, the programs take the tiles from `first_tile` on, and write only the first split of the output."""
    WIDE: tl.constexpr = HEAD_SIZE > HEAD_SIZE_PADDED or VALUE_SIZE > VALUE_SIZE_PADDED
    start_d = split_d_idx(SPLIT_D) * VALUE_SIZE_PADDED
    num_m_blocks = count_tiles(q_len, segments, BLOCK_M)
    if saved is None:
        flat_head, rank = schedule_program(num_m_blocks, l2_swizzle, SPLIT_D)
    else:
        flat_head, rank = schedule_tile(first_tile + tl.program_id(0), total_tiles, num_m_blocks, l2_swizzle)
    batch, head = flat_head // heads, flat_head % heads
    start_m = (num_m_blocks - 1 - rank) * BLOCK_M
    q_origin, k_origin, q_total, k_total, extent = batch, batch, q_len, k_len, (q_len, k_len, min_diag, max_diag)
    if bounds is not None:
        batch, start_m, q_origin, k_origin, extent = seqlen_info(
            bounds, segments, start_m, extent, BLOCK_M, False, BOTTOM_RIGHT
        )
        q_len, k_len = extent[0], extent[1]
        if start_m >= q_len:
            if saved is not None:
                save_place(saved, (0, 0, 0, 0, 0, 0, 0, 0))
            return
    offs_m = start_m + tl.arange(0, BLOCK_M)
    alibi = load_alibi(slopes, batch, head, start_m, extent, False, BOTTOM_RIGHT)
    blocks = find_blocks(summary, batch, head, start_m, extent, BLOCK_M, BLOCK_N, False)
    if noise is not None:
        query_noise, key_noise = find_words(noise, flat_head, (q_total, k_total), (q_origin, k_origin), bounds)
        query_words = load_words(query_noise, offs_m, q_len)

    shifts = load_shifts(summary, batch, head, offs_m, extent)
    if not WIDE:
        queries = load_rows(q, q_origin, head, start_m, q_len, HEAD_SIZE, BLOCK_M, HEAD_SIZE_PADDED)
    row_max, row_sum = tl.full((BLOCK_M,), -INFINITY, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, VALUE_SIZE_PADDED), tl.float32)

    for MASKED in tl.static_range(2):
        # Each step looks up the next block, which keeps the list's latency out of the way of the pipelined loads.
        start_n = block_start(blocks, 0, BLOCK_N, MASKED)
        for step in tl.range(blocks[MASKED], num_stages=MASKED_STAGES if MASKED else STAGES):
            other = (k_origin, head // num_queries_per_kv, start_n, k_len)
            if WIDE:
                own = (q_origin, head, start_m, q_len)
                qk = dot_split_d(q, own, k, other, BLOCK_M, BLOCK_N, HEAD_SIZE, HEAD_SIZE_PADDED, PRECISION)
            else:
                keys = load_rows(k, *other, HEAD_SIZE, BLOCK_N, HEAD_SIZE_PADDED)
                qk = dot(queries, keys.T, PRECISION)
            p, alpha, row_max, row_sum = softmax_step(
                qk, row_max, row_sum, score_scale, cap_scale, alibi, mask, mask_fill, shifts[:, None], batch, head,
                offs_m[:, None], start_n + tl.arange(0, BLOCK_N)[None, :], extent, out[0].dtype.element_ty, MASKED,
            )  # fmt: skip
            if noise is not None:
                key_words = load_words(key_noise, start_n + tl.arange(0, BLOCK_N), k_len)
                p = tl.where(is_kept(query_words, key_words, drop_below), p, 0.0)
            values = load_rows(v, *other, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED, start_d)
            p = p.to(values.dtype)
            acc = dot(p, values, PRECISION, acc * alpha[:, None])
            if saved is not None:
                save_step(saved, blocks[0] + step if MASKED else step, start_n, p, alpha)
            start_n = block_start(blocks, step + 1, BLOCK_N, MASKED)

    factor, row_lse, row_shifted_lse = finalize_rows(row_max, row_sum, shifts, sinks, head, keep_scale)
    store_tile(out, q_origin, head, start_m, q_len, VALUE_SIZE, acc * factor[:, None], start_d)
    if saved is not None:
        kv_head = head // num_queries_per_kv
        save_place(saved, (q_origin, head, start_m, q_len, k_origin, kv_head, k_len, blocks[0] + blocks[1]))
        save_factor(saved, factor)
    if SPLIT_D > 1 and start_d > 0:
        return
    flat_rows = flat_head.to(tl.int64) * q_total + offs_m
    if bounds is not None:
        flat_rows += q_origin
    tl.store(lse + flat_rows, row_lse, offs_m < q_len)
    tl.store(shifted_lse + flat_rows, row_shifted_lse, offs_m < q_len)
