"""FP8 e4m3 to and from wider floats by bit operations, since GPUs before sm_89 have no conversion.

A code whose bits are moved to where a wider float's exponent meets its mantissa is that float, subnormals included,
but too small by the difference between the exponents' biases: 2^8 in float16, and 2^120 in bfloat16 and float32.

`decode_e4m3` takes codes one by one, in any layout. `widen_pair_ptx` takes two in three instructions, for inner loops
that would otherwise fall behind memory.
"""

import triton
import triton.language as tl

_FLOAT32_REBIAS, _FLOAT32_SHIFT = tl.constexpr(2.0**120), tl.constexpr(20)


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """The codes, as int32, that are nearest to float32 values of at most 448 in magnitude. Ties go to even."""
    # Adding a power of two that is 2^20 times as large rounds to e4m3's three bits. Its subnormals start at 2^-6.
    magnitude = tl.abs(x)
    exponent = tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    absorber = (exponent + (_FLOAT32_SHIFT << 23)).to(tl.float32, bitcast=True)
    rebiased = ((magnitude + absorber) - absorber) * (1 / _FLOAT32_REBIAS)
    return rebiased.to(tl.int32, bitcast=True) >> _FLOAT32_SHIFT | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)


@triton.jit
def decode_e4m3(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The low byte of each integer, exactly, in float16 or float32. The codes of NaN give 480 with their sign."""
    bits = codes.to(tl.int8).to(tl.int16) << 7 & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(dtype) * 256


@triton.jit
def decode_e4m3_or_nan(codes: tl.tensor) -> tl.tensor:
    """In float32, for tensors that may hold NaN. The quantised formats keep it in their scales, and save the test."""
    return tl.where(codes & 0x7F == 0x7F, float("nan"), decode_e4m3(codes, tl.float32))


@triton.constexpr_function
def widen_pair_ptx(target: str, word: str, low: int, high: int, bfloat: bool) -> str:
    """PTX that moves the bytes `low` and `high` of `word` into a pair of 16-bit floats. It overwrites register `a`.

    They are left too small, so that the caller can fold `rebias_pair` into a scale.
    """
    selector = (8 | high) << 12 | high << 8 | (8 | low) << 4 | low  # With 8 added, prmt repeats the byte's sign.
    shift, kept = (4, 0x87F0) if bfloat else (7, 0xBF80)
    return f"prmt.b32 a, {word}, 0, {selector:#x}; shl.b32 a, a, {shift}; and.b32 {target}, a, {kept * 0x10001:#x}"


@triton.constexpr_function
def rebias_pair(bfloat: bool) -> str:
    """The factor that `widen_pair_ptx` leaves out, twice in a PTX literal."""
    return "0x7b807b80" if bfloat else "0x5c005c00"
