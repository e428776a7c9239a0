"""The norms in plain torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    normed = standardize(x, 1, eps, center=False)
    if round_before_weight:
        normed = normed.to(x.dtype).to(normed.dtype)
    return affine(normed, weight, None, weight_offset).to(out_dtype or x.dtype)


def input_norm(x: Tensor, weight: Tensor | None, eps: float | None, weight_offset: float) -> Tensor:
    """The RMS norm that another op applies to its input, if it is given an `eps`."""
    return x if eps is None else rms_norm(x, weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, weight_offset, round_before_weight, out_dtype), total


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    normed = standardize(x, len(normalized_shape), eps, center=True)
    return affine(normed, weight, bias, 0.0).to(out_dtype or x.dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return layer_norm(total, normalized_shape, weight, bias, eps, out_dtype), total


def norm_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    center: bool,
) -> tuple[Tensor | None, ...]:
    def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return affine(standardize(x, len(normalized_shape), eps, center), weight, bias, weight_offset), x

    return reference_gradients(forward, (x, weight, bias), (grad, grad_sum))


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str = "silu",
    round_before_weight: bool = False,
) -> Tensor:
    wide = accumulator_dtype(x)
    activated = F.silu(gate.to(wide)) if activation == "silu" else gate.to(wide).sigmoid()
    return (rms_norm(x, weight, eps, 0.0, round_before_weight, wide) * activated).to(x.dtype)


def gated_rms_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str
) -> tuple[Tensor | None, ...]:
    return reference_gradients(
        lambda x, gate, weight: gated_rms_norm(x, gate, weight, eps, activation), (x, gate, weight), (grad,)
    )


def modulated_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    center: bool = True,
    scale_offset: float = 1.0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    normed = affine(standardize(x, 1, eps, center), weight, bias, 0.0)
    return affine(normed, scale, shift, scale_offset).to(out_dtype or x.dtype)


def add_modulated_norm(
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    center: bool = True,
    scale_offset: float = 1.0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    update = x if gate is None else x.to(accumulator_dtype(x)) * gate
    total = (residual + update).to(torch.promote_types(x.dtype, residual.dtype))
    return modulated_norm(total, scale, shift, eps, center, scale_offset, weight, bias, out_dtype), total


def standardize(x: Tensor, trailing: int, eps: float, center: bool) -> Tensor:
    dims = tuple(range(-trailing, 0))
    x = x.to(accumulator_dtype(x))
    if center:
        x = x - x.mean(dims, keepdim=True)
    return x * torch.rsqrt(x.square().mean(dims, keepdim=True) + eps)


def affine(normed: Tensor, weight: Tensor | None, bias: Tensor | None, weight_offset: float) -> Tensor:
    if weight is not None:
        normed = normed * (weight.to(accumulator_dtype(weight)) + weight_offset)
    return normed if bias is None else normed + bias
