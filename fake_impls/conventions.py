"""torch's conventions for dtypes and dimensions, for the ops that stand in for its own."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, Checks

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NUMBERS = (*FLOATS, *INTEGERS, torch.bool)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_dimension(checks: Checks, name: str, dim: int, tensor: Tensor) -> None:
    """Negative dimensions count from the end, and a scalar passes for a vector."""
    rank = max(tensor.dim(), 1)
    checks.between(name, dim, -rank, rank - 1)


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    """None if the two do not broadcast."""
    shape = []
    for size, other_size in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        if size != other_size and size != 1 and other_size != 1:
            return None
        shape.append(other_size if size == 1 else size)
    return shape[::-1]
