"""Test and benchmark cases of the 8-bit experts. The workloads have Qwen3-30B-A3B's sizes."""

from functools import partial

import torch

from opweld.custom_ops.gemm.scaled import cases as gemm
from opweld.custom_ops.moe.experts import cases as moe
from opweld.custom_ops.moe.scaled import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, Exemption, OpCase, Waived


def _sample_group_gemm(draw: Draw) -> Arguments:
    (experts, rows), operands = draw.choice((4, 14), (1, 1), (3, 0), (2, 300)), gemm.Operands.of(draw)
    outputs, inputs = draw.choice((144, 272), (1, 1), (139, 72))
    sizes = draw.integers((experts,), draw.choice(0, -2), 2 * rows // experts + 1)
    return operands.input(rows, inputs) | operands.layer("", experts, outputs, inputs) | {"sizes": sizes}


def _sample_training(draw: Draw) -> Arguments:
    """It takes hundreds of results to tell an error of scale from the noise of FP8."""
    return moe.sample_experts(draw, ((200, 2, 3), (130, 3, 5), (0, 2, 3)), ((64, 48), (144, 128), (33, 72)))


def _group_gemm_workload(device: torch.device, scaling: str) -> Arguments:
    dense = moe.group_gemm_workload(device)
    return gemm.workload(device, scaling, len(dense["x"]), {"": dense["weight"].shape}) | {"sizes": dense["sizes"]}


_LARGE = "(large values|values near)"
_EXEMPTIONS = (
    Exemption(Waived.GRADIENTS, _LARGE, "FP8 flushes what is 2^18 times smaller than the largest in its block."),
    Exemption(Waived.ALL, _LARGE, "FP8's steps of an eighth decide whether a product overflows.", (torch.float16,)),
)

CASES = (
    OpCase.of(
        ops.scaled_group_gemm,
        _sample_group_gemm,
        {scaling: partial(_group_gemm_workload, scaling=scaling) for scaling in ("row", "block", "int8")},
        measure=gemm.cost,
        stored=gemm.STORED,
    ),
    OpCase.of(
        ops.fp8_moe_forward,
        _sample_training,
        {f"T{tokens}": partial(moe.experts_workload, tokens=tokens) for tokens in (moe.TOKENS, 4 * moe.TOKENS)},
        differentiable=("x", "w13", "w2", "topk_weights", "b13", "b2"),
        measure=moe.experts_cost,
        private_outputs=(1,),
        exemptions=(moe.INFINITE_WEIGHT, *_EXEMPTIONS),
    ),
)
