"""The quantised experts in plain torch: the dense ones, on weights rounded once to the input's dtype."""

from torch import Tensor

from opweld.custom_ops.gemm.quantized.eight_bit import rounding_layout, static_scale_of
from opweld.custom_ops.gemm.quantized.reference import dense_weight, dequantize
from opweld.custom_ops.gemm.scaled.gemm import halves_of
from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.layers.quantize.reference import rounded_rows
from opweld.custom_ops.moe.experts import reference as moe
from opweld.fake_impls.weight_layout import RowLayout


def quantized_group_gemm(
    x: Tensor, weight: Tensor, layout: str, outputs: int, sizes: Tensor, bias: Tensor | None = None
) -> Tensor:
    if (rounding := rounding_layout(layout, x)) and not rounding.static:  # Only `quantized_moe` knows a row's expert.
        x = rounded_rows(x, rounding.activations)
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
    max_pairs: int | None = None,
) -> Tensor:
    experts = dense_weight(x, w13, w13_layout, 2 * width), dequantize(w2, w2_layout, x.shape[1], width, x.dtype)
    first, second = (rounding_layout(each, x) for each in (w13_layout, w2_layout))
    if not (first and second and topk_ids.numel()):
        gating = (activation, alpha, limit, up_offset, interleaved)
        return moe.fused_moe_step(x, experts[0], experts[1], topk_weights, topk_ids, b13, b2, *gating, residual)
    dst_src, src_dst, sizes = moe.moe_sort(topk_ids, len(w2))
    owners = topk_ids.flatten()[dst_src].clamp(0, len(w2) - 1)

    def rounded(rows: Tensor, weight: Tensor, layout: RowLayout, outputs: int) -> Tensor:
        static_scales = static_scale_of(layout, [weight], [outputs], rows.shape[1])
        return rounded_rows(rows, layout.activations, None if static_scales is None else static_scales[owners])

    both = moe.group_gemm(rounded(x[dst_src // topk_ids.shape[1]], w13, first, 2 * width), experts[0], sizes, b13)
    hidden = gated_activation(*halves_of(both, interleaved), activation, alpha, limit, up_offset)
    rows = moe.group_gemm(rounded(hidden, w2, second, x.shape[1]), experts[1], sizes, b2)
    return moe.moe_combine(rows, topk_weights, src_dst, (topk_ids < 0) | (topk_ids >= len(w2)), residual)
