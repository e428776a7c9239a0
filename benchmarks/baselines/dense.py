"""Baselines for the dense products: the fewest eager calls that do the same, and the references under Inductor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.gemm.dense import reference
from opweld.custom_ops.gemm.dense.cases import EPILOGUES, PREFILL_ROWS


def _linear(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    return torch.addmm(residual, x, weight.T)


def _after_norm(x: Tensor, norm_weight: Tensor, eps: float, **weights: Tensor) -> list[Tensor]:
    normed = F.rms_norm(x, x.shape[-1:], norm_weight, eps)
    return [F.linear(normed, weight) for weight in weights.values()]


def _gate_up(x: Tensor, gate_weight: Tensor, up_weight: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    gate, up = _after_norm(x, norm_weight, eps, gate=gate_weight, up=up_weight)
    return F.silu(gate) * up


def _with_a_second_kernel(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return torch.ops.opweld.gated_activation(F.linear(x, gate_weight), F.linear(x, up_weight))


_PREFILL = {"cuBLAS and a kernel": as_is(_with_a_second_kernel), "Inductor": under_inductor(reference.fused_gate_up)}
LINEUPS: dict[str, Lineup] = {
    "matmul": {"cuBLAS": as_is(torch.matmul)},
    "fused_linear": {"cuBLAS": as_is(_linear), "Inductor": under_inductor(reference.fused_linear)},
    **{f"fused_linear:{name}": {"Inductor": under_inductor(reference.fused_linear)} for name in EPILOGUES},
    "fused_qkv": {"cuBLAS": as_is(_after_norm), "Inductor": under_inductor(reference.fused_qkv)},
    "fused_gate_up": {"cuBLAS": as_is(_gate_up), "Inductor": under_inductor(reference.fused_gate_up)},
    **{f"fused_gate_up:T{rows}": _PREFILL for rows in PREFILL_ROWS},
    "linear_swiglu": {"Inductor": under_inductor(reference.linear_swiglu)},
}
