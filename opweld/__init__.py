"""Triton kernels, and a torch.compile backend that swaps them into unmodified models."""

from opweld.functional import (
    add_layer_norm,
    add_rms_norm,
    fused_moe,
    gated_activation,
    geglu,
    group_gemm,
    layer_norm,
    moe_combine,
    moe_route,
    moe_sort,
    moe_topk_softmax,
    rms_norm,
    rope,
    scaled_dot_product_attention,
    summarize_mask,
    swiglu,
)
from opweld.graph_passes.explain import explain
from opweld.graph_passes.report import Report

__all__ = [
    "Report",
    "add_layer_norm",
    "add_rms_norm",
    "explain",
    "fused_moe",
    "gated_activation",
    "geglu",
    "group_gemm",
    "layer_norm",
    "moe_combine",
    "moe_route",
    "moe_sort",
    "moe_topk_softmax",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "summarize_mask",
    "swiglu",
]
