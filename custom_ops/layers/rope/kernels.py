"""Rotary position embedding of q and k in one launch. Tiles are [BLOCK_T, BLOCK_H, channels].

HALF_DIM is half of the rotary dimension: the number of pairs (x0, x1) that are rotated. With a NORM, an RMS norm comes
first: of each "head", or of each "token", whose heads are then all in one tile.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_3d, address_4d, load_float


@triton.jit
def _load_pairs(
    base: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    HALF_DIM: tl.constexpr,
    HALF_DIM_PADDED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second member of every pair. Interleaved ones are read whole, to keep the loads wide."""
    if INTERLEAVED:
        offs_d = tl.arange(0, 2 * HALF_DIM_PADDED).to(tl.int64)[None, None, :]
        both = load_float(base + offs_d * stride, mask & (offs_d < 2 * HALF_DIM))
        x0, x1 = both.reshape(both.shape[0], both.shape[1], HALF_DIM_PADDED, 2).split()
    else:
        offs_pair = tl.arange(0, HALF_DIM_PADDED).to(tl.int64)[None, None, :]
        x0 = load_float(base + offs_pair * stride, mask & (offs_pair < HALF_DIM))
        x1 = load_float(base + (HALF_DIM + offs_pair) * stride, mask & (offs_pair < HALF_DIM))
    return x0, x1


