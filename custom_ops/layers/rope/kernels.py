"""Rotary position embedding of q and k in one launch. Tiles are [BLOCK_T, BLOCK_H, channels].

HALF_DIM is half of the rotary dimension: the number of pairs (x0, x1) that are rotated. With a NORM, an RMS norm comes
first: of each "head", or of each "token", whose heads are then all in one tile. A PAIRING is "half", "interleaved" or
"axial", and says which channels make a pair.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import load_float


@triton.jit
def _offset(index: tl.tensor, stride: tl.tensor, STRIDE_UNIT: tl.constexpr) -> tl.tensor:
    """Triton sees only whether a stride is a multiple of 16, and would read heads of 72 an element at a time."""
    return index * (tl.cast(stride, tl.int64) // STRIDE_UNIT * STRIDE_UNIT)


@triton.jit
def _pair_channels(
    HALF_DIM: tl.constexpr, HALF_DIM_PADDED: tl.constexpr, PAIRING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of every pair's first and second member, and which pairs there are."""
    offs_pair = tl.arange(0, HALF_DIM_PADDED)[None, None, :]
    DISTANCE: tl.constexpr = HALF_DIM // 2 if PAIRING == "axial" else HALF_DIM
    first = offs_pair + offs_pair // DISTANCE * DISTANCE if PAIRING == "axial" else offs_pair
    return first, first + DISTANCE, offs_pair < HALF_DIM


@triton.jit
def _load_pairs(
    base: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    HALF_DIM: tl.constexpr,
    HALF_DIM_PADDED: tl.constexpr,
    PAIRING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second member of every pair. Interleaved ones are read whole, to keep the loads wide."""
    if PAIRING == "interleaved":
        offs_d = tl.arange(0, 2 * HALF_DIM_PADDED).to(tl.int64)[None, None, :]
        both = load_float(base + offs_d * stride, mask & (offs_d < 2 * HALF_DIM))
        x0, x1 = both.reshape(both.shape[0], both.shape[1], HALF_DIM_PADDED, 2).split()
    else:
        first, second, is_pair = _pair_channels(HALF_DIM, HALF_DIM_PADDED, PAIRING)
        x0 = load_float(base + first.to(tl.int64) * stride, mask & is_pair)
        x1 = load_float(base + second.to(tl.int64) * stride, mask & is_pair)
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
    PAIRING: tl.constexpr,
    STRIDE_UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cosines, or the sines, of each pair's first and second output."""
    row = table[0] + _offset(batch, table[1], STRIDE_UNIT) + _offset(positions, table[2], STRIDE_UNIT)
    if PER_CHANNEL:
        x0, x1 = _load_pairs(row, table[3], mask, HALF_DIM, HALF_DIM_PADDED, PAIRING)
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
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    STRIDE_UNIT: tl.constexpr,
) -> None:
    cos0, cos1, sin0, sin1 = cos_sin
    HALF_DIM_PADDED: tl.constexpr = cos0.shape[2]
    HAS_UNROTATED: tl.constexpr = 2 * HALF_DIM < HEAD_SIZE
    batch, positions, out_rows, token_mask = tokens
    mask = token_mask & (offs_h < num_heads)
    token = x[0] + _offset(batch, x[1], STRIDE_UNIT) + _offset(positions, x[3], STRIDE_UNIT)
    source = token + _offset(offs_h, x[2], STRIDE_UNIT)
    target = out + (out_rows * num_heads + offs_h) * HEAD_SIZE

    rotated = source + START * tl.cast(x[4], tl.int64)
    x0, x1 = _load_pairs(rotated, x[4], mask, HALF_DIM, HALF_DIM_PADDED, READS)
    if HAS_UNROTATED:
        offs_all = tl.arange(0, HEAD_SIZE_PADDED).to(tl.int64)[None, None, :]
        is_unrotated = (offs_all < HEAD_SIZE) & ((offs_all < START) | (offs_all >= START + 2 * HALF_DIM))
        unrotated = tl.load(source + offs_all * x[4], mask & is_unrotated, 0.0)

    if NORM is not None:
        if weight is not None:
            weight_rows = offs_h if NORM == "token" else tl.zeros((1, 1, 1), tl.int32)
            gains, has_gains = weight + weight_rows * HEAD_SIZE, weight_rows < num_heads
            w0, w1 = _load_pairs(gains + START, 1, has_gains, HALF_DIM, HALF_DIM_PADDED, READS)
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
    if WRITES == "interleaved":
        offs_d = tl.arange(0, 2 * HALF_DIM_PADDED)[None, None, :]
        tl.store(target + START + offs_d, tl.interleave(x0, x1), mask & (offs_d < 2 * HALF_DIM))
    else:
        first, second, is_pair = _pair_channels(HALF_DIM, HALF_DIM_PADDED, WRITES)
        tl.store(target + START + first, x0, mask & is_pair)
        tl.store(target + START + second, x1, mask & is_pair)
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
    STRIDE_UNIT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """The tables and the outputs have `out_len` positions, of which q and k hold `seq_len` from `out_start` on.

    BACKWARD applies the transposed map: it reads in the layout that forward writes, and crosses the sines.
    """
    Q_BLOCKS: tl.constexpr = (Q_HEADS + BLOCK_H - 1) // BLOCK_H
    HEAD_BLOCKS: tl.constexpr = Q_BLOCKS + (K_HEADS + BLOCK_H - 1) // BLOCK_H
    INPUT: tl.constexpr = "interleaved" if LAYOUT == "interleaved_to_half" else LAYOUT
    OUTPUT: tl.constexpr = "half" if LAYOUT == "interleaved_to_half" else LAYOUT
    READS: tl.constexpr = OUTPUT if BACKWARD else INPUT
    WRITES: tl.constexpr = INPUT if BACKWARD else OUTPUT

    pid_h = tl.program_id(0) % HEAD_BLOCKS
    offs_t = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    offs_h = pid_h * BLOCK_H + tl.arange(0, BLOCK_H)[None, :, None]
    batch, positions, mask = offs_t // seq_len, offs_t % seq_len, offs_t < num_tokens
    out_positions = out_start + positions
    tokens = (batch, positions, batch * out_len + out_positions, mask)
    cosines = _load_table(cos, batch, out_positions, mask, HALF_DIM, HALF_DIM_PADDED, PER_CHANNEL, OUTPUT, STRIDE_UNIT)
    sines = _load_table(sin, batch, out_positions, mask, HALF_DIM, HALF_DIM_PADDED, PER_CHANNEL, OUTPUT, STRIDE_UNIT)
    if BACKWARD:
        sines = (-sines[1], -sines[0])
    cos_sin = (cosines[0], cosines[1], sines[0], sines[1])

    if pid_h < Q_BLOCKS:
        _rotate(q_out, q, q_weight, Q_HEADS, offs_h, tokens, cos_sin, eps, weight_offset, NORM,
                HEAD_SIZE, HEAD_SIZE_PADDED, START, HALF_DIM, READS, WRITES, STRIDE_UNIT)  # fmt: skip
    elif k is not None:
        _rotate(k_out, k, k_weight, K_HEADS, offs_h - Q_BLOCKS * BLOCK_H, tokens, cos_sin, eps, weight_offset, NORM,
                HEAD_SIZE, HEAD_SIZE_PADDED, START, HALF_DIM, READS, WRITES, STRIDE_UNIT)  # fmt: skip
