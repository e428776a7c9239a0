"""The output layer's losses in plain torch, with all the logits at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.cross_entropy import FEWER_LOGITS, MOST_LOGITS, slice_width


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
    products, logits = _logits(x, weight, bias, logit_scale, softcap)
    is_class = (target >= 0) & (target < len(weight))
    losses = F.cross_entropy(logits, target.long() * is_class, reduction="none", label_smoothing=label_smoothing)
    losses = losses.where(is_class, torch.nan).where(target != ignore_index, 0)
    return losses, _lse(logits), products.detach()[:, : slice_width(x, weight, most_logits)]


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


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float) -> tuple[Tensor, Tensor]:
    """The linear layer's output, and the logits."""
    products = F.linear(x, weight, bias)
    return products, _scaled(products, scale, softcap)


def _scaled(products: Tensor, scale: float, softcap: float) -> Tensor:
    logits = products.to(accumulator_dtype(products)) * scale
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _lse(logits: Tensor) -> Tensor:
    row_max = logits.detach().amax(1, keepdim=True)
    return torch.cat((row_max, (logits.detach() - row_max).exp().sum(1, keepdim=True)), 1)


def _expected(log_p: Tensor, values: Tensor) -> Tensor:
    """A class that is ruled out adds nothing."""
    return (log_p.exp() * values.where(log_p != -torch.inf, 0)).sum(1)


def linear_log_probs_forward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    count: Tensor | None = None,
    ignore_index: int | None = None,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
    most_logits: int = FEWER_LOGITS,
    keeps_slopes: bool = False,
) -> tuple[Tensor, ...]:
    counts = torch.arange(len(x), device=x.device) < (len(x) if count is None else count)
    counts = counts if ignore_index is None else counts & (target != ignore_index)
    is_class = (target >= 0) & (target < len(weight))

    def results(products: Tensor) -> tuple[Tensor, ...]:
        logits = _scaled(products, logit_scale, softcap)
        log_p = logits.log_softmax(1)
        log_probs = log_p.gather(1, (target.long() * is_class)[:, None])[:, 0].where(is_class, torch.nan)
        floats = (log_probs, -_expected(log_p, log_p), logits.detach().mean(1))
        return *(each.where(counts, 0) for each in floats), logits.argmax(1).where(counts, -1), _lse(logits)

    found = results(products := F.linear(x, weight, bias))
    if not keeps_slopes:
        return *found, products.detach()[:, : slice_width(x, weight, most_logits)]
    # Widened, since float16 would lose the small probabilities.
    wide = products.detach().to(accumulator_dtype(x))
    (slopes,) = reference_gradients(results, (wide,), (torch.ones_like(found[0]),))
    assert slopes is not None
    return *found, slopes @ weight.detach().to(wide.dtype)


def linear_log_probs_backward(grad: Tensor, grad_entropy: Tensor | None, *rest: Any) -> tuple[Tensor | None, ...]:
    x, weight, target, bias, *settings, needs_x, needs_weight = rest[3:]
    grad_x, grad_weight, grad_bias = reference_gradients(
        lambda x, weight, bias: linear_log_probs_forward(x, weight, target, bias, *settings),
        (x, weight, bias),
        (grad, grad_entropy),
    )
    return grad_x if needs_x else None, grad_weight if needs_weight else None, grad_bias


def linear_kl_div_forward(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
    teacher_softcap: float = 0.0,
    reverse: bool = False,
    most_logits: int = FEWER_LOGITS,
) -> tuple[Tensor, Tensor]:
    student = _logits(x, weight, bias, logit_scale, softcap)[1]
    teacher = _logits(teacher_x, teacher_weight, teacher_bias, logit_scale, teacher_softcap)[1].detach()
    of_p, of_q = (student, teacher) if reverse else (teacher, student)
    log_p = of_p.log_softmax(1)
    return _expected(log_p, log_p - of_q.log_softmax(1)), torch.cat((_lse(of_p), _lse(of_q)), 1)


def linear_kl_div_backward(grad: Tensor, divergences: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    x, weight, teacher_x, teacher_weight, bias, *settings, needs_x, needs_weight = rest
    grad_x, grad_weight, grad_bias = reference_gradients(
        lambda x, weight, bias: linear_kl_div_forward(x, weight, teacher_x, teacher_weight, bias, *settings),
        (x, weight, bias),
        (grad,),
    )
    return grad_x if needs_x else None, grad_weight if needs_weight else None, grad_bias
