"""Test and benchmark cases of the mixture-of-experts ops. The workloads have Qwen3-30B-A3B's sizes."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.layers.norm.cases import sample_input_norm
from opweld.custom_ops.moe.experts import ops, reference
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, Exemption, OpCase, Waived, bytes_of, normal
from opweld.fake_impls.experts import GROUP_SCORES, SCORES

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 128, 8, 2048, 768, 8192
# Tokens, experts chosen by each, and experts.
_EXPERT_SIZES = ((9, 2, 4), (1, 3, 5), (2, 2, 16), (0, 2, 3), (30, 2, 3), (70, 2, 2), (150, 2, 2))


def sample_ids(draw: Draw, tokens: int, top_k: int, experts: int) -> Tensor:
    """Evenly spread, crowded into two experts, or with ids that name none."""
    return draw.integers((tokens, top_k), *draw.choice((0, experts - 1), (0, min(1, experts - 1)), (-1, experts + 1)))


def _sample_weight(draw: Draw, experts: int, outputs: int, inputs: int) -> Tensor:
    scale = max(inputs, 1) ** -0.5
    if draw.choice(False, True):
        return draw.floats((experts, inputs, outputs), scale=scale).mT
    return draw.floats((experts, outputs, inputs), scale=scale)


def _sample_route(draw: Draw) -> Arguments:
    tokens = draw.choice(5, 1, 0, 19)
    experts, groups, top_groups = draw.choice((8, 1, 1), (60, 6, 2), (1, 1, 1), (256, 8, 4), (600, 1, 1))
    top_k = min(draw.choice(2, 1, 8, 6), experts)
    return {
        "logits": draw.floats((tokens, experts), scale=draw.choice(1.0, 2.0)),
        "top_k": top_k,
        "score": draw.choice(*SCORES),
        "renormalize": draw.choice(True, False),
        "bias": draw.choice(None, draw.floats((experts,), torch.float32, 0.1)),
        "groups": groups,
        "top_groups": top_groups,
        "group_score": draw.choice(*GROUP_SCORES) if groups > 1 else "max",
        "group_fill": draw.choice(None, 0.0),
        "scale": draw.choice(1.0, 2.5),
        "eps": draw.choice(1e-20, 0.01),
        "ids": draw.choice(None, None, sample_ids(draw, tokens, top_k, experts)),
    }


def _sample_sort(draw: Draw) -> Arguments:
    experts = draw.choice(8, 1, 32, 300)
    tokens, top_k = draw.choice((9, 2), (0, 2), (1, 1), (100, 8), (400, 3), (2100, 8))
    return {"topk_ids": sample_ids(draw, tokens, top_k, experts), "num_experts": experts}


def _sample_group_gemm(draw: Draw) -> Arguments:
    experts, rows = draw.choice((4, 20), (1, 1), (3, 0), (3, 60), (2, 150), (2, 300), (9, 5))
    outputs, inputs = draw.choice((48, 64), (1, 1), (272, 144), (7, 33), (0, 8), (8, 0))
    return {
        "x": draw.floats((rows, inputs)),
        "weight": _sample_weight(draw, experts, outputs, inputs),
        "sizes": draw.integers((experts,), draw.choice(0, -2), 2 * rows // experts + 1),
        "bias": draw.choice(None, draw.floats((experts, outputs))),
    }


def _sample_combine(draw: Draw) -> Arguments:
    tokens, top_k, width = draw.choice(4, 1, 0), draw.choice(2, 1, 10), draw.choice(64, 1, 1100, 0)
    order = draw.floats((tokens * top_k,)).argsort() - draw.choice(0, 1)
    return {
        "rows": draw.floats((tokens * top_k, width)),
        "topk_weights": draw.floats((tokens, top_k), draw.choice(torch.float32, draw.dtype)),
        "src_dst": draw.choice(None, draw.lay_out(order)),
        "mask": draw.choice(None, draw.lay_out(draw.floats((tokens, top_k)) > 0.5)),
        "residual": draw.choice(None, draw.floats((tokens, width))),
        "scale": draw.choice(1.0, 2.5),
    }


def sample_experts(
    draw: Draw,
    sizes: Sequence[tuple[int, int, int]] = _EXPERT_SIZES,
    widths: Sequence[tuple[int, int]] = ((64, 32), (144, 136), (1, 1), (33, 7)),
) -> Arguments:
    tokens, top_k, experts = draw.choice(*sizes)
    hidden, width = draw.choice(*widths)
    biased = draw.choice(False, True)
    return {
        "x": draw.floats((tokens, hidden)),
        "w13": _sample_weight(draw, experts, 2 * width, hidden),
        "w2": _sample_weight(draw, experts, hidden, width),
        "topk_weights": draw.floats((tokens, top_k), draw.choice(torch.float32, draw.dtype)),
        "topk_ids": sample_ids(draw, tokens, top_k, experts),
        "b13": draw.floats((experts, 2 * width)) if biased else None,
        "b2": draw.floats((experts, hidden)) if biased else None,
        "interleaved": draw.choice(False, True),
        **sample_gating(draw),
    }


def _sample_step(draw: Draw) -> Arguments:
    arguments = sample_experts(draw, sizes=((1, 3, 5), (2, 2, 16), (9, 2, 4), (0, 2, 3)))
    shape = arguments["x"].shape
    return arguments | sample_input_norm(draw, shape[1]) | {"residual": draw.choice(draw.floats(shape), None)}


def _routing(device: torch.device, tokens: int) -> tuple[Tensor, Tensor]:
    logits, ids = torch.randn(tokens, EXPERTS, device=device).topk(TOP_K)
    return logits.softmax(-1).bfloat16(), ids


def group_gemm_workload(device: torch.device, tokens: int = TOKENS) -> Arguments:
    sizes = reference.moe_sort(_routing(device, tokens)[1], EXPERTS)[2]
    weight = normal(device, EXPERTS, 2 * WIDTH, HIDDEN, scale=HIDDEN**-0.5)
    return {"x": normal(device, tokens * TOP_K, HIDDEN), "weight": weight, "sizes": sizes}


def _combine_workload(device: torch.device) -> Arguments:
    weights, ids = _routing(device, TOKENS)
    src_dst = reference.moe_sort(ids, EXPERTS)[1]
    return {"rows": normal(device, TOKENS * TOP_K, HIDDEN), "topk_weights": weights, "src_dst": src_dst}


def experts_workload(device: torch.device, tokens: int) -> Arguments:
    weights, ids = _routing(device, tokens)
    return {
        "x": normal(device, tokens, HIDDEN),
        "w13": normal(device, EXPERTS, 2 * WIDTH, HIDDEN, scale=HIDDEN**-0.5),
        "w2": normal(device, EXPERTS, HIDDEN, WIDTH, scale=WIDTH**-0.5),
        "topk_weights": weights,
        "topk_ids": ids,
    }


def _step_workload(device: torch.device) -> Arguments:
    around = {"residual": normal(device, 1, HIDDEN), "norm_weight": normal(device, HIDDEN), "eps": 1e-6}
    return experts_workload(device, tokens=1) | around


def _group_gemm_cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["weight"]
    outputs = x.shape[0] * weight.shape[1]
    return Cost(bytes_of(*arguments.values()) + outputs * x.element_size(), 2 * outputs * x.shape[1])


def experts_cost(arguments: Arguments) -> Cost:
    """Only the experts that some token chose are counted."""
    x, w13, w2, ids = (arguments[name] for name in ("x", "w13", "w2", "topk_ids"))
    weights = bytes_of(w13[0], w2[0]) * ids.unique().numel()
    width = arguments.get("width", w2.shape[2])  # A packed weight's shape does not tell it.
    return Cost(weights + 2 * bytes_of(x), 6 * ids.numel() * x.shape[1] * width)


def _fused_moe_reference(**arguments: Any) -> Tensor:
    return reference.fused_moe_forward(**arguments)[0]


INFINITE_WEIGHT = Exemption(
    Waived.PROPAGATION,
    ".*infinity in topk_weights",
    "The product takes its sign from an expert's result, however near to 0 that is.",
)

CASES = (
    OpCase.of(
        ops.moe_route,
        _sample_route,
        {"T8192": lambda device: {"logits": normal(device, TOKENS, EXPERTS), "top_k": TOP_K}},
        differentiable=("logits",),
    ),
    OpCase.of(
        ops.moe_sort,
        _sample_sort,
        {"T8192": lambda device: {"topk_ids": _routing(device, TOKENS)[1], "num_experts": EXPERTS}},
    ),
    OpCase.of(
        ops.group_gemm,
        _sample_group_gemm,
        {"T8192": group_gemm_workload},
        differentiable=("x", "weight", "bias"),
        measure=_group_gemm_cost,
    ),
    OpCase.of(
        ops.moe_combine,
        _sample_combine,
        {"T8192": _combine_workload},
        differentiable=("rows", "topk_weights", "residual"),
    ),
    OpCase(
        torch.ops.opweld.fused_moe.default,
        _fused_moe_reference,
        inspect.getdoc(ops.fused_moe) or "",
        sample_experts,
        {f"T{tokens}": partial(experts_workload, tokens=tokens) for tokens in (1, 64, TOKENS)},
        differentiable=("x", "w13", "w2", "topk_weights", "b13", "b2"),
        measure=experts_cost,
        exemptions=(INFINITE_WEIGHT,),
    ),
    OpCase.of(
        ops.fused_moe_step, _sample_step, {"T1": _step_workload}, measure=experts_cost, exemptions=(INFINITE_WEIGHT,)
    ),
)
