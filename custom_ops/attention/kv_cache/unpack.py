"""From packed codes to 16-bit floats, two at a time.

An H200's memory delivers a code in the time of six or seven instructions, and the one that converts an integer to a
float takes the time of eight. So a code's bits are put in the mantissa of a constant, which is then subtracted.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.fp8 import decode_e4m3, rebias_pair, widen_pair_ptx
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

# Truth tables of lop3.
_AND_OR, _AND_XOR = "0xEA", "0x6A"


@triton.constexpr_function
def assembly(kind: str, bfloat: bool, index: int) -> str:
    """PTX that turns code `index` of each of the two words in $1 into its exact value in $0, but see `raw_fp8`."""
    # sm_80 has no bfloat16 addition or multiplication but this one.
    fma, one = ("fma.rn.bf16x2", 0x3F80) if bfloat else ("fma.rn.f16x2", 0x3C00)
    if kind == "fp8" and bfloat:
        return f"{{ .reg .b32 a; {widen_pair_ptx('$0', '$1', index, index + 2, bfloat)}; }}"
    if kind == "fp8":
        steps = [
            widen_pair_ptx("a", "$1", index, index + 2, bfloat),
            f"mov.b32 b, {rebias_pair(bfloat)}",
            "mov.b32 c, 0x80008000",
        ]
    elif kind == "int8" and bfloat:
        # The mantissa holds only seven bits, which give 128 + those. The sign bit turns the -128 beside it into -256.
        steps = [
            f"shr.b32 c, $1, {8 * index}",
            f"lop3.b32 a, c, 0x007F007F, 0x43004300, {_AND_OR}",
            f"lop3.b32 c, c, 0x00800080, 0xC300C300, {_AND_OR}",
            f"mov.b32 b, {one * 0x10001:#x}",
        ]
    else:
        # From 128 in bfloat16 and 1024 in float16, floats are one apart. Flipping its sign bit makes a code unsigned.
        bits = 8 if kind == "int8" else 4
        zero = (0x4300 if bfloat else 0x6400) | 1 << bits - 1
        steps = [
            f"shr.b32 a, $1, {bits * index}",
            f"lop3.b32 a, a, {(2**bits - 1) * 0x10001:#x}, {zero * 0x10001:#x}, {_AND_XOR}",
            f"mov.b32 b, {one * 0x10001:#x}",
            f"mov.b32 c, {(zero | 0x8000) * 0x10001:#x}",
        ]
    return f"{{ .reg .b32 a, b, c; {'; '.join(steps)}; {fma} $0, a, b, c; }}"


@triton.jit
def _plain_unpack(words: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr, BFLOAT: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = 4 if KIND == "int4" else 8
    codes = words.to(tl.int32) << (32 - BITS * (INDEX + 1)) >> (32 - BITS)
    if KIND == "fp8" and BFLOAT:
        values = (codes << 4 & 0x87F0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        values = decode_e4m3(codes, tl.float32) if KIND == "fp8" else codes.to(tl.float32)
    return values


@interpreted_as(_plain_unpack)
@triton.jit
def _unpack(words: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr, BFLOAT: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = assembly(KIND, BFLOAT, INDEX)
    return tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.bfloat16 if BFLOAT else tl.float16, is_pure=True, pack=2)


@triton.jit
def raw_fp8(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Code number INDEX of each word in bfloat16, 2^120 times too small. That takes half the instructions."""
    return _unpack(words, INDEX, "fp8", True)


@triton.jit
def decode(
    words: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    INDEX: tl.constexpr,
    KIND: tl.constexpr,
    WHOLE_SCALE: tl.constexpr,
) -> tl.tensor:
    """Code number INDEX of each 16-bit word, counted from its low bits, times its scale.

    bfloat16 holds 8 of a scale's 11 bits. For a value that is one more rounding. In a key it would shift a whole group
    of products the same way, so WHOLE_SCALE spends an instruction on the other three.
    """
    codes, rounded = _unpack(words, INDEX, KIND, dtype == tl.bfloat16), scales.to(dtype)
    if WHOLE_SCALE and dtype == tl.bfloat16:
        rest = (scales.to(tl.float32) - rounded.to(tl.float32)).to(dtype)
        values = tl.fma(codes, rounded.to(codes.dtype), codes * rest)
    else:
        values = codes * rounded
    return values.to(dtype)
