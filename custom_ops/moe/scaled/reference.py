"""The 8-bit experts in plain torch."""

import functools

import torch
from torch import Tensor

from opweld.custom_ops.gemm.fp8.reference import linear
from opweld.custom_ops.layers.quantize.reference import dequantized
from opweld.custom_ops.moe.experts.reference import fused_moe_backward, fused_moe_forward, group_gemm

fp8_moe_forward = functools.partial(fused_moe_forward, linear=linear)
fp8_moe_backward = functools.partial(fused_moe_backward, linear=linear)


def scaled_group_gemm(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    sizes: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    wide = torch.promote_types(out_dtype, torch.float32)
    return group_gemm(dequantized(x, x_scales, wide), dequantized(weight, weight_scales, wide), sizes, bias).to(
        out_dtype
    )
