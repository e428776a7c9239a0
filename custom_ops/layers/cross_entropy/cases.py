"""Test and benchmark cases of the linear layer with its cross-entropy."""

from functools import partial

import torch

from opweld.custom_ops.layers.cross_entropy import ops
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


def _workload(device: torch.device, tokens: int) -> Arguments:
    """Llama 3.2 1B's output layer."""
    target = torch.randint(128_256, (tokens,), device=device)
    return {"x": normal(device, tokens, 2048), "weight": normal(device, 128_256, 2048, scale=0.02), "target": target}


def _cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["weight"]
    return Cost(bytes_of(*arguments.values()) + 4 * len(x), 2 * len(x) * weight.numel())


CASES = (
    OpCase.of(
        ops.linear_cross_entropy_forward,
        _sample,
        {f"T{tokens}": partial(_workload, tokens=tokens) for tokens in (2048, 16384)},
        differentiable=("x", "weight", "bias"),
        measure=_cost,
        private_outputs=(1, 2),
    ),
)
