"""`experts_implementation="opweld"`, which is also what runs quantised experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from opweld import functional
from opweld.functional import products
from opweld.hf.interfaces.gating import gating_of
from opweld.quantization.weight_slots import PACKED_NAMES


class _Projection(NamedTuple):
    weight: products.Weight
    bias: Tensor | None
    order: Tensor | None = None
    """[experts, inputs]: act-order gives each expert its own."""

    def apply(self, rows: Tensor, sizes: Tensor, owners: Tensor) -> Tensor:
        if self.order is not None:
            rows = rows.gather(1, self.order[owners])
        return products.group_gemm(rows, self.weight, sizes, self.bias)


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward pass of any module of experts by transformers' interface."""
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
    x = hidden_states.to(dtype)
    up = _projection(module, "gate_up_proj" if module.has_gate else "up_proj", dtype)
    down = _projection(module, "down_proj", dtype)
    experts, _, width = down.weight.shape
    has_norm = getattr(module, "has_post_expert_norm", False)
    # Packing puts the gate's rows first.
    regrouped = not (isinstance(up.weight, Tensor) or module.is_concatenated)
    alike = isinstance(up.weight, Tensor) == isinstance(down.weight, Tensor) and up.order is None and down.order is None
    if module.has_gate and alike and not has_norm and (gating := gating_of(module, width)):
        options = (*gating[:-1], gating[-1] and not regrouped)
        out = products.fused_moe(x, up.weight, down.weight, top_k_weights, top_k_index, up.bias, down.bias, *options)
        return out.to(hidden_states.dtype)

    pairs, rows_of_pairs, sizes = functional.moe_sort(top_k_index, experts)
    owners = top_k_index.flatten()[pairs].clamp(0, experts - 1)
    projected = up.apply(x[pairs // top_k_index.shape[1]], sizes, owners)
    if regrouped:
        projected = projected.unflatten(1, (2, -1)).mT.flatten(1)
    activated = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
    rows = down.apply(activated.to(dtype), sizes, owners)
    if has_norm:
        rows = module._apply_post_expert_norm(rows, owners)
    # Under expert parallelism, an id past the last marks a pair that another rank computes.
    is_remote = (top_k_index < 0) | (top_k_index >= experts)
    return functional.moe_combine(rows, top_k_weights, rows_of_pairs, is_remote).to(hidden_states.dtype)


def _projection(module: Any, name: str, dtype: torch.dtype) -> _Projection:
    if (packed := getattr(module, PACKED_NAMES[name], None)) is not None:
        return _Projection(packed.quantized, packed.bias.to(dtype) if module.has_bias else None, packed.order)
    weight = getattr(module, name).to(dtype)
    bias = getattr(module, f"{name}_bias").to(dtype) if module.has_bias else None
    return _Projection(weight.mT if module.is_transposed else weight, bias)


ExpertsInterface.register("opweld", run_experts)
