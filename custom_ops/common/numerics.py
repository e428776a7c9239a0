"""Constants and arithmetic that several kernels share."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
INFINITY = tl.constexpr(math.inf)


@triton.jit
def _plain_tanh(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    return (2 / (1 + tl.exp(-2 * x.to(tl.float64))) - 1).to(tl.float32)


@interpreted_as(_plain_tanh)
@triton.jit
def tanh(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    """APPROXIMATE is one instruction with a relative error of 2^-11: no more than a rounding to 16 bits."""
    if APPROXIMATE:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = libdevice.tanh(x)
    return result


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # log(1 + small), corrected for what the addition rounded away.
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * small / (rounded - 1))
    return tl.maximum(x, 0.0) + log1p
