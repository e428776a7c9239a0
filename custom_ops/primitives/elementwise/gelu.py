"""GELU's exact form, `x * P(normal < x)`, in few enough instructions that memory remains the bound.

`erf` picks between two polynomials for each value, which takes more instructions than all the rest of the kernel. The
logarithm of the normal distribution's tail is nearly a parabola, so one polynomial serves everywhere.
"""

import math

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import LOG2_E

# Of log2 P(normal > a), highest power first: a minimax fit on [0, 6] that is within 1e-7 of the probability. It falls
# without end from there.
_LOG2_TAIL = tl.constexpr(
    (
        -1.58791522e-06,
        2.5264846e-05,
        -1.23559425e-04,
        -2.75911123e-04,
        7.22636096e-03,
        -5.25938943e-02,
        -0.459181786,
        -1.15110743,
        -1.0,
    )
)
_LOG2_PEAK_DENSITY = tl.constexpr(-0.5 * math.log2(2 * math.pi))


@triton.jit
def gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope."""
    exponent = _LOG2_TAIL[0]
    for term in tl.static_range(1, 9):
        exponent = exponent * tl.abs(x) + _LOG2_TAIL[term]
    tail = tl.exp2(exponent)
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * tl.exp2(x * x * (-0.5 * LOG2_E) + _LOG2_PEAK_DENSITY)
