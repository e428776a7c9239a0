"""Triton kernels, and a torch.compile backend that swaps them into unmodified models."""

from opweld import flash_attn
from opweld.checkpoints import load_quantized
from opweld.functional import (
    add_layer_norm,
    add_rms_norm,
    cache_attention,
    fused_gate_up,
    fused_linear,
    fused_moe_step,
    fused_qkv,
    gated_activation,
    geglu,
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
from opweld.marlin import marlin_w4_weight_repack, marlin_w4a16, marlin_w8_weight_repack, marlin_w8a16
from opweld.model_rounding import quantize
from opweld.products import fused_moe, group_gemm, linear, linear_swiglu
from opweld.quantized_modules import QuantizedLinear
from opweld.quantized_weight import QuantizedWeight

__all__ = [
    "KVCache",
    "QuantizedLinear",
    "QuantizedWeight",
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
    "linear",
    "linear_swiglu",
    "load_quantized",
    "marlin_w4_weight_repack",
    "marlin_w4a16",
    "marlin_w8_weight_repack",
    "marlin_w8a16",
    "merge_attention_states",
    "moe_combine",
    "moe_route",
    "moe_sort",
    "moe_topk_softmax",
    "quantize",
    "rms_norm",
    "rope",
    "rope_cache_append",
    "scaled_dot_product_attention",
    "summarize_mask",
    "swiglu",
    "visible_range",
]

hook.register_with_transformers()
