"""The scaled products in plain torch: torch's FP8 product where there is one, and else the dense one on the values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.layers.quantize.reference import dequantized, quantize_rows
from opweld.custom_ops.primitives.elementwise import reference as elementwise
from opweld.custom_ops.runtime.devices import device_info
from opweld.fake_impls.quantize import E4M3, SCALE_BLOCK


def _on_fp8_tensor_cores(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """They keep a block's sum in about 14 bits, which shows in float16 where its terms cancel."""

    def by_block(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        factors = dequantized(torch.ones_like(codes, dtype=torch.float32), scales, torch.float32)
        rows = codes.view(torch.uint8).reshape(-1, codes.shape[-1])
        padded = F.pad(rows, (0, -rows.shape[1] % SCALE_BLOCK, 0, -len(rows) % 16))
        blocks = padded.unflatten(1, (-1, SCALE_BLOCK)).transpose(0, 1).contiguous().view(E4M3)
        return blocks, factors.reshape(rows.shape)[:, ::SCALE_BLOCK].T

    one, whole = x.new_ones((), dtype=torch.float32), F.ScalingType.TensorWise
    out = one.new_zeros(x.numel() // x.shape[-1], len(weight))
    for a, a_factors, b, b_factors in zip(*by_block(x, x_scales), *by_block(weight, weight_scales), strict=True):
        sums = F.scaled_mm(a, b.T, one, whole, one, whole, output_dtype=torch.float32)
        out += sums[: len(out), : len(weight)] * a_factors[:, None] * b_factors
    return out.view(*x.shape[:-1], len(weight))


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
    if x.is_cuda and x.dtype == E4M3 and out_dtype.itemsize == 2 and x.numel() and device_info(x.device).has_fp8:
        out = _on_fp8_tensor_cores(x, x_scales, weight, weight_scales)
    else:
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
