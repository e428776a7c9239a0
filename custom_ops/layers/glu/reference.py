"""Gated activations in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.runtime.registration import reference_gradients


def gated_activation(
    gate: Tensor,
    up: Tensor,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        activated = F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)
    else:
        activated = F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    return activated * (up + up_offset)


def gated_activation_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, alpha: float, limit: float | None, up_offset: float
) -> tuple[Tensor | None, ...]:
    return reference_gradients(
        lambda gate, up: gated_activation(gate, up, activation, alpha, limit, up_offset), (gate, up), (grad,)
    )
