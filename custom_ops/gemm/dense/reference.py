"""The matrix product and the fused linear layers in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.layers.norm.reference import input_norm
from opweld.custom_ops.primitives.elementwise import reference as elementwise


def matmul(input: Tensor, other: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if bias is not None and other.dim() == 2:
        out = F.linear(input, other.T, bias)
    else:
        out = input @ other if bias is None else input @ other + bias
    return out if activation is None else elementwise.activation(out, activation)


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    activation: str | None = None,
    gate: Tensor | None = None,
    constant_weights: bool = False,
) -> Tensor:
    out = _linear(input_norm(x, norm_weight, eps, weight_offset), weight, bias)
    out = out if activation is None else elementwise.activation(out, activation)
    out = out if gate is None else gate * out
    return (out if residual is None else out + residual).to(x.dtype)


def fused_qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    constant_weights: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    x = input_norm(x, norm_weight, eps, weight_offset)
    v = None if v_weight is None else _linear(x, v_weight, v_bias)
    return _linear(x, q_weight, q_bias), _linear(x, k_weight, k_bias), v


def fused_gate_up(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    constant_weights: bool = False,
) -> Tensor:
    x = input_norm(x, norm_weight, eps, weight_offset)
    gate, up = _linear(x, gate_weight, gate_bias), _linear(x, up_weight, up_bias)
    return gated_activation(gate, up, activation, alpha, limit, up_offset)


def linear_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = F.linear(x, weight).tensor_split(2, -1)
    return gated_activation(gate, up)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
