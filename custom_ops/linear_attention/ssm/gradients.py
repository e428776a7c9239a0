"""Each token's gradients, for all chunks at once. `chunks` has the symbols.

The scans have left each chunk's entering state h, and the gradient dh of its leaving state, as [chunks, H, P, N].
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.sigmoid import sigmoid
from opweld.custom_ops.common.numerics import softplus
from opweld.custom_ops.common.tensor_cores import accumulate, awaited, score
from opweld.custom_ops.common.tiles import address_3d, load_float, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta.sequences import chunk_bounds
from opweld.custom_ops.linear_attention.ssm.chunks import DT, READ, WRITE, clamp, forgets, load_decays, load_factors


@triton.jit(do_not_specialize=["num_seqs", "T"])
def chunk_bwd_dx(
    dx: tl.tuple,
    ddt: tl.tuple,
    head_grads: tl.tensor,
    dy: tl.tuple,
    dh: tl.tuple,
    h: tl.tuple,
    x: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    D: tl.tensor,
    factors: tl.tensor,
    dt: tl.tuple,
    A: tl.tensor,
    dt_bias: tl.tensor,
    seq_idx: tl.tuple,
    cu_seqlens: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The gradients of x and dt. `head_grads`, of [chunks, H, 3], gets the chunk's parts of A's, D's and dt_bias's."""
    DTYPE: tl.constexpr = dx[0].dtype.element_ty
    i_c, i_h = tl.program_id(0) // H, tl.program_id(0) % H
    i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    offs_chunk = tl.arange(0, BLOCK_T)
    s, t, offs_t = offs_chunk[:, None], offs_chunk[None, :], start_t + offs_chunk
    b_dt = load_factors(factors, i_c, i_h, offs_chunk, H, DT, BLOCK_T)
    to_the_end = load_decays(factors, i_c, i_h, s, BLOCK_T - 1, H, BLOCK_T)
    b_B = load_tile(B, i_b, i_h // G, start_t, 0, eos, N, BLOCK_T, BLOCK_N)
    b_C = load_tile(C, i_b, i_h // G, start_t, 0, eos, N, BLOCK_T, BLOCK_N)
    is_pair = (s <= t) & (start_t + t < eos)
    weights = tl.where(is_pair, score(b_B, b_C, PRECISION) * load_decays(factors, i_c, i_h, s, t, H, BLOCK_T), 0.0)

    x_dy = tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    read, written = tl.zeros((BLOCK_T,), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    carried, skipped = tl.zeros((BLOCK_P,), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    for start_p in range(0, P, BLOCK_P):
        b_x = load_tile(x, i_b, i_h, start_t, start_p, eos, P, BLOCK_T, BLOCK_P)
        b_dy = load_tile(dy, i_b, i_h, start_t, start_p, eos, P, BLOCK_T, BLOCK_P)
        b_h = load_tile(h, i_c, i_h, start_p, 0, P, N, BLOCK_P, BLOCK_N)
        b_dh = load_tile(dh, i_c, i_h, start_p, 0, P, N, BLOCK_P, BLOCK_N)
        carried += tl.sum(b_h.to(tl.float32) * b_dh, 1)
        read += tl.sum(score(b_C, b_h.to(DTYPE), PRECISION) * b_dy, 1)
        acc = score(b_B, b_dh.to(DTYPE), PRECISION) * to_the_end
        written += tl.sum(acc * b_x, 1)
        acc = accumulate(weights.to(DTYPE), b_dy, PRECISION, acc) * b_dt[:, None]
        if D is not None:
            acc += b_dy * tl.load(D + i_h).to(tl.float32)
            # This is also the diagonal of `x_dy`, but TF32 rounds that, where eager multiplies no matrices.
            skipped += tl.sum(b_x.to(tl.float32) * b_dy, 1)
        store_tile(dx, i_b, i_h, start_t, eos, P, acc, start_p)
        x_dy = awaited(accumulate(b_x, b_dy.T, PRECISION, x_dy))

    # A pair's decay grows with c at its later token and shrinks with c at its earlier one.
    pairs = weights * x_dy
    b_ddt = written + tl.sum(pairs, 1)
    pairs = tl.where(s < t, pairs * b_dt[:, None], 0.0)
    b_dc = read * load_factors(factors, i_c, i_h, offs_chunk, H, READ, BLOCK_T) + tl.sum(pairs, 0) - tl.sum(pairs, 1)
    # A token's `dt * A` is in c from there on, and decays the entering state and what the earlier tokens wrote.
    b_da = tl.sum(tl.where(t >= s, b_dc[None, :], (written * b_dt)[None, :]), 1)
    b_da += tl.sum(carried) * load_factors(factors, i_c, i_h, BLOCK_T - 1, H, READ, BLOCK_T)
    b_A = tl.load(A + i_h).to(tl.float32)
    b_da = tl.where((offs_t >= eos) | forgets(b_dt * b_A, seq_idx, i_b, offs_t, eos), 0.0, b_da)

    raw = load_float(address_3d(dt, i_b, i_h, offs_t), offs_t < eos)
    if dt_bias is not None:
        raw += tl.load(dt_bias + i_h).to(tl.float32)
    b_ddt += b_da * b_A
    if SOFTPLUS:
        b_ddt *= sigmoid(raw, False)[0]
        raw = softplus(raw)
    b_ddt = tl.where((offs_t < eos) & (clamp(raw, dt_min, dt_max) == raw), b_ddt, 0.0)
    tl.store(address_3d(ddt, i_b, i_h, offs_t), b_ddt, offs_t < eos)
    own = head_grads + tl.program_id(0).to(tl.int64) * 3
    tl.store(own, tl.sum(b_da * b_dt))
    tl.store(own + 1, tl.sum(skipped))
    tl.store(own + 2, tl.sum(b_ddt))


@triton.jit(do_not_specialize=["summed_heads", "num_seqs", "T"])
def chunk_bwd_dbc(
    parts: tl.tuple,
    own: tl.tuple,
    others: tl.tuple,
    states: tl.tuple,
    partner: tl.tuple,
    factors: tl.tensor,
    cu_seqlens: tl.tensor,
    summed_heads: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    FOR_B: tl.constexpr,
) -> None:
    """The gradient of B or of C, summed over some of a group's heads, so that no head's own is ever stored.

    For B, `own`, `others`, `states` and `partner` are x, dy, dh and C. For C they are dy, x, h and B.
    """
    NP: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    i_c, i_part = tl.program_id(0) // (H // summed_heads), tl.program_id(0) % (H // summed_heads)
    i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    rows, columns = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    s, t = rows if FOR_B else columns, columns if FOR_B else rows

    acc, dscores = tl.zeros((BLOCK_T, BLOCK_N), tl.float32), tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    for step in tl.range(summed_heads * NP, num_stages=NUM_STAGES):
        i_h, start_p = i_part * summed_heads + step // NP, step % NP * BLOCK_P
        b_own = load_tile(own, i_b, i_h, start_t, start_p, eos, P, BLOCK_T, BLOCK_P)
        b_others = load_tile(others, i_b, i_h, start_t, start_p, eos, P, BLOCK_T, BLOCK_P)
        b_state = load_tile(states, i_c, i_h, start_p, 0, P, N, BLOCK_P, BLOCK_N)
        dweights = score(b_own, b_others, PRECISION) * load_factors(factors, i_c, i_h, s, H, DT, BLOCK_T)
        dscores += dweights * load_decays(factors, i_c, i_h, s, t, H, BLOCK_T)
        b_factors = load_factors(factors, i_c, i_h, rows, H, WRITE if FOR_B else READ, BLOCK_T)
        if FOR_B and b_own.dtype == tl.float16:  # Scaled first, x could overflow where the gradient is finite.
            acc += b_factors * awaited(accumulate(b_own, b_state.to(b_own.dtype), PRECISION, tl.zeros_like(acc)))
        else:
            acc = awaited(accumulate((b_own * b_factors).to(b_own.dtype), b_state.to(b_own.dtype), PRECISION, acc))
    b_partner = load_tile(partner, i_b, i_part * summed_heads // G, start_t, 0, eos, N, BLOCK_T, BLOCK_N)
    acc = accumulate(tl.where(s <= t, dscores, 0.0).to(b_partner.dtype), b_partner, PRECISION, acc)
    store_tile(parts, i_b, i_part, start_t, eos, N, acc)
