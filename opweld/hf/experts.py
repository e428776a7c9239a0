"""`experts_implementation="opweld"`."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from opweld import functional
from opweld.hf.gating import gating_of


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward pass of any module of experts by transformers' interface."""
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
    x, (w13, b13), (w2, b2) = (
        hidden_states.to(dtype),
        _projection(module, "gate_up_proj" if module.has_gate else "up_proj", dtype),
        _projection(module, "down_proj", dtype),
    )
    has_norm = getattr(module, "has_post_expert_norm", False)
    if module.has_gate and not has_norm and (gating := gating_of(module, w2.shape[2])):
        return functional.fused_moe(x, w13, w2, top_k_weights, top_k_index, b13, b2, *gating).to(hidden_states.dtype)

    pairs, rows_of_pairs, sizes = functional.moe_sort(top_k_index, len(w2))
    projected = functional.group_gemm(x[pairs // top_k_index.shape[1]], w13, sizes, b13)
    activated = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
    rows = functional.group_gemm(activated.to(dtype), w2, sizes, b2)
    if has_norm:
        rows = module._apply_post_expert_norm(rows, top_k_index.flatten()[pairs].clamp(max=len(w2) - 1))
    # Under expert parallelism, an id past the last marks a pair that another rank computes.
    weights = top_k_weights.where(top_k_index < len(w2), 0)
    return functional.moe_combine(rows, weights, rows_of_pairs).to(hidden_states.dtype)


def _projection(module: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight = getattr(module, name).to(dtype)
    bias = getattr(module, f"{name}_bias").to(dtype) if module.has_bias else None
    return weight.mT if module.is_transposed else weight, bias


ExpertsInterface.register("opweld", run_experts)
