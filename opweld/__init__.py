"""Triton kernels, and a torch.compile backend that swaps them into unmodified models."""

from opweld import flash_attn
from opweld.functional import (
    add_layer_norm,
    add_rms_norm,
    cache_attention,
    fused_gate_up,
    fused_linear,
    fused_moe,
    fused_moe_step,
    fused_qkv,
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
    visible_range,
)
from opweld.graph_passes.explain import explain
from opweld.graph_passes.report import Report
from opweld.hf import accelerate, hook
from opweld.infer_attention import fused_infer_attention_score
from opweld.kv_cache import KVCache

__all__ = [
    "KVCache",
    "Report",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "cache_attention",
    "explain",
    "flash_attn",
    "fused_gate_up",
    "fused_infer_attention_score",
    "fused_linear",
    "fused_moe",
    "fused_moe_step",
    "fused_qkv",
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
    "visible_range",
]

hook.register_with_transformers()
