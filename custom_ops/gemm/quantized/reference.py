"""The quantised products in plain torch: the dense ones, on the weight rounded once to the input's dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense import reference as dense
from opweld.custom_ops.gemm.quantized.eight_bit import rounding_layout, static_scale_of
from opweld.custom_ops.gemm.quantized.packing import unpack
from opweld.custom_ops.gemm.quantized.row_packing import unpack_rows
from opweld.custom_ops.layers.norm.reference import input_norm
from opweld.custom_ops.layers.quantize.reference import rounded_rows
from opweld.fake_impls.weight_layout import RowLayout, parse_layout


def dequantize(weight: Tensor, layout: str, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    if isinstance(parsed := parse_layout(layout), RowLayout):
        return unpack_rows(weight, parsed, outputs, inputs, dtype)
    return unpack(weight, parsed, outputs, inputs, dtype)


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
    x = _input(x, layout, [weight], [outputs], norm_weight, eps, weight_offset)
    return dense.fused_linear(x, dense_weight(x, weight, layout, outputs), bias, residual)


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
    x = _input(x, layout, (q_weight, k_weight, v_weight)[: len(outputs)], outputs, norm_weight, eps, weight_offset)
    q, k = dense_weight(x, q_weight, layout, outputs[0]), dense_weight(x, k_weight, layout, outputs[1])
    v = None if v_weight is None else dense_weight(x, v_weight, layout, outputs[2])
    return dense.fused_qkv(x, q, k, v, q_bias, k_bias, v_bias)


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
    weights, widths = ([gate_weight], [2 * outputs]) if up_weight is None else ([gate_weight, up_weight], [outputs] * 2)
    x = _input(x, layout, weights, widths, norm_weight, eps, weight_offset)
    if up_weight is None:
        gate, up = dense_weight(x, gate_weight, layout, 2 * outputs).chunk(2)
    else:
        gate, up = dense_weight(x, gate_weight, layout, outputs), dense_weight(x, up_weight, layout, outputs)
    gating = (activation, alpha, limit, up_offset)
    return dense.fused_gate_up(x, gate, up, gate_bias, up_bias, *gating)


def dense_weight(x: Tensor, weight: Tensor, layout: str, outputs: int) -> Tensor:
    return dequantize(weight, layout, outputs, x.shape[-1], x.dtype)


def _input(x: Tensor, layout: str, weights: Sequence[Any], outputs: Sequence[int], *norm: Any) -> Tensor:
    x = input_norm(x, *norm)
    if not (rounding := rounding_layout(layout, x)):
        return x
    return rounded_rows(x, rounding.activations, static_scale_of(rounding, weights, outputs, x.shape[-1]))
