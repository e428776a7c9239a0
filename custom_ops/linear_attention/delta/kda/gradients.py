"""Each token's gradients, for all chunks at once, from what the two scans left. `chunks` has the symbols.

A pair adds to c's gradient at its later token what it takes from it at the earlier one, and g's gradient is a running
sum of these. Both terms are made of the same rounded operands. So they cancel in that sum as they should, and their
roundings do not pile up along the chunk.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import accumulate, awaited, dot
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta.chunks import BETA_V, DECAY_QH, DECAY_V_NEW, NUM_FACTORS, l2norm_scales
from opweld.custom_ops.linear_attention.delta.gradients import l2norm_backward
from opweld.custom_ops.linear_attention.delta.kda import decays
from opweld.custom_ops.linear_attention.delta.sequences import chunk_bounds


@triton.jit(do_not_specialize=["num_seqs", "T"])
def chunk_kda_bwd_dqkvg(
    dq: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    dg: tl.tuple,
    dbeta: tl.tuple,
    scratch: tl.tensor,
    do: tl.tuple,
    derr: tl.tuple,
    dh: tl.tuple,
    v_new: tl.tuple,
    h: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    factors: tl.tensor,
    signs: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_LEVELS: tl.constexpr,
    USE_L2NORM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`dq` and `dk` have a head for each value head. The states are [chunks, HV, V, K].

    `scratch` takes the gradients of Aqk and of the system. Each level reads them back, which spares registers.
    """
    DTYPE: tl.constexpr = dv[0].dtype.element_ty
    i_c, i_h = tl.program_id(0) // HV, tl.program_id(0) % HV
    i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    rows = tl.arange(0, BLOCK_T)
    offs_t = start_t + rows
    own_factors = factors + tl.program_id(0).to(tl.int64) * (NUM_FACTORS * BLOCK_T) + rows
    b_beta = tl.load(own_factors + BETA_V * BLOCK_T)[:, None]

    b_dAqk, b_dsystem = tl.zeros((BLOCK_T, BLOCK_T), tl.float32), tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    b_dbeta = tl.zeros((BLOCK_T,), tl.float32)
    for start_v in range(0, V, BLOCK_V):
        b_do = load_tile(do, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_v_new = load_tile(v_new, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_derr = load_tile(derr, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_v = load_tile(v, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_dAqk = awaited(accumulate(b_do, b_v_new.T, PRECISION, b_dAqk))
        b_dsystem = awaited(accumulate(b_derr, b_v_new.T, PRECISION, b_dsystem))
        b_dbeta += tl.sum(b_derr.to(tl.float32) * b_v, 1)
        store_tile(dv, i_b, i_h, start_t, eos, V, b_derr * b_beta, start_v)
    scratch += tl.program_id(0).to(tl.int64) * (2 * BLOCK_T * BLOCK_T)
    dAqk = scratch + (rows[:, None] * BLOCK_T + rows[None, :])
    dsystem = dAqk + BLOCK_T * BLOCK_T
    tl.store(dAqk, decays.as_operand(b_dAqk, DTYPE, PRECISION))
    tl.store(dsystem, decays.as_operand(-b_dsystem, DTYPE, PRECISION))
    tl.debug_barrier()
    diagonal = tl.load(scratch + rows * (BLOCK_T + 1)).to(tl.float32)[:, None]
    q_scale = tl.load(own_factors + DECAY_QH * BLOCK_T)[:, None]
    k_scale = tl.load(own_factors + DECAY_V_NEW * BLOCK_T)[:, None]

    for start_k in range(0, K, BLOCK_C):
        b_g = load_tile(g, i_b, i_h, start_t, start_k, eos, K, BLOCK_T, BLOCK_C)
        b_q = load_tile(q, i_b, i_h // G, start_t, start_k, eos, K, BLOCK_T, BLOCK_C)
        b_k = load_tile(k, i_b, i_h // G, start_t, start_k, eos, K, BLOCK_T, BLOCK_C)
        b_g, chunk_decay = decays.prepare_gates(b_g, DTYPE)

        # Through the entering and the leaving state. `b_dk_read` is a key's gradient in err, but for beta.
        b_dq, b_dk_read, b_dk, carried = _through_states(
            do, derr, v_new, h, dh, i_b, i_h, i_c, start_t, eos, start_k, K, V, BLOCK_T, BLOCK_C, BLOCK_V, PRECISION
        )
        b_q, b_k = b_q.to(tl.float32) * q_scale, b_k.to(tl.float32) * k_scale
        since_start = decays.decays_since_start(b_g, signs, PRECISION)
        b_dq *= since_start
        b_dk_read *= -since_start
        b_dk *= decays.decays_until_end(b_g, signs, PRECISION)
        # A token's g decays what it and the later tokens read of the state, and what the earlier ones wrote to it.
        read = b_q * b_dq + b_beta * b_k * b_dk_read
        carried *= chunk_decay
        offs_k = start_k + tl.arange(0, BLOCK_C)
        tl.store(address_4d(dg, i_b, i_h, start_t, offs_k), tl.sum(read, 0) + carried, offs_k < K)
        # Reads shrink along the chunk. Taken off their total, the later ones would be lost in its rounding.
        later_reads = tl.cumsum(read, 0, reverse=True) - read + carried[None, :]
        is_followed = (rows < BLOCK_T - 1) & (offs_t < eos - 1)
        steps = tl.where(is_followed[:, None], b_k * b_dk, 0.0)

        level = tl.full((), NUM_LEVELS - 1, tl.int32)
        while level >= 0:
            of_queries, of_keys = tl.load(dAqk), tl.load(dsystem)
            as_later, as_earlier, served, level = decays.take_level(b_g, signs, level, PRECISION)
            of_queries, of_keys = tl.where(served, of_queries, 0.0), tl.where(served, of_keys, 0.0)
            earlier_k = decays.as_operand(b_k * as_earlier, DTYPE, PRECISION)
            later_q = decays.as_operand(b_q * as_later, DTYPE, PRECISION)
            later_k = decays.as_operand(b_k * as_later * b_beta, DTYPE, PRECISION)
            acc = dot(of_queries, earlier_k, PRECISION)
            b_dq += acc * as_later
            steps -= acc * later_q
            acc = dot(of_keys, earlier_k, PRECISION)
            b_dk_read += acc * as_later
            steps -= acc * later_k
            acc = dot(of_keys.T, later_k, PRECISION, dot(of_queries.T, later_q, PRECISION))
            b_dk += acc * as_earlier
            steps += acc * earlier_k

        b_dbeta += tl.sum(b_dk_read * b_k, 1)
        store_tile(dq, i_b, i_h, start_t, eos, K, (b_dq + diagonal * b_k) * scale, start_k)
        store_tile(dk, i_b, i_h, start_t, eos, K, b_dk + b_beta * b_dk_read + diagonal * b_q, start_k)
        # Each step leads from its token's gradient to the next one's.
        b_dg = later_reads + tl.cumsum(steps, 0)
        store_tile(dg, i_b, i_h, start_t + 1, tl.minimum(eos, start_t + BLOCK_T), K, b_dg, start_k)
    tl.store(address_3d(dbeta, i_b, i_h, offs_t), b_dbeta, offs_t < eos)

    if USE_L2NORM:
        tl.debug_barrier()
        _through_l2norm(dq, q, i_b, i_h, start_t, eos, G, K, BLOCK_T, BLOCK_K)
        _through_l2norm(dk, k, i_b, i_h, start_t, eos, G, K, BLOCK_T, BLOCK_K)


@triton.jit
def _through_states(
    do: tl.tuple,
    derr: tl.tuple,
    v_new: tl.tuple,
    h: tl.tuple,
    dh: tl.tuple,
    i_b: tl.tensor,
    i_h: tl.tensor,
    i_c: tl.tensor,
    start_t: tl.tensor,
    eos: tl.tensor,
    start_k: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For a block of key channels: `do @ h.T`, `derr @ h.T`, `v_new @ dh.T`, and the sums of `h * dh`."""
    doh, derrh = tl.zeros((BLOCK_T, BLOCK_C), tl.float32), tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    vdh, hdh = tl.zeros((BLOCK_T, BLOCK_C), tl.float32), tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for start_v in range(0, V, BLOCK_V):
        b_h = load_tile(h, i_c, i_h, start_v, start_k, V, K, BLOCK_V, BLOCK_C)
        b_dh = load_tile(dh, i_c, i_h, start_v, start_k, V, K, BLOCK_V, BLOCK_C)
        b_do = load_tile(do, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_derr = load_tile(derr, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_v_new = load_tile(v_new, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        hdh += b_h.to(tl.float32) * b_dh
        doh = awaited(accumulate(b_do, b_h.to(b_do.dtype), PRECISION, doh))
        derrh = awaited(accumulate(b_derr, b_h.to(b_do.dtype), PRECISION, derrh))
        vdh = awaited(accumulate(b_v_new, b_dh.to(b_do.dtype), PRECISION, vdh))
    return doh, derrh, vdh, tl.sum(hdh, 0)


@triton.jit
def _through_l2norm(
    dx: tl.tuple,
    x: tl.tuple,
    i_b: tl.tensor,
    i_h: tl.tensor,
    start_t: tl.tensor,
    eos: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """In place, once all of a row's channels are there."""
    b_x = load_tile(x, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    b_dy = load_tile(dx, i_b, i_h, start_t, 0, eos, K, BLOCK_T, BLOCK_K).to(tl.float32)
    store_tile(dx, i_b, i_h, start_t, eos, K, l2norm_backward(b_dy, b_x, l2norm_scales(b_x, True), True))
