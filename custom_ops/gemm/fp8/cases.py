"""Test and benchmark cases of the layers that train in FP8."""

from functools import partial

import torch

from opweld.custom_ops.gemm.dense.cases import HIDDEN, TOKENS, WIDTH
from opweld.custom_ops.gemm.fp8 import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal


def _sample(draw: Draw) -> Arguments:
    """It takes hundreds of results to tell an error of scale from the noise of FP8."""
    shape = draw.choice((40, 144), (3, 50, 272), (130, 70), (0, 16))
    inputs = shape[-1]
    arguments: Arguments = {"x": draw.floats(shape)}
    stored = draw.choice(draw.dtype, torch.float32)
    for prefix, outputs in zip(("", "second_", "third_"), draw.choice((144,), (48, 16, 16), (37, 130)), strict=False):
        arguments[f"{prefix}weight"] = draw.floats((outputs, inputs), stored, inputs**-0.5)
        arguments[f"{prefix}bias"] = draw.choice(None, draw.floats((outputs,), stored))
    return arguments | draw.choice({}, {"up": draw.floats(shape), "activation": draw.choice("silu", "gelu_tanh")})


def _workload(device: torch.device, outputs: int, inputs: int) -> Arguments:
    return {"x": normal(device, TOKENS, inputs), "weight": normal(device, outputs, inputs, scale=inputs**-0.5)}


def _cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["weight"]
    return Cost(bytes_of(x, weight) + 2 * len(x) * len(weight), 2 * len(x) * weight.numel())


CASES = (
    OpCase.of(
        ops.fp8_linear_forward,
        _sample,
        {
            "8b-up": partial(_workload, outputs=WIDTH, inputs=HIDDEN),
            "8b-down": partial(_workload, outputs=HIDDEN, inputs=WIDTH),
        },
        differentiable=(
            "x",
            "up",
            *(prefix + name for prefix in ("", "second_", "third_") for name in ("weight", "bias")),
        ),
        measure=_cost,
        private_outputs=(3, 4),
    ),
)
