"""What each chunk knows without its state. The symbols are those of `delta/chunks.py`, but c has a column per channel:

    A = inverse(I + beta * pairs(k, k) below the diagonal)
    Aqk = pairs(q, k)
    err = beta * (v - (exp(c) * k) @ h)
    out = (exp(c) * q) @ h + Aqk @ v_new
    h = exp(c[-1]).T * h + (exp(c[-1] - c) * k).T @ v_new

`decays` explains the pairs. The decays no longer fit into a token's factors, so this kernel stores the three decayed
operands, and the scans take those for q, k and `k_written`. The factors are left with beta and the lengths.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import score
from opweld.custom_ops.common.tiles import address_3d, load_float, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta.chunks import (
    BETA_KH,
    BETA_V,
    DECAY_QH,
    DECAY_V_NEW,
    NUM_FACTORS,
    invert,
    l2norm_scale,
)
from opweld.custom_ops.linear_attention.delta.kda import decays
from opweld.custom_ops.linear_attention.delta.sequences import chunk_bounds, long_chunk_bounds


@triton.jit(do_not_specialize=["num_seqs", "T"])
def chunk_kda_solve(
    A: tl.tuple,
    Aqk: tl.tuple,
    factors: tl.tensor,
    chunk_decays: tl.tensor,
    q_read: tl.tuple,
    k_read: tl.tuple,
    k_written: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    signs: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    NUM_LEVELS: tl.constexpr,
    USE_L2NORM: tl.constexpr,
    ONLY_LONG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Takes BLOCK_C channels at a time, so a steep one costs only its own block more levels."""
    DTYPE: tl.constexpr = A[0].dtype.element_ty
    i_c, i_h = tl.program_id(0) // HV, tl.program_id(0) % HV
    if ONLY_LONG:
        i_b, start_t, eos = long_chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    else:
        i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    own = tl.program_id(0).to(tl.int64)
    b_Aqk, b_kkt = tl.zeros((BLOCK_T, BLOCK_T), tl.float32), tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    qq, kk, qk = tl.zeros((BLOCK_T,), tl.float32), tl.zeros((BLOCK_T,), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    for start_k in range(0, BLOCK_K, BLOCK_C):
        b_g = load_tile(g, i_b, i_h, start_t, start_k, eos, K, BLOCK_T, BLOCK_C)
        b_q = load_tile(q, i_b, i_h // G, start_t, start_k, eos, K, BLOCK_T, BLOCK_C).to(tl.float32)
        b_k = load_tile(k, i_b, i_h // G, start_t, start_k, eos, K, BLOCK_T, BLOCK_C).to(tl.float32)
        b_g, chunk_decay = decays.prepare_gates(b_g, DTYPE)
        tl.store(chunk_decays + own * BLOCK_K + start_k + tl.arange(0, BLOCK_C), chunk_decay)
        qq, kk, qk = qq + tl.sum(b_q * b_q, 1), kk + tl.sum(b_k * b_k, 1), qk + tl.sum(b_q * b_k, 1)

        since_start = decays.decays_since_start(b_g, signs, PRECISION)
        store_tile(q_read, i_b, i_h, start_t, eos, K, b_q * since_start, start_k)
        store_tile(k_read, i_b, i_h, start_t, eos, K, b_k * since_start, start_k)
        store_tile(k_written, i_b, i_h, start_t, eos, K, b_k * decays.decays_until_end(b_g, signs, PRECISION), start_k)

        level = tl.full((), NUM_LEVELS - 1, tl.int32)
        while level >= 0:
            as_later, as_earlier, served, level = decays.take_level(b_g, signs, level, PRECISION)
            earlier_k = decays.as_operand(b_k * as_earlier, DTYPE, PRECISION)
            later_q = decays.as_operand(b_q * as_later, DTYPE, PRECISION)
            later_k = decays.as_operand(b_k * as_later, DTYPE, PRECISION)
            b_Aqk += tl.where(served, score(later_q, earlier_k, PRECISION), 0.0)
            b_kkt += tl.where(served, score(later_k, earlier_k, PRECISION), 0.0)

    offs_t = start_t + tl.arange(0, BLOCK_T)
    b_beta = load_float(address_3d(beta, i_b, i_h, offs_t), offs_t < eos)
    q_scale, k_scale = scale * l2norm_scale(qq, USE_L2NORM), l2norm_scale(kk, USE_L2NORM)
    own_factors = factors + own * (NUM_FACTORS * BLOCK_T) + tl.arange(0, BLOCK_T)
    tl.store(own_factors + BETA_V * BLOCK_T, b_beta)
    tl.store(own_factors + BETA_KH * BLOCK_T, b_beta * k_scale)
    tl.store(own_factors + DECAY_QH * BLOCK_T, q_scale)
    tl.store(own_factors + DECAY_V_NEW * BLOCK_T, k_scale)

    i, j = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    b_Aqk = tl.where(i == j, qk[:, None], b_Aqk) * k_scale[None, :] * q_scale[:, None]
    store_tile(Aqk, i_c, i_h, 0, BLOCK_T, BLOCK_T, b_Aqk)
    b_kkt = b_kkt * k_scale[None, :] * (b_beta * k_scale)[:, None]
    # These decays cannot be taken out of the system, so float16 serves only where A is stored in it anyway.
    OPERAND: tl.constexpr = tl.float16 if USE_L2NORM and tl.float16 == DTYPE else tl.float32
    store_tile(A, i_c, i_h, 0, BLOCK_T, BLOCK_T, invert(tl.where(i > j, -b_kkt, 0.0), OPERAND, PRECISION))
