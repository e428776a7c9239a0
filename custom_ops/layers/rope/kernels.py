"""Rotary position embedding of q and k in one launch. Tiles are [tokens, heads, channels]."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_3d, address_4d, load_float


@triton.jit
def _load_members(
    first_channel: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second member of every pair. Interleaved ones are read whole, to keep the loads wide."""
    if INTERLEAVED:
        channels = tl.arange(0, 2 * PADDED_PAIRS).to(tl.int64)[None, None, :]
        both = load_float(first_channel + channels * stride, inside & (channels < 2 * PAIRS))
        first, second = both.reshape(both.shape[0], both.shape[1], PADDED_PAIRS, 2).split()
    else:
        pairs = tl.arange(0, PADDED_PAIRS).to(tl.int64)[None, None, :]
        first = load_float(first_channel + pairs * stride, inside & (pairs < PAIRS))
        second = load_float(first_channel + (PAIRS + pairs) * stride, inside & (pairs < PAIRS))
    return first, second


@triton.jit
def _load_table(
    table: tl.tuple,
    batch: tl.tensor,
    positions: tl.tensor,
    inside: tl.tensor,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The factors of each pair's first and second output."""
    row = address_3d(table, batch, positions, 0)
    if PER_CHANNEL:
        first, second = _load_members(row, table[3], inside, PAIRS, PADDED_PAIRS, INTERLEAVED)
    else:
        pairs = tl.arange(0, PADDED_PAIRS).to(tl.int64)[None, None, :]
        first = load_float(row + pairs * table[3], inside & (pairs < PAIRS))
        second = first
    return first, second


@triton.jit
def _rotate(
    out: tl.tensor,
    x: tl.tuple,
    head_count: tl.tensor,
    heads: tl.tensor,
    token_count: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    factors: tl.tuple,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    READS_INTERLEAVED: tl.constexpr,
    WRITES_INTERLEAVED: tl.constexpr,
) -> None:
    first_cos, second_cos, first_sin, second_sin = factors
    PADDED_PAIRS: tl.constexpr = first_cos.shape[2]
    inside = (tokens < token_count) & (heads < head_count)
    source = address_4d(x, tokens // length, heads, tokens % length, 0)
    target = out + (tokens * head_count + heads) * HEAD_SIZE

    rotated = source + START * tl.cast(x[4], tl.int64)
    first, second = _load_members(rotated, x[4], inside, PAIRS, PADDED_PAIRS, READS_INTERLEAVED)
    first, second = first * first_cos - second * first_sin, second * second_cos + first * second_sin
    if WRITES_INTERLEAVED:
        channels = tl.arange(0, 2 * PADDED_PAIRS)[None, None, :]
        tl.store(target + START + channels, tl.interleave(first, second), inside & (channels < 2 * PAIRS))
    else:
        pairs = tl.arange(0, PADDED_PAIRS)[None, None, :]
        tl.store(target + START + pairs, first, inside & (pairs < PAIRS))
        tl.store(target + START + PAIRS + pairs, second, inside & (pairs < PAIRS))

    if 2 * PAIRS < HEAD_SIZE:
        every = tl.arange(0, PADDED_HEAD_SIZE).to(tl.int64)[None, None, :]
        copied = inside & (every < HEAD_SIZE) & ((every < START) | (every >= START + 2 * PAIRS))
        tl.store(target + every, tl.load(source + every * x[4], copied), copied)


@triton.jit(do_not_specialize=["token_count", "length"])
def rope(
    q_out: tl.tensor,
    k_out: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    token_count: tl.tensor,
    length: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    LAYOUT: tl.constexpr,
    BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """BACKWARD applies the transposed map: it reads in the layout that forward writes, and crosses the sines."""
    Q_GROUPS: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    GROUPS: tl.constexpr = Q_GROUPS + (K_HEADS + HEADS - 1) // HEADS
    INTERLEAVED_INPUT: tl.constexpr = LAYOUT != "half"
    INTERLEAVED_OUTPUT: tl.constexpr = LAYOUT == "interleaved"
    READS: tl.constexpr = INTERLEAVED_OUTPUT if BACKWARD else INTERLEAVED_INPUT
    WRITES: tl.constexpr = INTERLEAVED_INPUT if BACKWARD else INTERLEAVED_OUTPUT

    group = tl.program_id(0) % GROUPS
    tokens = (tl.program_id(0) // GROUPS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    heads = group * HEADS + tl.arange(0, HEADS)[None, :, None]
    batch, positions, inside = tokens // length, tokens % length, tokens < token_count
    cosines = _load_table(cos, batch, positions, inside, PAIRS, PADDED_PAIRS, PER_CHANNEL, INTERLEAVED_OUTPUT)
    sines = _load_table(sin, batch, positions, inside, PAIRS, PADDED_PAIRS, PER_CHANNEL, INTERLEAVED_OUTPUT)
    if BACKWARD:
        sines = (-sines[1], -sines[0])
    factors = (cosines[0], cosines[1], sines[0], sines[1])

    if group < Q_GROUPS:
        _rotate(q_out, q, Q_HEADS, heads, token_count, tokens, length, factors,
                HEAD_SIZE, PADDED_HEAD_SIZE, START, PAIRS, READS, WRITES)  # fmt: skip
    elif k is not None:
        _rotate(k_out, k, K_HEADS, heads - Q_GROUPS * HEADS, token_count, tokens, length, factors,
                HEAD_SIZE, PADDED_HEAD_SIZE, START, PAIRS, READS, WRITES)  # fmt: skip
