"""A matrix product on cuBLAS whose result is not rounded to 16 bits."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype


def unrounded_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A row for each token. For results that go on into a softmax or a longer sum, where a rounding would grow."""
    rows, wide = x.flatten(0, -2), accumulator_dtype(x)
    if not x.is_cpu and x.dtype != wide and x.numel():
        return torch.mm(rows, weight.T, out_dtype=wide)
    with torch.autocast(x.device.type, enabled=False):
        return rows.to(wide) @ weight.T.to(wide)
