"""The activations' second derivatives. They are seldom needed, so they are plain torch, which goes on to any order."""

import math

import torch
from torch import Tensor

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def curvature(x: Tensor, function: str) -> Tensor:
    if function == "relu":
        return torch.zeros_like(x)
    if function == "gelu":
        return (2 - x * x) * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    # The others have a gate, `sigmoid(inner(x))`.
    if function == "gelu_tanh":
        inner = _TANH_SCALE * x * (1 + _TANH_CUBIC * x * x)
        slope, bend = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x), 6 * _TANH_SCALE * _TANH_CUBIC * x
    else:
        inner, slope, bend = x, torch.ones_like(x), torch.zeros_like(x)
    gate, rest = inner.sigmoid(), (-inner).sigmoid()
    gate_slope, gate_bend = gate * rest * slope, gate * rest * (bend + slope * slope * (rest - gate))
    return gate_bend if function == "sigmoid" else 2 * gate_slope + x * gate_bend
