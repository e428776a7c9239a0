"""Each token's gradients, for all chunks at once, from what the two scans left. `chunks` has the symbols.

Given err's gradient, that of the system which A inverts is `-derr @ v_new.T`, with no product by A. Where a
transposed product is needed it is multiplied again the other way round: Triton 3.4 to 3.7 can miscompile a product's
transpose on Hopper (fla-org/flash-linear-attention#640), and this way every sum runs along rows, inside a warp.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import accumulate, score
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta.chunks import l2norm_scales, load_gates
from opweld.custom_ops.linear_attention.delta.decays import decay_of, precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import chunk_bounds


@triton.jit(do_not_specialize=["num_seqs", "T"])
def chunk_bwd_dqkvg(
    dq: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    dg: tl.tuple,
    dbeta: tl.tuple,
    do: tl.tuple,
    derr: tl.tuple,
    dh: tl.tuple,
    v_new: tl.tuple,
    h: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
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
    BLOCK_V: tl.constexpr,
    USE_L2NORM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`dq` and `dk` have a head for each value head. The states are [chunks, HV, V, K]."""
    DTYPE: tl.constexpr = dv[0].dtype.element_ty
    i_c, i_h = tl.program_id(0) // HV, tl.program_id(0) % HV
    i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    offs_t = start_t + tl.arange(0, BLOCK_T)
    i, j = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    b_g, b_g_last, b_beta = load_gates(g, beta, i_b, i_h, start_t, eos, BLOCK_T, PRECISION)

    # Through Aqk and A: the chunk's pairs of tokens. Entry [i, j] above the diagonal belongs to the pair [j, i].
    b_dAqk, b_dAqk_t = tl.zeros((BLOCK_T, BLOCK_T), tl.float32), tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    b_dkkt, b_dkkt_t = tl.zeros((BLOCK_T, BLOCK_T), tl.float32), tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    b_dbeta = tl.zeros((BLOCK_T,), tl.float32)
    for start_v in range(0, V, BLOCK_V):
        b_do = load_tile(do, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_v_new = load_tile(v_new, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_derr = load_tile(derr, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_v = load_tile(v, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_dAqk = accumulate(b_do, b_v_new.T, PRECISION, b_dAqk)
        b_dAqk_t = accumulate(b_v_new, b_do.T, PRECISION, b_dAqk_t)
        b_dkkt = accumulate(b_derr, b_v_new.T, PRECISION, b_dkkt)
        b_dkkt_t = accumulate(b_v_new, b_derr.T, PRECISION, b_dkkt_t)
        b_dbeta += tl.sum(b_derr.to(tl.float32) * b_v, 1)
        offs_v = start_v + tl.arange(0, BLOCK_V)[None, :]
        mask = (offs_t[:, None] < eos) & (offs_v < V)
        tl.store(address_4d(dv, i_b, i_h, offs_t[:, None], offs_v), b_derr * b_beta[:, None], mask)

    b_q = load_tile(q, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    b_k = load_tile(k, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    q_scale, k_scale = l2norm_scales(b_q, USE_L2NORM), l2norm_scales(b_k, USE_L2NORM)
    distances = b_g[:, None] - b_g[None, :]
    decays = decay_of(tl.where(i > j, distances, -distances))
    # The weight of each raw key or query in the gradient of each unit one. A query's gradient is scaled last, as in
    # the reference, or small weights would underflow float16 sooner.
    keys_in_queries = tl.where(i >= j, b_dAqk * decays, 0.0) * k_scale[None, :]
    queries_in_keys = tl.where(i <= j, b_dAqk_t * decays, 0.0) * (scale * q_scale)[None, :]
    b_dsystem = tl.where(i > j, b_dkkt, tl.where(i < j, b_dkkt_t * b_beta[None, :], 0.0)) * -decays * k_scale[None, :]
    keys_in_keys = (b_dsystem * tl.where(i > j, b_beta[:, None], 1.0)).to(DTYPE)

    # A pair's decay grows with c at its later token and shrinks with c at its earlier one.
    b_dsystem *= score(b_k, b_k, PRECISION)
    as_later = tl.sum(tl.where(i > j, b_dsystem, 0.0), 1) * k_scale
    b_dbeta += as_later
    b_dg_cumsum = as_later * b_beta - tl.sum(tl.where(i < j, b_dsystem, 0.0), 1) * k_scale
    pairs = score(b_q, b_k, PRECISION) * keys_in_queries
    b_dg_cumsum += tl.sum(tl.where(i > j, pairs, 0.0), 1) * (scale * q_scale)
    pairs = score(b_k, b_q, PRECISION) * queries_in_keys
    b_dg_cumsum -= tl.sum(tl.where(i < j, pairs, 0.0), 1) * k_scale
    keys_in_queries, queries_in_keys = keys_in_queries.to(DTYPE), queries_in_keys.to(DTYPE)

    # Through the entering and the leaving state. Kept in registers from part to part, q and k would spill.
    b_q = load_tile(q, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    b_k = load_tile(k, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    acc = _dot_state(do, h, i_b, i_h, i_c, start_t, eos, K, V, BLOCK_T, BLOCK_K, BLOCK_V, PRECISION)
    acc *= decay_of(b_g)[:, None]
    b_dg_cumsum += tl.sum(acc * b_q, 1) * (scale * q_scale)
    acc = accumulate(keys_in_queries, b_k, PRECISION, acc) * scale
    store_tile(dq, i_b, i_h, start_t, eos, K, l2norm_backward(acc, b_q, q_scale, USE_L2NORM))

    b_q = load_tile(q, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    b_k = load_tile(k, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    acc = _dot_state(derr, h, i_b, i_h, i_c, start_t, eos, K, V, BLOCK_T, BLOCK_K, BLOCK_V, PRECISION)
    predicted = tl.sum(acc * b_k, 1) * k_scale * decay_of(b_g)
    b_dbeta -= predicted
    b_dg_cumsum -= predicted * b_beta
    acc *= -(b_beta * decay_of(b_g))[:, None]
    acc = accumulate(queries_in_keys, b_q, PRECISION, acc)
    acc = accumulate(keys_in_keys, b_k, PRECISION, acc)
    written = _dot_state(v_new, dh, i_b, i_h, i_c, start_t, eos, K, V, BLOCK_T, BLOCK_K, BLOCK_V, PRECISION)
    written *= decay_of(b_g_last - b_g)[:, None]
    lasting = tl.sum(written * b_k, 1) * k_scale
    store_tile(dk, i_b, i_h, start_t, eos, K, l2norm_backward(acc + written, b_k, k_scale, USE_L2NORM))

    carried = tl.zeros((BLOCK_V,), tl.float32)
    for start_v in range(0, V, BLOCK_V):
        b_h = load_tile(h, i_c, i_h, start_v, 0, V, K, BLOCK_V, BLOCK_K)
        b_dh = load_tile(dh, i_c, i_h, start_v, 0, V, K, BLOCK_V, BLOCK_K)
        carried += tl.sum(b_h.to(tl.float32) * b_dh, 1)
    # A token's g is in c from there on, and decays what the earlier tokens wrote.
    b_dg = tl.sum(tl.where(j >= i, b_dg_cumsum[None, :], lasting[None, :]), 1)
    b_dg += tl.sum(carried) * precise_decay_of(b_g_last)
    tl.store(address_3d(dg, i_b, i_h, offs_t), b_dg, offs_t < eos)
    tl.store(address_3d(dbeta, i_b, i_h, offs_t), b_dbeta, offs_t < eos)


@triton.jit
def _dot_state(
    x: tl.tuple,
    h: tl.tuple,
    i_b: tl.tensor,
    i_h: tl.tensor,
    i_c: tl.tensor,
    start_t: tl.tensor,
    eos: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The chunk's rows of value channels times its state's transpose."""
    acc = tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
    for start_v in range(0, V, BLOCK_V):
        left = load_tile(x, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        right = load_tile(h, i_c, i_h, start_v, 0, V, K, BLOCK_V, BLOCK_K)
        acc = accumulate(left, right.to(left.dtype), PRECISION, acc)
    return acc


@triton.jit
def l2norm_backward(dy: tl.tensor, x: tl.tensor, scales: tl.tensor, USE_L2NORM: tl.constexpr) -> tl.tensor:
    """From the gradients of `x * scales` to those of `x`."""
    if USE_L2NORM:
        dy = (dy - x * (tl.sum(dy * x, 1) * scales * scales)[:, None]) * scales[:, None]
    return dy
