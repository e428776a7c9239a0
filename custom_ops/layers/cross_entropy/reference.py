"""The linear layer and its cross-entropy in plain torch, with all the logits at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.cross_entropy import MOST_LOGITS, slice_width


def linear_cross_entropy_forward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
    most_logits: int = MOST_LOGITS,
) -> tuple[Tensor, Tensor, Tensor]:
    """A target that is neither a class nor ignored has a loss of NaN, and no gradient."""
    products = F.linear(x, weight, bias)
    logits = products.to(accumulator_dtype(x)) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    is_class = (target >= 0) & (target < len(weight))
    losses = F.cross_entropy(logits, target.long() * is_class, reduction="none", label_smoothing=label_smoothing)
    losses = losses.where(is_class, torch.nan).where(target != ignore_index, 0)
    row_max = logits.detach().amax(1, keepdim=True)
    lse = torch.cat((row_max, (logits.detach() - row_max).exp().sum(1, keepdim=True)), 1)
    return losses, lse, products.detach()[:, : slice_width(x, weight, most_logits)]


def linear_cross_entropy_backward(
    grad: Tensor, lse: Tensor, first_slice: Tensor, x: Tensor, weight: Tensor, target: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    bias, *settings, needs_x, needs_weight = rest
    grad_x, grad_weight, grad_bias = reference_gradients(
        lambda x, weight, bias: linear_cross_entropy_forward(x, weight, target, bias, *settings),
        (x, weight, bias),
        (grad,),
    )
    return grad_x if needs_x else None, grad_weight if needs_weight else None, grad_bias
