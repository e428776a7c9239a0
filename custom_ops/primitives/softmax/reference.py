"""Softmax in plain torch."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(input, dim, dtype)


def softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    wide = output.to(accumulator_dtype(output))
    return (wide * (grad - (wide * grad).sum(dim, keepdim=True))).to(output.dtype)
