"""Drop-in forms of torch's own primitives, and of torchvision's `nms`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.custom_ops.primitives.embedding.reference import in_range_or_past
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.embedding import check_lookup

_ops = torch.ops.opweld

# These take the arguments of their schemas, by position or by keyword.
relu = _ops.relu
gelu = _ops.gelu
silu = _ops.silu
swish = _ops.swish
sigmoid = _ops.sigmoid
transpose = _ops.transpose
dot = _ops.dot
softmax = _ops.softmax
nms = _ops.nms
nms_padded = _ops.nms_padded


def add(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """As `torch.add`."""
    if isinstance(other, Tensor):
        return _ops.add(_beside(input, other), _beside(other, input), alpha)
    # A number changes the dtype only if it is of a higher kind, and is not rounded to 16 bits before it is added.
    if input.is_floating_point():
        return _ops.add(input, input.new_full((), other, dtype=accumulator_dtype(input)), alpha).to(input.dtype)
    number = torch.full((), other, device=input.device)
    is_higher = isinstance(other, float) or input.dtype == torch.bool
    return _ops.add(input, number if is_higher else number.to(input.dtype), alpha)


def sum(
    input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.sum`, and for FP8 too."""
    return _ops.sum(input, [dim] if isinstance(dim, int) else dim, keepdim, dtype)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """As `torch.nn.functional.embedding`, but that an index out of range gives zeros and gradients are never sparse."""
    if sparse:
        raise ValueError("opweld.embedding: sparse is True, but must be False")
    if max_norm is not None:
        checks = check_lookup(input, weight, padding_idx)
        checks.tensor("weight", weight)
        checks.not_negative("max_norm", max_norm)
        _limit_norms(weight.detach(), input, max_norm, norm_type)
    return _ops.embedding(input, weight, padding_idx, scale_grad_by_freq)


def _beside(operand: Tensor, other: Tensor) -> Tensor:
    """torch lets a scalar on the CPU join a tensor on any device."""
    return operand.to(other.device) if operand.dim() == 0 and operand.is_cpu else operand


def _limit_norms(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> None:
    """Shrinks the rows that `input` names, in place. Passing over the whole table needs no count from the device."""
    row_count = weight.shape[0]
    named = in_range_or_past(input.flatten(), row_count)
    is_named = weight.new_zeros(row_count + 1, dtype=torch.bool).index_fill(0, named, True)[:-1]
    norms = torch.linalg.vector_norm(weight, norm_type, dim=1, dtype=accumulator_dtype(weight))
    weight.mul_(torch.where(is_named & (norms > max_norm), max_norm / (norms + 1e-7), 1)[:, None])
