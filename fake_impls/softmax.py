"""Softmax along one dimension."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, Checks, empty
from opweld.fake_impls.conventions import NUMBERS, check_dimension


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax along `dim`, of any length, as a new contiguous tensor. Given a `dtype`, `input` is cast to it first."""
    checks = Checks("softmax", input.device)
    checks.tensor("input", input, FLOATS if dtype is None else NUMBERS)
    checks.dtype("dtype", dtype)
    check_dimension(checks, "dim", dim, input)
    return empty(input, dtype=dtype)


def softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    """Gradient of softmax for its input, from its output."""
    checks = Checks("softmax_backward", grad.device)
    checks.tensor("output", output)
    checks.tensor("grad", grad, shape=output.shape)
    check_dimension(checks, "dim", dim, output)
    return empty(output)
