"""Registration and autograd of the norms."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.layers.norm import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import norm as fake

rms_norm = Op(fake.rms_norm, reference.rms_norm, launchers.rms_norm)
add_rms_norm = Op(fake.add_rms_norm, reference.add_rms_norm, launchers.add_rms_norm)
layer_norm = Op(fake.layer_norm, reference.layer_norm, launchers.layer_norm)
add_layer_norm = Op(fake.add_layer_norm, reference.add_layer_norm, launchers.add_layer_norm)
norm_backward = Op(fake.norm_backward, reference.norm_backward, launchers.norm_backward)
gated_rms_norm = Op(fake.gated_rms_norm, reference.gated_rms_norm, launchers.gated_rms_norm)
gated_rms_norm_backward = Op(
    fake.gated_rms_norm_backward, reference.gated_rms_norm_backward, launchers.gated_rms_norm_backward
)
modulated_norm = Op(fake.modulated_norm, reference.modulated_norm, launchers.modulated_norm)
add_modulated_norm = Op(fake.add_modulated_norm, reference.add_modulated_norm, launchers.add_modulated_norm)


@rms_norm.gradient(saves=("x", "weight"))
def _rms_norm_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return _gradients(call, grad, None, call.x, call.x.shape[-1:], None, call.weight_offset, center=False)


@add_rms_norm.gradient(saves=("sum", "weight"), outputs=("normed", "sum"))
def _add_rms_norm_gradient(call: SimpleNamespace, grad: Tensor | None, grad_sum: Tensor | None) -> dict[str, Tensor]:
    return _gradients(call, grad, grad_sum, call.sum, call.sum.shape[-1:], None, call.weight_offset, center=False)


@layer_norm.gradient(saves=("x", "weight", "bias"))
def _layer_norm_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return _gradients(call, grad, None, call.x, call.normalized_shape, call.bias, 0.0, center=True)


@add_layer_norm.gradient(saves=("sum", "weight", "bias"), outputs=("normed", "sum"))
def _add_layer_norm_gradient(call: SimpleNamespace, grad: Tensor | None, grad_sum: Tensor | None) -> dict[str, Tensor]:
    return _gradients(call, grad, grad_sum, call.sum, call.normalized_shape, call.bias, 0.0, center=True)


@gated_rms_norm.gradient(saves=("x", "gate", "weight"))
def _gated_rms_norm_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    gradients = gated_rms_norm_backward(grad, call.x, call.gate, call.weight, call.eps, call.activation)
    return dict(zip(("x", "gate", "weight"), gradients, strict=True))


def _gradients(
    call: SimpleNamespace,
    grad: Tensor | None,
    grad_sum: Tensor | None,
    x: Tensor,
    normalized_shape: Sequence[int],
    bias: Tensor | None,
    weight_offset: float,
    center: bool,
) -> dict[str, Tensor]:
    grad = torch.zeros_like(x) if grad is None else grad
    grad_x, grad_weight, grad_bias = norm_backward(
        grad, grad_sum, x, normalized_shape, call.weight, bias, call.eps, weight_offset, center
    )
    return {"x": grad_x, "residual": grad_x, "weight": grad_weight, "bias": grad_bias}
