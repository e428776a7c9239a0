"""What each chunk knows without its state, for all chunks at once.

With unit keys K, scaled queries Q, the state S that enters the chunk, and c the sum of g since the chunk's start:

    D = exp(c[i] - c[j]) for i >= j, else 0
    X = inverse(I + beta * D * (K @ K.T) below the diagonal)
    P = D * (Q @ K.T)
    N = X @ (beta * (V - exp(c) * (K @ S)))
    out = exp(c) * (Q @ S) + P @ N
    S = exp(c[-1]) * S + K.T @ (exp(c[-1] - c) * N)

This kernel stores X, P and the factors of each token. It does not normalise queries and keys in memory: the tensor
cores read them as they came, with no rounding, and their lengths go into the factors. `unit_length` is the exception.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tensor_cores import dot, score
from opweld.custom_ops.common.tiles import address_3d, load_float, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.linear_attention.delta.decays import decay_of, precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import chunk_in

# A token's factors: of V and of K @ S in N, of Q @ S in out, and of N in the next S.
VALUE, PREDICTION, RECALL, CORRECTION, FACTORS = map(tl.constexpr, range(5))

_L2_EPS = tl.constexpr(reference.L2_EPS)
_STEEPEST_DECAY = tl.constexpr(reference.STEEPEST_DECAY)


@triton.jit(do_not_specialize=["sequences", "length"])
def solve_chunks(
    inverses: tl.tuple,
    scores: tl.tuple,
    factors: tl.tensor,
    carries: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    row, first, end = chunk_in(slot, cu_seqlens, sequences, length, CHUNK)
    if first >= end:
        return
    since_start, whole, rates = load_gates(g, beta, row, head, first, end, CHUNK, PRECISION)
    queries = load_tile(q, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
    keys = load_tile(k, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
    query_scales, key_scales = scale * inverse_lengths(queries, NORMALIZE), inverse_lengths(keys, NORMALIZE)

    own = factors + tl.program_id(0).to(tl.int64) * (FACTORS * CHUNK) + tl.arange(0, CHUNK)
    tl.store(own + VALUE * CHUNK, rates)
    tl.store(own + PREDICTION * CHUNK, rates * decay_of(since_start) * key_scales)
    tl.store(own + RECALL * CHUNK, decay_of(since_start) * query_scales)
    tl.store(own + CORRECTION * CHUNK, decay_of(whole - since_start) * key_scales)
    tl.store(carries + tl.program_id(0), precise_decay_of(whole))

    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    decays = decay_of(tl.where(i >= j, since_start[:, None] - since_start[None, :], -INFINITY)) * key_scales[None, :]
    attention = score(queries, keys, PRECISION) * decays * query_scales[:, None]
    store_tile(scores, slot, head, 0, CHUNK, CHUNK, attention)
    system = score(keys, keys, PRECISION) * decays * (rates * key_scales)[:, None]
    # Unit keys bound every entry, so float16 gives the precision of tf32 at twice its speed.
    OPERAND: tl.constexpr = tl.float16 if NORMALIZE and keys.dtype != tl.float32 else tl.float32
    store_tile(inverses, slot, head, 0, CHUNK, CHUNK, _invert(tl.where(i > j, -system, 0.0), OPERAND, PRECISION))


@triton.jit
def _invert(lower: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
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
    row: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums of g up to each token and over the chunk, and beta. Tokens past the end change nothing."""
    tokens = first + tl.arange(0, CHUNK)
    decays = load_float(address_3d(g, row, head, tokens), tokens < end)
    rates = load_float(address_3d(beta, row, head, tokens), tokens < end)
    if PRECISION == "ieee":
        # A parallel scan rounds neighbouring sums independently, which shows in a difference far smaller than they are.
        decays = decays.to(tl.float64)
    since_start = tl.cumsum(tl.where(decays < _STEEPEST_DECAY, _STEEPEST_DECAY, decays))
    # Taken from the running sum, so that the last token's distance from the end is exactly 0.
    return since_start, tl.sum(tl.where(tokens == first + CHUNK - 1, since_start, 0.0)), rates


@triton.jit
def load_factors(
    factors: tl.tuple, slot: tl.tensor, head: tl.tensor, WHICH: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """One factor of each token, as a row."""
    # Triton 3.9's interpreter takes a global constant plus a tensor for a constant.
    return load_tile(factors, slot, head, tl.cast(WHICH, tl.int32), 0, FACTORS, CHUNK, 1, CHUNK)


@triton.jit
def inverse_lengths(vectors: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    widened = vectors.to(tl.float32)
    return inverse_length(tl.sum(widened * widened, 1), NORMALIZE)


@triton.jit
def inverse_length(squares: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares + _L2_EPS) if NORMALIZE else tl.full(squares.shape, 1.0, tl.float32)
