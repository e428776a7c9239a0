"""Sums and dot products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, Checks, empty
from opweld.fake_impls.conventions import FP8, INTEGERS, NUMBERS, check_dimension


def sum(
    input: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """The sum over the dimensions in `dim`, or over all. FP8 gives float32, and integers give int64."""
    checks = Checks("sum", input.device)
    checks.tensor("input", input, (*NUMBERS, *FP8))
    for each in dim or ():
        check_dimension(checks, "dim", each, input)
    if dim and len({each % max(input.dim(), 1) for each in dim}) < len(dim):
        raise checks.refuse("dim", list(dim), "a list of distinct dimensions")
    return empty(input, summed_shape(input.shape, dim, keepdim), _checked_dtype(checks, input, dtype))


def dot(input: Tensor, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The dot product of two vectors, as `torch.dot`, and for FP8 and int8 too.

    Floats are added in float32, and FP8 gives float32. int8 gives an exact int64. The order of the additions depends
    only on the length, strides and alignment.

    Args:
        input, tensor: Of one length and dtype, or one of each FP8 format.
        dtype: Only the result is rounded to it. It cannot be an integer type for floating-point inputs.
    """
    checks = Checks("dot", input.device)
    checks.tensor("input", input, (*FLOATS, *FP8, torch.int8), ("length",))
    checks.tensor("tensor", tensor, FP8 if input.dtype in FP8 else (input.dtype,), input.shape)
    return empty(input, (), _checked_dtype(checks, input, dtype))


def summed_shape(shape: Sequence[int], dim: Sequence[int] | None, keepdim: bool) -> list[int]:
    """As in torch, an empty `dim` names every dimension."""
    summed = [not dim or index in dim or index - len(shape) in dim for index in range(len(shape))]
    return [1 if is_summed else size for size, is_summed in zip(shape, summed, strict=True) if keepdim or not is_summed]


def default_dtype(input: Tensor) -> torch.dtype:
    if not input.dtype.is_floating_point:
        return torch.int64
    return torch.float32 if input.dtype in FP8 else input.dtype


def _checked_dtype(checks: Checks, input: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    checks.dtype("dtype", dtype, FLOATS if input.dtype.is_floating_point else (*FLOATS, *INTEGERS))
    return dtype or default_dtype(input)
