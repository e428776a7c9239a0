"""Test and benchmark cases of the gated activations."""

import torch

from opweld.custom_ops.layers.glu import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal


def sample_gating(draw: Draw) -> Arguments:
    """SwiGLU, both GeGLUs, and gpt-oss's and DeepSeek-V4's forms with limits that small inputs reach."""
    return draw.choice(
        {},
        {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0},
        {"activation": "gelu_tanh"},
        {"activation": "gelu"},
        {"limit": 1.0},
    )


def _sample(draw: Draw) -> Arguments:
    shape = draw.choice((3, 96), (2, 5, 7), (), (1,), (0, 8), (4, 0), (3, 2048), (19, 300))
    return {"gate": draw.floats(shape, scale=draw.choice(1.0, 20.0)), "up": draw.floats(shape), **sample_gating(draw)}


def _workload(device: torch.device) -> Arguments:
    return {"gate": normal(device, 8192, 14336), "up": normal(device, 8192, 14336)}


CASES = (OpCase.of(ops.gated_activation, _sample, {"8192x14336": _workload}, differentiable=("gate", "up")),)
