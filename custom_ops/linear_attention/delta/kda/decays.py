"""The decays within a chunk, for a block of channels. c is the sum of g since the chunk's start.

A pair of tokens i > j is scored by the sum over channels of `x[i] * k[j] * exp(c[i] - c[j])`. The tensor cores can take
that only as `x[i] * exp(c[i] - c[m])` times `k[j] * exp(c[m] - c[j])`, about some token m. If m lies between the two,
neither factor exceeds 1, however steep the decay. So the middle of the chunk serves the pairs that straddle it, the
middles of its halves serve theirs, and so on: a level for each halving.

Few chunks need all levels. Once no token is far from its middle in c, the factors of the other pairs are in range too,
and that level takes all that are left. With decays of up to 1.4 a token, the first level does.

Each sum of g is a product with a matrix of signs, from a small table. That leaves it in the layout of the tensor
cores, and no sum is the difference of two longer ones.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import rounded_to_tf32
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.linear_attention.delta.decays import precise_decay_of

_STEEPEST_DECAY = tl.constexpr(reference.STEEPEST_DECAY)
_LOG2_E = tl.constexpr(1.4426950408889634)
# How far from its middle a token may be, in powers of 2. Half of float32's range is left to the operands themselves.
_REACH = tl.constexpr(64.0)
# An exponent's rounding is its power's relative error, which true float32 would show.
_EXACT_REACH = tl.constexpr(4.0)
# The places in the table. Level n has blocks of 2 << n tokens.
_SINCE_START, _UNTIL_END, LEVEL_0 = map(tl.constexpr, range(3))


@triton.jit
def fill_signs(signs: tl.tensor, BLOCK_T: tl.constexpr) -> None:
    """A program writes one matrix. Building them where they are used takes far more instructions than loading."""
    place, i, j = tl.program_id(0), tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    half = tl.full((), 1, tl.int32) << tl.maximum(place - LEVEL_0, 0)
    since_start = tl.where(j <= i, 1.0, 0.0)
    since_middle = since_start - tl.where(j < (i & (-2 * half)) + half, 1.0, 0.0)
    matrix = tl.where(
        place == _SINCE_START, since_start, tl.where(place == _UNTIL_END, 1.0 - since_start, since_middle)
    )
    tl.store(signs + place * (BLOCK_T * BLOCK_T) + (i * BLOCK_T + j), matrix)


@triton.jit
def prepare_gates(b_g: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """g in base 2 as an operand for the sums, and each channel's decay over the whole chunk.

    float16 rounds g by an eighth of what bfloat16 does to the other operands. The state's own decay is not rounded.
    """
    b_g = b_g.to(tl.float32)
    b_g = tl.where(b_g < _STEEPEST_DECAY, _STEEPEST_DECAY, b_g)
    OPERAND: tl.constexpr = tl.float16 if tl.bfloat16 == DTYPE else tl.float32
    return (b_g * _LOG2_E).to(OPERAND), precise_decay_of(tl.sum(b_g, 0))


@triton.jit
def decays_since_start(b_g: tl.tensor, signs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`exp(c)`"""
    return tl.exp2(_sums(b_g, signs, _SINCE_START, PRECISION))


@triton.jit
def decays_until_end(b_g: tl.tensor, signs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`exp(c[-1] - c)`"""
    return tl.exp2(_sums(b_g, signs, _UNTIL_END, PRECISION))


@triton.jit
def take_level(b_g: tl.tensor, signs: tl.tensor, level: tl.tensor, PRECISION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each token's factors as the later and as the earlier of a pair, which pairs they serve, and the next level.

    That is -1 after the last.
    """
    i, j = tl.arange(0, b_g.shape[0])[:, None], tl.arange(0, b_g.shape[0])[None, :]
    first = i >> (level + 1) << (level + 1)
    middle = first + (tl.full((), 1, tl.int32) << level)
    distances = _sums(b_g, signs, level + LEVEL_0, PRECISION)
    is_last = tl.max(tl.abs(distances)) <= (_EXACT_REACH if PRECISION == "ieee" else _REACH)
    as_later = tl.where(is_last | (i >= middle), tl.exp2(distances), 0.0)
    as_earlier = tl.where(is_last | (i < middle), tl.exp2(-distances), 0.0)
    end = tl.where(is_last, i, tl.where(i >= middle, middle, first))
    return as_later, as_earlier, (j >= first) & (j < end), tl.where(is_last, -1, level - 1)


@triton.jit
def as_operand(x: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """What the tensor cores see of a factor of a pair. float16 lacks the range, so TF32 stands in for it."""
    if tl.bfloat16 == DTYPE:
        x = x.to(tl.bfloat16)
    elif PRECISION != "ieee":
        x = rounded_to_tf32(x)
    return x


@triton.jit
def _sums(b_g: tl.tensor, signs: tl.tensor, place: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    BLOCK_T: tl.constexpr = b_g.shape[0]
    offsets = tl.arange(0, BLOCK_T)[:, None] * BLOCK_T + tl.arange(0, BLOCK_T)[None, :]
    matrix = tl.load(signs + place * (BLOCK_T * BLOCK_T) + offsets).to(b_g.dtype)
    if b_g.dtype == tl.float16:
        sums = tl.dot(matrix, b_g)
    else:
        sums = tl.dot(matrix, b_g, input_precision="ieee" if PRECISION == "ieee" else "tf32x3")
    return sums
