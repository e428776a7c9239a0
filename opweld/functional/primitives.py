"""Drop-in forms of torch's own primitives, and of torchvision's `nms`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.custom_ops.primitives.elementwise import ops as activations
from opweld.custom_ops.primitives.embedding.reference import in_range_or_past
from opweld.custom_ops.primitives.nms.ops import nms as _nms
from opweld.fake_impls import elementwise, reduction
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.embedding import check_lookup
from opweld.fake_impls.nms import nms_padded as _nms_padded
from opweld.fake_impls.softmax import softmax as _softmax
from opweld.functional.wrapping import wrap_op

_ops = torch.ops.opweld

relu = wrap_op(activations.relu)
gelu = wrap_op(activations.gelu)
silu = wrap_op(activations.silu)
swish = wrap_op(activations.swish)
sigmoid = wrap_op(activations.sigmoid)
transpose = wrap_op(elementwise.transpose)
dot = wrap_op(reduction.dot)
softmax = wrap_op(_softmax)
nms = wrap_op(_nms)
nms_padded = wrap_op(_nms_padded)


def add(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """`input + alpha * other`, with the broadcasting and type promotion of `torch.add`, as a new contiguous tensor.

    `torch.ops.opweld.add` takes only two tensors on one device.
    """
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
    """The sum over `dim`, or over all dimensions, as `torch.sum`, and for FP8 too.

    Floats are added in float32, and FP8 gives float32 on every supported GPU. Integers and booleans give an exact
    int64. The order of the additions depends only on shapes, strides and alignment.

    Args:
        input: Of any real dtype.
        dim, keepdim: As in torch. `torch.ops.opweld.sum` takes `dim` only as a list.
        dtype: Only the result is rounded to it. It cannot be an integer type for a floating-point input.
    """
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
    """The rows of `weight` that `input` names, as `torch.nn.functional.embedding`, with a deterministic gradient.

    Args:
        input: Indices, of any shape. One that is out of range or negative gives zeros, and no gradient.
        weight: [rows, D], for up to 2^30 rows.
        padding_idx, scale_grad_by_freq: As in torch.
        max_norm, norm_type: As in torch, but with a pass over the whole table. `torch.ops.opweld.embedding` lacks them.
        sparse: Must be False.
    """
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
