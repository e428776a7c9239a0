"""The L2 norm of queries and keys, ahead of the chunked kernels, for float16.

Those kernels divide the other operand of a product by the lengths. float16 has no range to spare for that: long vectors
would make the operand subnormal, and short ones would make it overflow.
"""

import torch
from torch import Tensor

from opweld.custom_ops.layers.norm import launchers as norm
from opweld.custom_ops.linear_attention.delta.reference import L2_EPS
from opweld.fake_impls.checks import empty


def is_needed(x: Tensor, use_l2norm: bool) -> bool:
    return use_l2norm and x.dtype == torch.float16


def ahead_if_needed(q: Tensor, k: Tensor, use_l2norm: bool) -> tuple[Tensor, Tensor, bool]:
    """The queries and keys for the chunked kernels, and whether those are still to normalise them."""
    return (forward(q), forward(k), False) if is_needed(k, use_l2norm) else (q, k, use_l2norm)


def forward(x: Tensor) -> Tensor:
    y = empty(x)
    norm.rms_norm(y, x, *_as_rms_norm(x), False, None)
    return y


def backward(grad_x: Tensor, grad_y: Tensor, x: Tensor) -> None:
    weight, eps, offset = _as_rms_norm(x)
    norm.norm_backward((grad_x, empty(weight), None), grad_y, None, x, weight.shape, weight, None, eps, offset, False)


def _as_rms_norm(x: Tensor) -> tuple[Tensor, float, float]:
    """The weight, eps and offset that turn a root of the mean square into a length."""
    size = x.shape[-1]
    return x.new_full((size,), size**-0.5, dtype=torch.float32), L2_EPS / size, 0.0
