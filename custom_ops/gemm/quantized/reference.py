"""The quantised products in plain torch: the dense ones, on the weight rounded once to the input's dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense import reference as dense
from opweld.custom_ops.gemm.quantized.packing import unpack
from opweld.fake_impls.weight_layout import parse_layout


def dequantize(weight: Tensor, layout: str, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    return unpack(weight, parse_layout(layout), outputs, inputs, dtype)


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    layout: str,
    outputs: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    return dense.fused_linear(
        x, dense_weight(x, weight, layout, outputs), bias, residual, norm_weight, eps, weight_offset
    )


def quantized_linear_backward(grad: Tensor, weight: Tensor, layout: str, inputs: int) -> Tensor:
    return grad @ dequantize(weight, layout, grad.shape[-1], inputs, grad.dtype)


def quantized_qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor | None,
    layout: str,
    outputs: Sequence[int],
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    q, k = dense_weight(x, q_weight, layout, outputs[0]), dense_weight(x, k_weight, layout, outputs[1])
    v = None if v_weight is None else dense_weight(x, v_weight, layout, outputs[2])
    return dense.fused_qkv(x, q, k, v, q_bias, k_bias, v_bias, norm_weight, eps, weight_offset)


def quantized_gate_up(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    layout: str,
    outputs: int,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    if up_weight is None:
        gate, up = dense_weight(x, gate_weight, layout, 2 * outputs).chunk(2)
    else:
        gate, up = dense_weight(x, gate_weight, layout, outputs), dense_weight(x, up_weight, layout, outputs)
    gating = (activation, alpha, limit, up_offset)
    return dense.fused_gate_up(x, gate, up, gate_bias, up_bias, *gating, norm_weight, eps, weight_offset)


def dense_weight(x: Tensor, weight: Tensor, layout: str, outputs: int) -> Tensor:
    return dequantize(weight, layout, outputs, x.shape[-1], x.dtype)
