"""Triton kernels, and a torch.compile backend that swaps them into unmodified models."""

from opweld.functional import (
    add_layer_norm,
    add_rms_norm,
    cache_attention,
    fused_moe,
    gated_activation,
    geglu,
    group_gemm,
    kv_cache_append,
    layer_norm,
    merge_attention_states,
    moe_combine,
    moe_route,
    moe_sort,
    moe_topk_softmax,
    rms_norm,
    rope,
    rope_cache_append,
    scaled_dot_product_attention,
    summarize_mask,
    swiglu,
)
from opweld.graph_passes.explain import explain
from opweld.graph_passes.report import Report
from opweld.kv_cache import KVCache

__all__ = [
    "KVCache",
    "Report",
    "add_layer_norm",
    "add_rms_norm",
    "cache_attention",
    "explain",
    "fused_moe",
    "gated_activation",
    "geglu",
    "group_gemm",
    "kv_cache_append",
    "layer_norm",
    "merge_attention_states",
    "moe_combine",
    "moe_route",
    "moe_sort",
    "moe_topk_softmax",
    "rms_norm",
    "rope",
    "rope_cache_append",
    "scaled_dot_product_attention",
    "summarize_mask",
    "swiglu",
]
