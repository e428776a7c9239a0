"""The activations by name, for the elementwise kernel and for the epilogues of products."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.sigmoid import activated
from opweld.custom_ops.layers.glu.gating import gated, gated_gradients
from opweld.custom_ops.primitives.elementwise.gelu import gelu


@triton.jit
def with_activation(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION is None:
        result = x
    elif FUNCTION == "relu":
        result = tl.where((x if x.dtype.is_int() else x.to(tl.float32)) < 0, 0, x)  # Unlike a maximum, this keeps NaN.
    elif FUNCTION == "gelu":
        result = gelu(x.to(tl.float32))[0]
    elif FUNCTION == "gelu_tanh":  # As the gate of a constant 1.
        result = gated(x.to(tl.float32), 1.0, 1.0, None, 0.0, FUNCTION)
    else:
        result = activated(x.to(tl.float32), FUNCTION)[0]
    return result


@triton.jit
def activation_gradient(grad: tl.tensor, x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        result = tl.where(x <= 0, 0.0, grad)
    elif FUNCTION == "gelu":
        result = grad * gelu(x)[1]
    elif FUNCTION == "gelu_tanh":
        result = gated_gradients(grad, x, 1.0, 1.0, None, 0.0, FUNCTION)[0]
    else:
        result = grad * activated(x, FUNCTION)[1]
    return result
