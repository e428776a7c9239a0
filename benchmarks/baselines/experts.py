"""Baselines for the experts. The references are none: they loop over the experts on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Entrant, Function, Lineup, under_inductor
from opweld.custom_ops.runtime.case import Arguments


def _transformers_experts(arguments: Arguments) -> Function:
    """Qwen3's own experts module, as transformers runs it by default."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    experts, hidden, width = arguments["w2"].shape
    config = Qwen3MoeConfig(num_experts=experts, hidden_size=hidden, moe_intermediate_size=width)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)

    def forward(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return torch.func.functional_call(module, {"gate_up_proj": w13, "down_proj": w2}, (x, topk_ids, topk_weights))

    return forward


def _transformers_step(arguments: Arguments) -> Function:
    experts = _transformers_experts(arguments)

    def step(x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, **routed: Tensor) -> Tensor:
        return residual + experts(F.rms_norm(x, x.shape[-1:], norm_weight, eps), **routed)

    return step


def _compiled(entrant: Entrant) -> Entrant:
    return lambda arguments: torch.compile(entrant(arguments), dynamic=False, fullgraph=True)


def _grouped_mm(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    return F.grouped_mm(x, weight.mT, offs=sizes.cumsum(0, dtype=torch.int32))


LINEUPS: dict[str, Lineup] = {
    "fused_moe": {"grouped_mm": _compiled(_transformers_experts)},
    "fused_moe_step": {"eager grouped_mm": _transformers_step, "grouped_mm": _compiled(_transformers_step)},
    "group_gemm": {"grouped_mm": under_inductor(_grouped_mm)},
}
