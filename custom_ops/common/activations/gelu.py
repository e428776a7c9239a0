"""GELU is `x * cdf(x)`. Here are the distributions of its exact form and of its tanh form."""

import math

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.sigmoid import sigmoid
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
# (1 + tanh(y)) / 2 is sigmoid(2y), so the tanh form is a sigmoid of this cubic.
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
# Below this, torch's 1 + tanh(y) is exactly 0. Ours must be too, to make NaN of an infinite factor as torch does.
_MIN_CUBIC = tl.constexpr(-24.0)


@triton.jit
def gelu_cdf(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The distribution function of "gelu" or "gelu_tanh", and its density.

    `erf` picks between two polynomials for each value, which takes more instructions than all the rest of a pointwise
    kernel. The logarithm of the normal distribution's tail is nearly a parabola, so one polynomial serves everywhere.
    """
    if ACTIVATION == "gelu":
        exponent = _LOG2_TAIL[0]
        for term in tl.static_range(1, 9):
            exponent = exponent * tl.abs(x) + _LOG2_TAIL[term]
        tail = tl.exp2(exponent)
        cdf = tl.where(x < 0, tail, 1 - tail)
        pdf = tl.exp2(x * x * (-0.5 * LOG2_E) + _LOG2_PEAK_DENSITY)
    else:
        cubic = x * (GELU_LINEAR + GELU_CUBIC * x * x)
        cdf = tl.where(cubic < _MIN_CUBIC, 0.0, sigmoid(cubic, FAST=True)[0])
        # Near 1, `1 - cdf` has few bits left, and the cubic's slope is steep. So take the slope in the lower tail.
        pdf = sigmoid(-tl.abs(cubic), FAST=False)[1] * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)
    return cdf, pdf
