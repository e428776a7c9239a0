"""Test and benchmark cases of the output layer's losses."""

from functools import partial

import torch

from opweld.custom_ops.gemm.cross_entropy import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.fake_impls.cross_entropy import MOST_LOGITS


def _sample(draw: Draw) -> Arguments:
    tokens, classes, inputs = draw.choice((5, 300, 24), (3, 9000, 8), (9, 7, 5), (1, 1, 16), (0, 130, 8), (2, 256, 0))
    ignored = draw.choice(-1, -100, 3)
    return {
        "x": draw.floats((tokens, inputs)),
        "weight": draw.floats((classes, inputs), scale=0.5),
        "target": draw.integers((tokens,), -1 if ignored == -1 else 0, classes - 1),
        "bias": draw.choice(None, draw.floats((classes,))),
        "ignore_index": ignored,
        "label_smoothing": draw.choice(0.0, 0.0, 0.1),
        "logit_scale": draw.choice(1.0, 1.0, -0.4),
        "softcap": draw.choice(0.0, 0.0, 2.0),
        "most_logits": draw.choice(MOST_LOGITS, max(tokens * classes // 2, 1)),
    }


def _sample_log_probs(draw: Draw) -> Arguments:
    arguments = {name: value for name, value in _sample(draw).items() if name != "label_smoothing"}
    tokens = len(arguments["x"])
    return arguments | {
        "count": draw.choice(None, draw.integers((), 0, tokens)),
        "keeps_slopes": draw.choice(False, True),
    }


def _sample_kl_div(draw: Draw) -> Arguments:
    student = _sample(draw)
    (tokens, _), classes, inputs = student["x"].shape, len(student["weight"]), draw.choice(16, 37)
    return {name: student[name] for name in ("x", "weight", "bias", "logit_scale", "softcap", "most_logits")} | {
        "teacher_x": draw.floats((tokens, inputs)),
        "teacher_weight": draw.floats((classes, inputs), scale=0.3),
        # With no bias at all, tiny inputs give two softmaxes that differ by float32's roundings alone.
        "teacher_bias": draw.choice(*[None] * (student["bias"] is not None), draw.floats((classes,))),
        "teacher_softcap": draw.choice(0.0, 3.0),
        "reverse": draw.choice(False, True),
    }


def _counted_workload(device: torch.device, tokens: int, count: int | None) -> Arguments:
    return _workload(device, tokens) | {"count": None if count is None else torch.tensor(count, device=device)}


def _distillation(device: torch.device, tokens: int) -> Arguments:
    """From Llama 3.1 8B."""
    teacher = {"teacher_x": normal(device, tokens, 4096), "teacher_weight": normal(device, 128_256, 4096, scale=0.02)}
    return {name: value for name, value in _workload(device, tokens).items() if name != "target"} | teacher


def _workload(device: torch.device, tokens: int) -> Arguments:
    """Llama 3.2 1B's output layer."""
    target = torch.randint(128_256, (tokens,), device=device)
    return {"x": normal(device, tokens, 2048), "weight": normal(device, 128_256, 2048, scale=0.02), "target": target}


def _cost(arguments: Arguments) -> Cost:
    x, weights = arguments["x"], sum(value.numel() for name, value in arguments.items() if name.endswith("weight"))
    rows = len(x) if arguments.get("count") is None or x.is_meta else int(arguments["count"])
    return Cost(bytes_of(*arguments.values()) + 4 * len(x), 2 * rows * weights)


CASES = (
    OpCase.of(
        ops.linear_cross_entropy_forward,
        _sample,
        {f"T{tokens}": partial(_workload, tokens=tokens) for tokens in (2048, 16384)},
        differentiable=("x", "weight", "bias"),
        measure=_cost,
        private_outputs=(1, 2),
    ),
    OpCase.of(
        ops.linear_log_probs_forward,
        _sample_log_probs,
        {
            "T8192": partial(_counted_workload, tokens=8192, count=None),
            "T8192-half-ignored": partial(_counted_workload, tokens=8192, count=4096),
        },
        differentiable=("x", "weight", "bias"),
        measure=_cost,
        private_outputs=(4, 5),
    ),
    OpCase.of(
        ops.linear_kl_div_forward,
        _sample_kl_div,
        {"T4096": partial(_distillation, tokens=4096)},
        differentiable=("x", "weight", "bias"),
        measure=_cost,
        private_outputs=(1,),
    ),
)
