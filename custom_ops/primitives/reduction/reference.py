"""Sums and dot products in plain torch. Only the result is rounded to `dtype`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.reduction import default_dtype


def sum(
    input: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return _widened(input, dtype).sum(tuple(dim or ()), keepdim).to(dtype or default_dtype(input))


def dot(input: Tensor, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return (_widened(input, dtype) * _widened(tensor, dtype)).sum().to(dtype or default_dtype(input))


def _widened(terms: Tensor, dtype: torch.dtype | None) -> Tensor:
    if torch.float64 in (terms.dtype, dtype):
        return terms.double()
    return terms.float() if terms.is_floating_point() else terms.long()
