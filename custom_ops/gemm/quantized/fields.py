"""From the fields of packed words to floats, by bit operations alone: every GPU has those, and at full rate.

A 32-bit word holds two 16-bit words, and each step decodes the same field of both.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.fp8 import widen_pair_ptx
from opweld.custom_ops.gemm.quantized.packing import BYTE_SCALES
from opweld.custom_ops.gemm.quantized.source import Format
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

_AND_OR = "0xEA"


@triton.constexpr_function
def excess(kind: str, bfloat: bool) -> float:
    """What `decode` adds to an integer code."""
    return {"int4": 128.0 if bfloat else 64.0, "int8": -128.0 if bfloat else 1024.0}[kind]


@triton.constexpr_function
def middle(kind: str, bfloat: bool) -> float:
    """What `decode` makes of the zero point of an integer code that has none of its own."""
    return excess(kind, bfloat) + {"int4": 8, "int8": 128}[kind]


@triton.constexpr_function
def shortfall(kind: str, bfloat: bool) -> int:
    """The power of two by which `decode` makes a floating-point code too small: a difference of exponent biases."""
    return (127 if bfloat else 15) - {"fp4": 1, "fp8": 7}[kind]


@triton.constexpr_function
def scale_gain(format: Format, bfloat: bool) -> float:
    """What a float32 scale is multiplied by. A packed weight's are at most 1, so they have room for the shortfall."""
    return 1.0 if format.kind.startswith("int") else 2.0 ** shortfall(format.kind, bfloat)


@triton.constexpr_function
def assembly(kind: str, bfloat: bool, index: int) -> str:
    """PTX that decodes field `index` of both halves of $1 into $0."""

    def both(half: int) -> str:
        return f"{half * 0x10001:#x}"

    def shifted(target: str, left: int) -> str:
        return f"shl.b32 {target}, $1, {left}" if left >= 0 else f"shr.b32 {target}, $1, {-left}"

    if kind == "fp8":
        steps = [widen_pair_ptx("$0", "$1", index, index + 2, bfloat)]
    elif kind == "fp4" and bfloat:
        # One multiplication makes two copies of the code, one for its sign and one for its other bits.
        within = 4 * (index % 2)
        steps = [shifted("a", -8 * (index // 2)), f"and.b32 a, a, {both(15 << within)}"]
        steps += [f"mul.lo.u32 a, a, {(1 << 12 | 1 << 6) >> within}", f"and.b32 $0, a, {both(0x81C0)}"]
    elif kind == "fp4":
        steps = [shifted("a", 12 - 4 * index), f"and.b32 a, a, {both(0x8000)}", shifted("b", 9 - 4 * index)]
        steps += [f"lop3.b32 $0, b, {both(0x0E00)}, a, {_AND_OR}"]
    elif kind == "int8" and bfloat:
        # The mantissa holds seven bits, which give 128 + those. The eighth turns the -256 beside it into -128.
        steps = [shifted("b", -8 * index), f"lop3.b32 a, b, {both(0x7F)}, {both(0x4300)}, {_AND_OR}"]
        steps += [f"lop3.b32 b, b, {both(0x80)}, {both(0xC380)}, 0x6A", f"mov.b32 c, {both(0x3F80)}"]
        steps += ["fma.rn.bf16x2 $0, a, c, b"]
    else:
        # From 128 in bfloat16 and 1024 in float16, floats are one apart; from 64 in float16, a sixteenth.
        bits, place, base = (4, 0, 0x4300) if bfloat else (4, 4, 0x5400) if kind == "int4" else (8, 0, 0x6400)
        steps = [shifted("a", place - bits * index)]
        steps += [f"lop3.b32 $0, a, {both(2**bits - 1 << place)}, {both(base)}, {_AND_OR}"]
    return f"{{ .reg .b32 a, b, c; {'; '.join(steps)}; }}"


@triton.jit
def _plain_decode(words: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr, BFLOAT: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = 4 if KIND == "int4" or KIND == "fp4" else 8
    codes = words.to(tl.int32) >> BITS * INDEX & (1 << BITS) - 1
    if KIND == "int4" or KIND == "int8":
        values = codes.to(tl.float32) + excess(KIND, BFLOAT)
    else:
        MANTISSA: tl.constexpr = 1 if KIND == "fp4" else 3
        bits = codes >> BITS - 1 << 31 | (codes & (1 << BITS - 1) - 1) << 23 - MANTISSA
        values = bits.to(tl.float32, bitcast=True) * (1.0 if BFLOAT else 2.0**112)
    return values.to(tl.bfloat16 if BFLOAT else tl.float16)


@interpreted_as(_plain_decode)
@triton.jit
def decode(words: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr, BFLOAT: tl.constexpr) -> tl.tensor:
    """Code number INDEX of each 16-bit word. It is exact but for the `excess` or the `shortfall`."""
    PTX: tl.constexpr = assembly(KIND, BFLOAT, INDEX)
    return tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.bfloat16 if BFLOAT else tl.float16, is_pure=True, pack=2)


@triton.jit
def zero_values(word: tl.tensor, F: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """The zero points in the low half of an int32, with the excess that the codes have."""
    values: tl.tuple = ()
    if F.kind == "int8":
        for INDEX in tl.static_range(2):
            values += (((word >> 8 * INDEX & 255).to(tl.float32) + excess("int8", dtype != tl.float16)).to(dtype),)
    else:
        for INDEX in tl.static_range(4):
            if dtype == tl.float16:
                values += (_low_half(word >> 4 * INDEX << 4 & 0xF0 | 0x5400, tl.float16),)
            else:
                values += (_low_half(word >> 4 * INDEX & 15 | 0x4300, tl.bfloat16).to(dtype),)
    return values


@triton.jit
def scale_values(words: tl.tuple, F: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """The scales in some int32, times their gain. Each kind is in a dtype that holds it exactly."""
    BFLOAT: tl.constexpr = dtype != tl.float16
    values: tl.tuple = ()
    if F.scale_kind == "float32":
        values = [word.to(tl.float32, bitcast=True) * scale_gain(F, BFLOAT) for word in words]
    elif F.scale_bits == 16:
        STORED: tl.constexpr = tl.float16 if F.scale_kind == "float16" else tl.bfloat16
        for INDEX in tl.static_range(len(words)):
            values += (_low_half(words[INDEX], STORED), _low_half(words[INDEX] >> 16, STORED))
    else:
        even, odd = _widen(words[0], F, BFLOAT), _widen(words[0] >> 8, F, BFLOAT)
        values = [_low_half(pair, tl.bfloat16) for pair in (even, odd, even >> 16, odd >> 16)]
    return values


@triton.constexpr_function
def _widening(format: Format, bfloat: bool) -> tuple[int, int]:
    one, mantissa = BYTE_SCALES[format.scale_kind or ""]
    return 1 << 7 - mantissa, (127 - one + shortfall(format.kind, bfloat) << 7) * 0x10001


@triton.jit
def _widen(word: tl.tensor, F: tl.constexpr, BFLOAT: tl.constexpr) -> tl.tensor:
    """Scales of one byte, from the low byte of each half, as a pair of bfloat16."""
    STEPS: tl.constexpr = _widening(F, BFLOAT)
    return (word & 0x00FF00FF) * STEPS[0] + STEPS[1]


@triton.jit
def _low_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return word.to(tl.int16).to(dtype, bitcast=True)
