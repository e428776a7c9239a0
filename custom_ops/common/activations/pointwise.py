"""The activations by name: "relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid", or None for the identity."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.gelu import gelu_cdf
from opweld.custom_ops.common.activations.sigmoid import sigmoid
from opweld.fake_impls.elementwise import QUICK_GELU_SCALE

_QUICK_GELU_SCALE = tl.constexpr(QUICK_GELU_SCALE)


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of any activation but "relu", on a float32 tile. The compiler drops whichever is not used."""
    if ACTIVATION is None:
        value, slope = x, 1.0
    elif ACTIVATION == "sigmoid":
        value, slope = sigmoid(x, FAST=True)
    elif ACTIVATION == "quick_gelu":
        cdf, pdf = sigmoid(_QUICK_GELU_SCALE * x, FAST=True)
        value, slope = x * cdf, cdf + x * (_QUICK_GELU_SCALE * pdf)
    else:
        cdf, pdf = sigmoid(x, FAST=True) if ACTIVATION == "silu" else gelu_cdf(x, ACTIVATION)
        value, slope = x * cdf, cdf + x * pdf
    return value, slope


@triton.jit
def with_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION is None:
        result = x
    elif ACTIVATION == "relu":
        result = tl.where((x if x.dtype.is_int() else x.to(tl.float32)) < 0, 0, x)  # Unlike a maximum, this keeps NaN.
    else:
        result = value_and_slope(x.to(tl.float32), ACTIVATION)[0]
    return result


@triton.jit
def activation_gradient(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return tl.where(x <= 0, 0.0, grad) if ACTIVATION == "relu" else grad * value_and_slope(x, ACTIVATION)[1]