@triton.jit
def _load_table(
    table: tl.tuple,
    batch: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    HALF_DIM: tl.constexpr,
    HALF_DIM_PADDED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cosines, or the sines, of each pair's first and second output."""
    row = address_3d(table, batch, positions, 0)
    if PER_CHANNEL:
        x0, x1 = _load_pairs(row, table[3], mask, HALF_DIM, HALF_DIM_PADDED, INTERLEAVED)
    else:
        offs_pair = tl.arange(0, HALF_DIM_PADDED).to(tl.int64)[None, None, :]
        x0 = load_float(row + offs_pair * table[3], mask & (offs_pair < HALF_DIM))
        x1 = x0
    return x0, x1


@triton.jit
def _rstd(
    squares: tl.tensor, eps: tl.tensor, num_heads: tl.tensor, HEAD_SIZE: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    """From each head's sum of squares."""
    if NORM == "token":
        mean = tl.sum(squares, 1, keep_dims=True) * (1.0 / (num_heads * HEAD_SIZE))
    else:
        mean = squares * (1.0 / HEAD_SIZE)
    return tl.rsqrt(mean + eps)


@triton.jit
def _rotate(
    out: tl.tensor,
    x: tl.tuple,
    weight: tl.tensor,
    num_heads: tl.tensor,
    offs_h: tl.tensor,
    tokens: tl.tuple,
    cos_sin: tl.tuple,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    NORM: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    START: tl.constexpr,
    HALF_DIM: tl.constexpr,
    READS_INTERLEAVED: tl.constexpr,
    WRITES_INTERLEAVED: tl.constexpr,
) -> None:
    cos0, cos1, sin0, sin1 = cos_sin
    HALF_DIM_PADDED: tl.constexpr = cos0.shape[2]
    HAS_UNROTATED: tl.constexpr = 2 * HALF_DIM < HEAD_SIZE
    batch, positions, out_rows, token_mask = tokens
    mask = token_mask & (offs_h < num_heads)
    source = address_4d(x, batch, offs_h, positions, 0)
    target = out + (out_rows * num_heads + offs_h) * HEAD_SIZE

    rotated = source + START * tl.cast(x[4], tl.int64)
    x0, x1 = _load_pairs(rotated, x[4], mask, HALF_DIM, HALF_DIM_PADDED, READS_INTERLEAVED)
    if HAS_UNROTATED:
        offs_all = tl.arange(0, HEAD_SIZE_PADDED).to(tl.int64)[None, None, :]
        is_unrotated = (offs_all < HEAD_SIZE) & ((offs_all < START) | (offs_all >= START + 2 * HALF_DIM))
        unrotated = tl.load(source + offs_all * x[4], mask & is_unrotated, 0.0)

    if NORM is not None:
        if weight is not None:
            weight_rows = offs_h if NORM == "token" else tl.zeros((1, 1, 1), tl.int32)
            gains, has_gains = weight + weight_rows * HEAD_SIZE, weight_rows < num_heads
            w0, w1 = _load_pairs(gains + START, 1, has_gains, HALF_DIM, HALF_DIM_PADDED, READS_INTERLEAVED)
        squares = tl.sum(x0 * x0 + x1 * x1, 2, keep_dims=True)
        if HAS_UNROTATED:
            unrotated = unrotated.to(tl.float32)
            squares += tl.sum(unrotated * unrotated, 2, keep_dims=True)
        rstd = _rstd(squares, eps, num_heads, HEAD_SIZE, NORM)
        x0, x1 = x0 * rstd, x1 * rstd
        if weight is not None:
            x0, x1 = x0 * (w0 + weight_offset), x1 * (w1 + weight_offset)
        if HAS_UNROTATED:
            unrotated *= rstd
            if weight is not None:
                unrotated *= load_float(gains + offs_all, has_gains & is_unrotated) + weight_offset

    x0, x1 = x0 * cos0 - x1 * sin0, x1 * cos1 + x0 * sin1
    if WRITES_INTERLEAVED:
        offs_d = tl.arange(0, 2 * HALF_DIM_PADDED)[None, None, :]
        tl.store(target + START + offs_d, tl.interleave(x0, x1), mask & (offs_d < 2 * HALF_DIM))
    else:
        offs_pair = tl.arange(0, HALF_DIM_PADDED)[None, None, :]
        tl.store(target + START + offs_pair, x0, mask & (offs_pair < HALF_DIM))
        tl.store(target + START + HALF_DIM + offs_pair, x1, mask & (offs_pair < HALF_DIM))
    if HAS_UNROTATED:
        tl.store(target + offs_all, unrotated, mask & is_unrotated)


@triton.jit(do_not_specialize=["num_tokens", "seq_len", "out_start", "out_len"])
def rope(
    q_out: tl.tensor,
    k_out: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    num_tokens: tl.tensor,
    seq_len: tl.tensor,
    out_start: tl.tensor,
    out_len: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    NORM: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    START: tl.constexpr,
    HALF_DIM: tl.constexpr,
    HALF_DIM_PADDED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    LAYOUT: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """The tables and the outputs have `out_len` positions, of which q and k hold `seq_len` from `out_start` on.

    BACKWARD applies the transposed map: it reads in the layout that forward writes, and crosses the sines.
    """
    Q_BLOCKS: tl.constexpr = (Q_HEADS + BLOCK_H - 1) // BLOCK_H
    HEAD_BLOCKS: tl.constexpr = Q_BLOCKS + (K_HEADS + BLOCK_H - 1) // BLOCK_H
    INTERLEAVED_INPUT: tl.constexpr = LAYOUT != "half"
    INTERLEAVED_OUTPUT: tl.constexpr = LAYOUT == "interleaved"
    READS: tl.constexpr = INTERLEAVED_OUTPUT if BACKWARD else INTERLEAVED_INPUT
    WRITES: tl.constexpr = INTERLEAVED_INPUT if BACKWARD else INTERLEAVED_OUTPUT

    pid_h = tl.program_id(0) % HEAD_BLOCKS
    offs_t = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    offs_h = pid_h * BLOCK_H + tl.arange(0, BLOCK_H)[None, :, None]
    batch, positions, mask = offs_t // seq_len, offs_t % seq_len, offs_t < num_tokens
    out_positions = out_start + positions
    tokens = (batch, positions, batch * out_len + out_positions, mask)
    cosines = _load_table(cos, batch, out_positions, mask, HALF_DIM, HALF_DIM_PADDED, PER_CHANNEL, INTERLEAVED_OUTPUT)
    sines = _load_table(sin, batch, out_positions, mask, HALF_DIM, HALF_DIM_PADDED, PER_CHANNEL, INTERLEAVED_OUTPUT)
    if BACKWARD:
        sines = (-sines[1], -sines[0])
    cos_sin = (cosines[0], cosines[1], sines[0], sines[1])

    if pid_h < Q_BLOCKS:
        _rotate(q_out, q, q_weight, Q_HEADS, offs_h, tokens, cos_sin, eps, weight_offset, NORM,
                HEAD_SIZE, HEAD_SIZE_PADDED, START, HALF_DIM, READS, WRITES)  # fmt: skip
    elif k is not None:
        _rotate(k_out, k, k_weight, K_HEADS, offs_h - Q_BLOCKS * BLOCK_H, tokens, cos_sin, eps, weight_offset, NORM,
                HEAD_SIZE, HEAD_SIZE_PADDED, START, HALF_DIM, READS, WRITES)  # fmt: skip
