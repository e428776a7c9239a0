"""Test and benchmark cases of the quantised experts. The workloads have Qwen3-30B-A3B's sizes."""

import torch

from opweld.custom_ops.gemm.quantized import cases as gemm
from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.moe.experts import cases as moe
from opweld.custom_ops.moe.quantized import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase


def _sample_group_gemm(draw: Draw) -> Arguments:
    experts, rows = draw.choice((4, 14), (1, 1), (3, 0), (2, 40), (2, 150))
    outputs, inputs = draw.choice((48, 256), (1, 1), (139, 72))
    weight, layout = gemm.sample_packer(draw)(experts, outputs, inputs)
    sizes = draw.integers((experts,), draw.choice(0, -2), 2 * rows // experts + 1)
    layers = {"weight": weight, "layout": layout, "outputs": outputs, "bias": gemm.sample_bias(draw, experts, outputs)}
    return {"x": draw.floats((rows, inputs)), "sizes": sizes, **layers}


def _sample_experts(draw: Draw) -> Arguments:
    tokens, top_k, experts = draw.choice((1, 3, 4), (5, 2, 3), (0, 2, 3), (40, 2, 2))
    hidden, width = draw.choice((64, 32), (144, 96), (33, 7))
    w13, w13_layout = gemm.sample_packer(draw)(experts, 2 * width, hidden)
    w2, w2_layout = gemm.sample_packer(draw)(experts, hidden, width)
    return {
        "x": draw.floats((tokens, hidden)),
        "w13": w13,
        "w2": w2,
        "w13_layout": w13_layout,
        "w2_layout": w2_layout,
        "width": width,
        "topk_weights": draw.floats((tokens, top_k), draw.choice(torch.float32, draw.dtype)),
        "topk_ids": moe.sample_ids(draw, tokens, top_k, experts),
        "b13": gemm.sample_bias(draw, experts, 2 * width),
        "b2": gemm.sample_bias(draw, experts, hidden),
        "interleaved": draw.choice(False, False, True),
        "residual": draw.choice(None, draw.floats((tokens, hidden))),
        **sample_gating(draw),
    }


def _group_gemm_workload(device: torch.device, format: str, rows: int) -> Arguments:
    arguments = moe.group_gemm_workload(device, rows)
    weight, layout = gemm.quantized(arguments["weight"], format)
    return arguments | {"weight": weight, "layout": layout, "outputs": 2 * moe.WIDTH}


def _experts_workload(device: torch.device, format: str, rows: int) -> Arguments:
    arguments: Arguments = moe.experts_workload(device, rows) | {"width": moe.WIDTH}
    for name in ("w13", "w2"):
        arguments[name], arguments[f"{name}_layout"] = gemm.quantized(arguments[name], format)
    return arguments


CASES = (
    OpCase.of(
        ops.quantized_group_gemm,
        _sample_group_gemm,
        gemm.by_format_and_rows(_group_gemm_workload, ("int4",), (moe.TOKENS,), "T"),
        differentiable=("x",),
        measure=gemm.product_cost,
        exemptions=gemm.EXEMPTIONS,
    ),
    OpCase.of(
        ops.quantized_moe,
        _sample_experts,
        gemm.by_format_and_rows(
            _experts_workload,
            ("int4", "fp8-block128", "mxfp4", "w8a8-fp8", "w8a8-fp8-block128"),
            (1, 64, moe.TOKENS),
            "T",
        ),
        differentiable=("x", "topk_weights", "residual"),
        measure=moe.experts_cost,
        exemptions=gemm.EXEMPTIONS,
    ),
)
