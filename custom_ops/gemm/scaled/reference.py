"""The scaled products in plain torch: the dense ones on the values that the codes stand for, in float32 or wider."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.layers.quantize.reference import dequantized, quantize_rows
from opweld.custom_ops.primitives.elementwise import reference as elementwise


def scaled_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    wide = torch.promote_types(out_dtype, torch.float32)
    out = F.linear(dequantized(x, x_scales, wide), dequantized(weight, weight_scales, wide))
    out = (out if bias is None else out + bias).to(out_dtype)
    out = out if activation is None else elementwise.activation(out, activation)
    out = out if gate is None else gate * out
    return (out if residual is None else out + residual).to(out_dtype)


def scaled_qkv(
    x: Tensor,
    x_scales: Tensor,
    q_weight: Tensor,
    q_scales: Tensor,
    k_weight: Tensor,
    k_scales: Tensor,
    v_weight: Tensor | None,
    v_scales: Tensor | None,
    out_dtype: torch.dtype,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    layers = ((q_weight, q_scales, q_bias), (k_weight, k_scales, k_bias), (v_weight, v_scales, v_bias))
    return tuple(
        None if weight is None or scales is None else scaled_linear(x, x_scales, weight, scales, out_dtype, bias)
        for weight, scales, bias in layers
    )


def scaled_gate_up(
    x: Tensor,
    x_scales: Tensor,
    gate_weight: Tensor,
    gate_scales: Tensor,
    up_weight: Tensor,
    up_scales: Tensor,
    out_dtype: torch.dtype,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    gate = scaled_linear(x, x_scales, gate_weight, gate_scales, out_dtype, gate_bias)
    up = scaled_linear(x, x_scales, up_weight, up_scales, out_dtype, up_bias)
    return gated_activation(gate, up, activation, alpha, limit, up_offset)


def scaled_linear_quantize(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    up_weight: Tensor | None,
    up_scales: Tensor | None,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    static_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if up_weight is None or up_scales is None:
        out = scaled_linear(x, x_scales, weight, weight_scales, out_dtype, bias, None, activation)
    else:
        layers = (weight, weight_scales, up_weight, up_scales, out_dtype, bias, up_bias)
        out = scaled_gate_up(x, x_scales, *layers, str(activation), alpha, limit, up_offset)
    return quantize_rows(out, "fp8-block128", static_scale)
