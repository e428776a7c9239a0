"""The quantised experts in plain torch: the dense ones, on weights rounded once to the input's dtype."""

from torch import Tensor

from opweld.custom_ops.gemm.quantized.reference import dense_weight, dequantize
from opweld.custom_ops.moe.experts import reference as moe


def quantized_group_gemm(
    x: Tensor, weight: Tensor, layout: str, outputs: int, sizes: Tensor, bias: Tensor | None = None
) -> Tensor:
    return moe.group_gemm(x, dense_weight(x, weight, layout, outputs), sizes, bias)


def quantized_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_layout: str,
    w2_layout: str,
    width: int,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    experts = dense_weight(x, w13, w13_layout, 2 * width), dequantize(w2, w2_layout, x.shape[1], width, x.dtype)
    operands = (x, *experts, topk_weights, topk_ids, b13, b2)
    return moe.fused_moe_step(*operands, activation, alpha, limit, up_offset, interleaved, residual)
