"""One kernel for every elementwise function, the transposing copy among them.

Such work is bound by memory, so all that matters is that accesses are wide and coalesced. Triton compiles a stride of 1
as a constant and notes which sizes and addresses are multiples of 16. From that it gives each thread 128-bit accesses
along each tensor's contiguous axis. Where the input's axis is not the output's, the tile changes hands between threads
through shared memory, in a pattern free of bank conflicts. That is all there is to a transpose.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import activation_gradient, with_activation
from opweld.custom_ops.common.matrices import address, locate_tile


@triton.jit
def _promoted(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An operand of a sum in DTYPE, widened to what torch adds in."""
    if values.dtype.is_int():
        values = values.to(DTYPE)
    return values.to(tl.float32 if DTYPE.is_floating() else tl.int64 if DTYPE.is_int64() else tl.int32)


@triton.jit
def elementwise(
    out: tl.tuple,
    x: tl.tuple,
    other: tl.tuple,
    sizes: tl.tuple,
    alpha: tl.tensor,
    FUNCTION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """FUNCTION is "copy", "add" or an activation. Beside an activation, `other` is a gradient to carry back."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    matrix, offs_m, offs_n, mask = locate_tile(sizes, BLOCK_M, BLOCK_N)
    values = tl.load(address(x, sizes, matrix, offs_m, offs_n), mask)
    if other is not None:
        others = tl.load(address(other, sizes, matrix, offs_m, offs_n), mask)

    if FUNCTION == "copy":
        result = values
    elif FUNCTION == "add":
        result = _promoted(values, DTYPE) + alpha * _promoted(others, DTYPE)
    elif other is None:
        result = with_activation(values, FUNCTION)
    else:
        result = activation_gradient(others.to(tl.float32), values.to(tl.float32), FUNCTION)
    tl.store(address(out, sizes, matrix, offs_m, offs_n), result.to(DTYPE), mask)
