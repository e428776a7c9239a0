"""The activations' second derivatives. They are seldom needed, so they are plain torch, which goes on to any order."""

import math

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.gelu import GELU_CUBIC, GELU_LINEAR


def curvature(x: Tensor, function: str) -> Tensor:
    if function == "relu":
        return torch.zeros_like(x)
    if function == "gelu":
        return (2 - x * x) * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    # The others have a gate, `sigmoid(inner(x))`.
    if function == "gelu_tanh":
        linear, cubic = GELU_LINEAR.value, GELU_CUBIC.value
        inner, slope, bend = x * (linear + cubic * x * x), linear + 3 * cubic * x * x, 6 * cubic * x
    else:
        inner, slope, bend = x, torch.ones_like(x), torch.zeros_like(x)
    gate, rest = inner.sigmoid(), (-inner).sigmoid()
    gate_slope, gate_bend = gate * rest * slope, gate * rest * (bend + slope * slope * (rest - gate))
    return gate_bend if function == "sigmoid" else 2 * gate_slope + x * gate_bend
