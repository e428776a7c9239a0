"""The factors of each token, for all chunks at once.

With the state h that enters a chunk, and c the sum of `dt * A` since the chunk's start:

    L = exp(c[t] - c[s]) for t >= s, else 0
    y = exp(c) * (C @ h.T) + (L * (C @ B.T) * dt[s]) @ x + D * x
    h = exp(c[-1]) * h + (exp(c[-1] - c) * dt * x).T @ B

Names are the Mamba-2 paper's, with the delta rule's prefixes: `b_` is a tile, `i_` an index and `d` a gradient. There
are T tokens and H heads of P channels, G of them to a group. Sequences and chunks lie as in `delta/sequences.py`.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import LOG2_E, softplus
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.linear_attention.delta.decays import precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import chunk_bounds, long_chunk_bounds

# A token's factors: c in base 2, dt, that of the entering state in its y, and that of its x in the leaving state.
LOG2_DECAY, DT, READ, WRITE, NUM_FACTORS = map(tl.constexpr, range(5))

STEEPEST_DECAY = tl.constexpr(reference.STEEPEST_DECAY)


@triton.jit(do_not_specialize=["num_seqs", "T"])
def discretize(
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
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    ONLY_LONG: tl.constexpr,
) -> None:
    """`factors` is [chunks, H, NUM_FACTORS, BLOCK_T]. Tokens past a sequence's end change nothing."""
    i_c, start_h = tl.program_id(0) // tl.cdiv(H, BLOCK_H), tl.program_id(0) % tl.cdiv(H, BLOCK_H) * BLOCK_H
    if ONLY_LONG:
        i_b, start_t, eos = long_chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    else:
        i_b, start_t, eos = chunk_bounds(i_c, cu_seqlens, num_seqs, T, BLOCK_T)
    if start_t >= eos:
        return
    offs_h, offs_chunk = start_h + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_T)[None, :]
    offs_t = start_t + offs_chunk
    mask = (offs_h < H) & (offs_t < eos)
    b_dt = load_float(address_3d(dt, i_b, offs_h, offs_t), mask)
    if dt_bias is not None:
        b_dt += load_float(dt_bias + offs_h, offs_h < H)
    b_dt = tl.where(mask, clamp(softplus(b_dt) if SOFTPLUS else b_dt, dt_min, dt_max), 0.0)
    b_a = tl.where(mask, b_dt * load_float(A + offs_h, offs_h < H), 0.0)
    b_a = tl.where(forgets(b_a, seq_idx, i_b, offs_t, eos), STEEPEST_DECAY, b_a)

    # Before true float32 products, the factors are float64: two sums may differ by far less than their size.
    b_c = tl.cumsum(b_a.to(factors.dtype.element_ty), 1)
    b_c_last = tl.sum(tl.where(offs_chunk == BLOCK_T - 1, b_c, 0.0), 1, keep_dims=True)
    own = _first_factor(factors, i_c, offs_h, H, BLOCK_T) + offs_chunk
    tl.store(own + LOG2_DECAY * BLOCK_T, b_c * LOG2_E, offs_h < H)
    tl.store(own + DT * BLOCK_T, b_dt, offs_h < H)
    tl.store(own + READ * BLOCK_T, precise_decay_of(b_c), offs_h < H)
    tl.store(own + WRITE * BLOCK_T, precise_decay_of(b_c_last - b_c) * b_dt, offs_h < H)


@triton.jit
def clamp(dt: tl.tensor, dt_min: tl.tensor, dt_max: tl.tensor) -> tl.tensor:
    """A NaN stays."""
    dt = tl.where(dt < dt_min, dt_min, dt)
    if dt_max is not None:
        dt = tl.where(dt > dt_max, dt_max, dt)
    return dt


@triton.jit
def forgets(b_a: tl.tensor, seq_idx: tl.tuple, i_b: tl.tensor, offs_t: tl.tensor, eos: tl.tensor) -> tl.tensor:
    """Whether a token keeps nothing of the state: by its own decay, or as the first with its `seq_idx`."""
    is_reset = b_a < STEEPEST_DECAY
    if seq_idx is not None:
        mask = (offs_t > 0) & (offs_t < eos)
        own, before = address_2d(seq_idx, i_b, offs_t), address_2d(seq_idx, i_b, offs_t - 1)
        is_reset |= tl.load(own, mask, 0) != tl.load(before, mask, 0)
    return is_reset


@triton.jit
def _first_factor(factors: tl.tensor, i_c: tl.tensor, i_h: tl.tensor, H: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tensor:
    return factors + (tl.cast(i_c, tl.int64) * H + i_h) * (NUM_FACTORS * BLOCK_T)


@triton.jit
def load_factors(
    factors: tl.tensor,
    i_c: tl.tensor,
    i_h: tl.tensor,
    offs_chunk: tl.tensor,
    H: tl.tensor,
    WHICH: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """One factor of the tokens `offs_chunk`, in that shape. Only the sums keep their dtype."""
    loaded = tl.load(_first_factor(factors, i_c, i_h, H, BLOCK_T) + WHICH * BLOCK_T + offs_chunk)
    if WHICH != LOG2_DECAY:
        loaded = loaded.to(tl.float32)
    return loaded


@triton.jit
def load_decays(
    factors: tl.tensor,
    i_c: tl.tensor,
    i_h: tl.tensor,
    s: tl.tensor,
    t: tl.tensor,
    H: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """What is left at the tokens t of what the tokens s wrote. The caller masks the pairs with s > t."""
    earlier = load_factors(factors, i_c, i_h, s, H, LOG2_DECAY, BLOCK_T)
    return tl.exp2((load_factors(factors, i_c, i_h, t, H, LOG2_DECAY, BLOCK_T) - earlier).to(tl.float32))
