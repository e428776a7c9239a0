"""The elementwise ops in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.elementwise import QUICK_GELU_SCALE

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SCALE * x),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}


def add(input: Tensor, other: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.add(input, other, alpha=1 if alpha == 1 else alpha_in(torch.result_type(input, other), alpha))


def alpha_in(dtype: torch.dtype, alpha: float) -> float:
    """The schema makes a float of every `alpha`, but integers are added as integers."""
    return alpha if dtype.is_floating_point else int(alpha != 0 if dtype == torch.bool else alpha)


def activation(input: Tensor, function: str) -> Tensor:
    return _FUNCTIONS[function](input)


def activation_backward(grad: Tensor, input: Tensor, function: str) -> Tensor | None:
    return reference_gradients(_FUNCTIONS[function], (input,), (grad,))[0]


def transpose(input: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    return input.transpose(dim0, dim1).clone(memory_format=torch.contiguous_format)
