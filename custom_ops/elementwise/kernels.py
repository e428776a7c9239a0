"""One kernel for every elementwise function, the transposing copy among them.

Such work is bound by memory, so all that matters is that accesses are wide and coalesced. Triton compiles a stride of 1
as a constant and notes which sizes and addresses are multiples of 16. From that it gives each thread 128-bit accesses
along each tensor's contiguous axis. Where the input's axis is not the output's, the tile changes hands between threads
through shared memory, in a pattern free of bank conflicts. That is all there is to a transpose.
"""

import triton
import triton.language as tl

from opweld.custom_ops.elementwise.gelu import gelu
from opweld.custom_ops.glu.gating import gated, gated_gradients
from opweld.custom_ops.runtime.activation import activated
from opweld.custom_ops.runtime.matrices import address, locate_tile


@triton.jit
def _promoted(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An operand of a sum in DTYPE, widened to what torch adds in."""
    if values.dtype.is_int():
        values = values.to(DTYPE)
    return values.to(tl.float32 if DTYPE.is_floating() else tl.int64 if DTYPE.is_int64() else tl.int32)


@triton.jit
def _activation(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        result = tl.where((x if x.dtype.is_int() else x.to(tl.float32)) < 0, 0, x)  # Unlike a maximum, this keeps NaN.
    elif FUNCTION == "gelu":
        result = gelu(x.to(tl.float32))[0]
    elif FUNCTION == "gelu_tanh":  # As the gate of a constant 1.
        result = gated(x.to(tl.float32), 1.0, 1.0, None, 0.0, FUNCTION)
    else:
        result = activated(x.to(tl.float32), FUNCTION)[0]
    return result


@triton.jit
def _activation_gradient(grad: tl.tensor, x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        result = tl.where(x <= 0, 0.0, grad)
    elif FUNCTION == "gelu":
        result = grad * gelu(x)[1]
    elif FUNCTION == "gelu_tanh":
        result = gated_gradients(grad, x, 1.0, 1.0, None, 0.0, FUNCTION)[0]
    else:
        result = grad * activated(x, FUNCTION)[1]
    return result


@triton.jit
def elementwise(
    out: tl.tuple,
    x: tl.tuple,
    other: tl.tuple,
    sizes: tl.tuple,
    alpha: tl.tensor,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """FUNCTION is "copy", "add" or an activation. Beside an activation, `other` is a gradient to carry back."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    matrix, rows, columns, inside = locate_tile(sizes, ROWS, COLUMNS)
    values = tl.load(address(x, sizes, matrix, rows, columns), inside)
    if other is not None:
        others = tl.load(address(other, sizes, matrix, rows, columns), inside)

    if FUNCTION == "copy":
        result = values
    elif FUNCTION == "add":
        result = _promoted(values, DTYPE) + alpha * _promoted(others, DTYPE)
    elif other is None:
        result = _activation(values, FUNCTION)
    else:
        result = _activation_gradient(others.to(tl.float32), values.to(tl.float32), FUNCTION)
    tl.store(address(out, sizes, matrix, rows, columns), result.to(DTYPE), inside)
