"""What each chunk knows without its state, for all chunks at once.

With unit keys k, scaled queries q, the state h that enters the chunk, and c the sum of g since the chunk's start:

    D = exp(c[i] - c[j]) for i >= j, else 0
    A = inverse(I + beta * D * (k @ k.T) below the diagonal)
    Aqk = D * (q @ k.T)
    err = beta * (v - exp(c) * (k @ h))
    v_new = A @ err
    out = exp(c) * (q @ h) + Aqk @ v_new
    h = exp(c[-1]) * h + k.T @ (exp(c[-1] - c) * v_new)

This kernel stores A, Aqk and the factors of each token. It does not normalise queries and keys in memory: the tensor
cores read them as they came, with no rounding, and their lengths go into the factors. `l2norm` is the exception.

Names follow flash-linear-attention: `b_` is a tile, `i_` an index, `d` a gradient, and `b_g` is c. There are T tokens
and HV value heads, G of them to a key head. A sequence is the tokens from `bos` to `eos`, with states `h0` and `ht`.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tensor_cores import dot, score
from opweld.custom_ops.common.tiles import address_3d, load_float, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.linear_attention.delta.decays import decay_of, precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import chunk_bounds, long_chunk_bounds

# A token's factors: of v and of k @ h in err, of q @ h in out, and of v_new in the next h.
BETA_V, BETA_KH, DECAY_QH, DECAY_V_NEW, NUM_FACTORS = map(tl.constexpr, range(5))

_L2_EPS = tl.constexpr(reference.L2_EPS)
_STEEPEST_DECAY = tl.constexpr(reference.STEEPEST_DECAY)


@triton.jit(do_not_specialize=["num_seqs", "T"])
def chunk_kkt_solve(
    A: tl.tuple,
    Aqk: tl.tuple,
    factors: tl.tensor,
    chunk_decays: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_L2NORM: tl.constexpr,
    ONLY_LONG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    i_c, i_h = tl.program_id(0) // HV, tl.program_id(0) % HV
    if ONLY_LONG:
        i_b, start_t, eos = long_chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    else:
        i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    b_g, b_g_last, b_beta = load_gates(g, beta, i_b, i_h, start_t, eos, BLOCK_T, PRECISION)
    b_q = load_tile(q, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    b_k = load_tile(k, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
    q_scale, k_scale = scale * l2norm_scales(b_q, USE_L2NORM), l2norm_scales(b_k, USE_L2NORM)

    own = factors + tl.program_id(0).to(tl.int64) * (NUM_FACTORS * BLOCK_T) + tl.arange(0, BLOCK_T)
    tl.store(own + BETA_V * BLOCK_T, b_beta)
    tl.store(own + BETA_KH * BLOCK_T, b_beta * decay_of(b_g) * k_scale)
    tl.store(own + DECAY_QH * BLOCK_T, decay_of(b_g) * q_scale)
    tl.store(own + DECAY_V_NEW * BLOCK_T, decay_of(b_g_last - b_g) * k_scale)
    tl.store(chunk_decays + tl.program_id(0), precise_decay_of(b_g_last))

    i, j = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    decays = decay_of(tl.where(i >= j, b_g[:, None] - b_g[None, :], -INFINITY))
    b_Aqk = score(b_q, b_k, PRECISION) * decays * k_scale[None, :] * q_scale[:, None]
    store_tile(Aqk, i_c, i_h, 0, BLOCK_T, BLOCK_T, b_Aqk)
    lower = tl.where(i > j, score(b_k, b_k, PRECISION) * k_scale[None, :] * (-b_beta * k_scale)[:, None], 0.0)
    if USE_L2NORM and tl.float32 != b_k.dtype:
        # Unit keys and a beta from 0 to 2 bound every entry, so float16 gives the precision of tf32 at twice its speed.
        # It lacks the range for the decays. But they only rescale rows and columns, so they can follow the inverse.
        if tl.max(tl.abs(b_beta - 1)) > 1:
            lower, decays = lower * decays, tl.full(decays.shape, 1.0, tl.float32)
        b_A = invert(lower, tl.float16, PRECISION) * decays
    else:
        b_A = invert(lower * decays, tl.float32, PRECISION)
    store_tile(A, i_c, i_h, 0, BLOCK_T, BLOCK_T, b_A)


@triton.jit
def invert(lower: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `I - lower`, by joining the inverses of neighbouring diagonal blocks, twice as large each round.

    That is forward substitution by blocks, and as stable. Squaring a power series takes as many products, and its
    terms grow to 10^17 when the keys are alike.
    """
    SIZE: tl.constexpr = lower.shape[0]
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0))
    lower = lower.to(OPERAND)
    for ROUND in tl.static_range(1, 6):
        if 1 << ROUND < SIZE:
            blocks = inverse.to(OPERAND)
            links = tl.where(apart >> ROUND == 1, dot(blocks, lower, PRECISION), 0.0)
            inverse = dot(links.to(OPERAND), blocks, PRECISION, inverse)
    return inverse


@triton.jit
def load_gates(
    g: tl.tuple,
    beta: tl.tuple,
    i_b: tl.tensor,
    i_h: tl.tensor,
    start_t: tl.tensor,
    eos: tl.tensor,
    BLOCK_T: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums of g up to each token and over the chunk, and beta. Tokens past the end change nothing."""
    offs_t = start_t + tl.arange(0, BLOCK_T)
    log_decays = load_float(address_3d(g, i_b, i_h, offs_t), offs_t < eos)
    b_beta = load_float(address_3d(beta, i_b, i_h, offs_t), offs_t < eos)
    if PRECISION == "ieee":
        # A parallel scan rounds neighbouring sums independently, which shows in a difference far smaller than they are.
        log_decays = log_decays.to(tl.float64)
    b_g = tl.cumsum(tl.where(log_decays < _STEEPEST_DECAY, _STEEPEST_DECAY, log_decays))
    # Taken from the running sum, so that the last token's distance from the end is exactly 0.
    return b_g, tl.sum(tl.where(offs_t == start_t + BLOCK_T - 1, b_g, 0.0)), b_beta


@triton.jit
def load_factors(
    factors: tl.tuple, i_c: tl.tensor, i_h: tl.tensor, WHICH: tl.constexpr, BLOCK_T: tl.constexpr
) -> tl.tensor:
    """One factor of each token, as a row."""
    # Triton 3.9's interpreter takes a global constant plus a tensor for a constant.
    return load_tile(factors, i_c, i_h, tl.cast(WHICH, tl.int32), 0, NUM_FACTORS, BLOCK_T, 1, BLOCK_T)


@triton.jit
def l2norm_scales(vectors: tl.tensor, USE_L2NORM: tl.constexpr) -> tl.tensor:
    widened = vectors.to(tl.float32)
    return l2norm_scale(tl.sum(widened * widened, 1), USE_L2NORM)


@triton.jit
def l2norm_scale(squares: tl.tensor, USE_L2NORM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares + _L2_EPS) if USE_L2NORM else tl.full(squares.shape, 1.0, tl.float32)
