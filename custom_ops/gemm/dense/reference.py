"""The matrix product in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.primitives.elementwise import reference as elementwise


def matmul(input: Tensor, other: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if bias is not None and other.dim() == 2:
        out = F.linear(input, other.T, bias)
    else:
        out = input @ other if bias is None else input @ other + bias
    return out if activation is None else elementwise.activation(out, activation)
