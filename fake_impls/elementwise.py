"""Addition, the activations and the transposing copy."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, Checks, empty
from opweld.fake_impls.conventions import FP8, INTEGERS, NUMBERS, broadcast_shape, check_dimension

FUNCTIONS = ("relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid")
QUICK_GELU_SCALE = 1.702


def add(input: Tensor, other: Tensor, alpha: float = 1.0) -> Tensor:
    """`input + alpha * other`, with torch's broadcasting and type promotion."""
    checks = Checks("add", input.device)
    checks.tensor("input", input, NUMBERS)
    checks.tensor("other", other, NUMBERS)
    dtype = input.dtype if input.dtype == other.dtype else torch.result_type(input, other)
    if not dtype.is_floating_point and isinstance(alpha, float) and not alpha.is_integer():
        raise checks.refuse("alpha", alpha, f"a whole number for a sum in {dtype}")
    if (shape := broadcast_shape(input.shape, other.shape)) is None:
        raise checks.refuse("other", f"of shape {list(other.shape)}", f"broadcastable with {list(input.shape)}")
    return empty(input, shape, dtype)


def activation(input: Tensor, function: str) -> Tensor:
    """`function` of each element: "relu", "gelu", "gelu_tanh", "quick_gelu" (CLIP's), "silu" or "sigmoid"."""
    checks = Checks("activation", input.device)
    checks.choice("function", function, FUNCTIONS)
    checks.tensor("input", input, (*FLOATS, *INTEGERS) if function == "relu" else FLOATS)
    return empty(input)


def activation_backward(grad: Tensor, input: Tensor, function: str) -> Tensor:
    """Gradient of activation for its input."""
    checks = Checks("activation_backward", grad.device)
    checks.choice("function", function, FUNCTIONS)
    checks.tensor("input", input)
    checks.tensor("grad", grad, shape=input.shape)
    return empty(input)


def transpose(input: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    """A copy with two dimensions swapped, as `input.transpose(dim0, dim1).contiguous()`, for any real dtype."""
    checks = Checks("transpose", input.device)
    checks.tensor("input", input, (*NUMBERS, *FP8))
    check_dimension(checks, "dim0", dim0, input)
    check_dimension(checks, "dim1", dim1, input)
    shape = list(input.shape)
    if shape:
        shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    return empty(input, shape)
