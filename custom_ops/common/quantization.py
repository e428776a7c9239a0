"""Rounding activations to 8 bits, in whichever kernel has made them.

A scale that is a power of two loses nothing in a floating-point format, and changes no rounding above the subnormals.
So a row has the same values whether it is scaled whole or by blocks, and each kernel may do what suits its tiles.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from opweld.custom_ops.common.fp8 import encode_e4m3
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as
from opweld.fake_impls.quantize import SCALE_BLOCK, SMALLEST_SCALE, has_powers_of_two, is_by_blocks

_SCALE_BLOCK, _SMALLEST_SCALE = tl.constexpr(SCALE_BLOCK), tl.constexpr(SMALLEST_SCALE)
_ABSORBER = tl.constexpr(1.5 * 2**23)


@dataclass(frozen=True)
class Quantization:
    """A kernel's constant, for one of the formats of `quantize_rows`."""

    integers: bool
    powers_of_two: bool
    by_blocks: bool
    converts: bool
    """Whether the GPU has an instruction for e4m3."""

    @staticmethod
    def of(format: str, gpu: DeviceInfo) -> "Quantization":
        return Quantization(format == "int8", has_powers_of_two(format), is_by_blocks(format), gpu.has_fp8)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers, among which NaN is the largest. A maximum of floats would drop it."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales_for(peaks: tl.tensor, static_scale: tl.tensor, Q: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For the largest `magnitudes`: the scales, which are NaN if those are not finite, and their reciprocals."""
    if static_scale is None and Q.powers_of_two:
        # 448 is 1.75 * 2^8, so a larger mantissa than that carries into the exponent.
        exponents = tl.maximum((peaks + 0x1FFFFF >> 23) - 8, 1)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
        reciprocals = (254 - exponents << 23).to(tl.float32, bitcast=True)
    else:
        scales = static_scale
        if static_scale is None:
            scales = tl.div_rn(peaks.to(tl.float32, bitcast=True), 127.0 if Q.integers else 448.0)
        scales = tl.maximum(scales, _SMALLEST_SCALE)
        reciprocals = tl.div_rn(1.0, scales)
    return tl.where(peaks < 0x7F800000, scales, float("nan")), reciprocals


@triton.jit
def _e4m3_by_bits(values: tl.tensor) -> tl.tensor:
    return encode_e4m3(tl.clamp(values, -448.0, 448.0)).to(tl.int8)


@interpreted_as(_e4m3_by_bits)
@triton.jit
def _e4m3_by_instruction(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float8e4nv).to(tl.int8, bitcast=True)


@triton.jit
def encode(values: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """The nearest codes to values that have been scaled, as int8. Ties go to even, and excess saturates."""
    if Q.integers:
        codes = ((tl.clamp(values, -127.0, 127.0) + _ABSORBER) - _ABSORBER).to(tl.int32).to(tl.int8)
    elif Q.converts:
        codes = _e4m3_by_instruction(values)
    else:
        codes = _e4m3_by_bits(values)
    return codes


@triton.jit
def store_quantized(
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    values: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    mask_m: tl.tensor,
    N: tl.tensor,
    start_n: tl.tensor,
    Q: tl.constexpr,
) -> None:
    """A tile of whole rows, or of whole blocks from `start_n` on, into contiguous codes and scales."""
    BLOCKS: tl.constexpr = max(values.shape[1] // _SCALE_BLOCK, 1) if Q.by_blocks else 1
    values, offs_m = tl.where(offs_n < N, values.to(tl.float32), 0.0), offs_m.to(tl.int64)
    count = tl.cdiv(N, _SCALE_BLOCK) if Q.by_blocks else 1
    scales += offs_m * count + start_n // _SCALE_BLOCK
    if BLOCKS == 1:
        factors, reciprocals = scales_for(tl.max(magnitudes(values), 1, keep_dims=True), static_scale, Q)
        tl.store(scales, factors, mask_m)
        values *= reciprocals
    else:
        blocks, offs_b = values.reshape(values.shape[0], BLOCKS, _SCALE_BLOCK), tl.arange(0, BLOCKS)[None, :]
        factors, reciprocals = scales_for(tl.max(magnitudes(blocks), 2), None, Q)
        tl.store(scales + offs_b, factors, mask_m & (start_n // _SCALE_BLOCK + offs_b < count))
        values = (blocks * reciprocals[:, :, None]).reshape(values.shape)
    tl.store(codes.to(tl.pointer_type(tl.int8)) + offs_m * N + offs_n, encode(values, Q), mask_m & (offs_n < N))
