"""Losses and log-probabilities straight from an output layer's input, with no tensor of all the logits."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks
from opweld.fake_impls.cross_entropy import FEWER_LOGITS, MOST_LOGITS
from opweld.functional.wrapping import autocast

_ops = torch.ops.opweld


class LogProbs(NamedTuple):
    """What `linear_log_probs` returns. Each has the shape of the targets."""

    log_probs: Tensor
    entropy: Tensor
    top_token: Tensor


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    most_logits: int = MOST_LOGITS,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target)` over the last axis, in float32, without holding all the logits.

    The products run on cuBLAS, and cast under autocast.

    Args:
        x: [..., inputs].
        weight, bias: [classes, inputs] and [classes], for up to 2^30 classes.
        target: [...], of integers. One that is neither a class nor ignored gives NaN.
        ignore_index, reduction, label_smoothing: As in torch.
        logit_scale, softcap: The logits are scaled, and then become `softcap * tanh(logits / softcap)`.
        most_logits: The logits held at once, 2^29 by default, and at least 128 classes' worth. Backward holds twice as
            many. If there are more, the classes are taken in chunks, and backward computes all but the first again.
            That adds up to one product to the three that training needs.
    """
    checks = Checks("linear_cross_entropy", x.device)
    checks.choice("reduction", reduction, ("mean", "sum", "none"))
    checks.tensor("x", x, shape=(*x.shape[:-1], "inputs"))
    checks.tensor("target", target, INDICES, x.shape[:-1])
    operands = (_rows(x), autocast(weight), target.flatten())
    settings = (ignore_index, label_smoothing, logit_scale, softcap or 0.0, most_logits)
    losses, _, _ = _ops.linear_cross_entropy_forward(*operands, _cast(bias), *settings)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    most_logits: int = FEWER_LOGITS,
) -> LogProbs:
    """Each target's log-probability under `softmax(linear(x, weight, bias) / temperature)`, without all the logits.

    It casts under autocast, and never waits for the device. If only x needs a gradient, forward computes that of
    `log_probs` too, so that no logit is computed twice.

    Args:
        x: [..., inputs].
        weight, bias: [classes, inputs] and [classes], for up to 2^30 classes.
        targets: [...], of integers. One that is neither a class nor ignored gives NaN.
        ignore_index: Rows with this target are not computed. Their results are 0, and their `top_token` is -1. With
            None, the products run on cuBLAS.
        logit_scale, softcap: As in `linear_cross_entropy`. The temperature divides what they give.
        most_logits: The logits held at once, 2^27 by default, and at least one row's or 128 classes' worth. Backward
            may hold twice as many.

    Returns:
        `log_probs` and `entropy` in float32, both with gradients, and `top_token`, the first of the likeliest classes.
    """
    checks = Checks("linear_log_probs", x.device)
    checks.tensor("x", x, shape=(*x.shape[:-1], "inputs"))
    checks.tensor("targets", targets, INDICES, x.shape[:-1])
    _check_temperature(checks, temperature)
    rows, flat, count, places = _rows(x), targets.flatten(), None, None
    if ignore_index is not None:
        counts = flat != ignore_index
        count, so_far, every = counts.sum(), counts.cumsum(0), torch.arange(len(flat), device=x.device)
        places = torch.where(counts, so_far - 1, count + every - so_far)
        order = torch.empty_like(places).index_copy(0, places, every)
        rows, flat = rows.index_select(0, order), flat[order]
    settings = (logit_scale / temperature, (softcap or 0.0) / temperature, most_logits)
    log_probs, entropy, _, top_token = row_statistics(rows, weight, flat, bias, count, *settings)
    found = (log_probs, entropy, top_token)
    return LogProbs(*((each if places is None else each.index_select(0, places)).view(targets.shape) for each in found))


def row_statistics(
    rows: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    count: Tensor | None,
    logit_scale: float,
    softcap: float,
    most_logits: int = FEWER_LOGITS,
) -> tuple[Tensor, ...]:
    """The log-probability, the entropy, the mean logit and the top class of each row."""
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    keeps_slopes = torch.is_grad_enabled() and rows.requires_grad and is_frozen
    operands = (autocast(rows), autocast(weight), targets, _cast(bias), count, None)
    return _ops.linear_log_probs_forward(*operands, logit_scale, softcap, most_logits, keeps_slopes)[:4]


def linear_kl_div(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    most_logits: int = FEWER_LOGITS,
) -> Tensor:
    """Each row's KL divergence between two output layers, for distillation, without all the logits of either.

    It is `sum(p * log(p / q))` in float32, where p is the teacher's softmax and q the student's. Only the student gets
    gradients. The products run on cuBLAS, and cast under autocast.

    Args:
        x, teacher_x: [..., inputs], each with its own number of inputs. The result is [...].
        weight, teacher_weight, bias, teacher_bias: [classes, inputs] and [classes].
        temperature: Divides both logits. The result is not multiplied by its square.
        reverse: p is the student's softmax, and q the teacher's.
        softcap, teacher_softcap: As in `linear_cross_entropy`.
        most_logits: The logits of each layer that are held at once, 2^27 by default. Backward computes them again.
    """
    checks = Checks("linear_kl_div", x.device)
    checks.tensor("x", x, shape=(*x.shape[:-1], "inputs"))
    checks.tensor("teacher_x", teacher_x, shape=(*x.shape[:-1], "inputs"))
    _check_temperature(checks, temperature)
    teacher = (_rows(teacher_x).detach(), autocast(teacher_weight.detach()))
    biases = (_cast(bias), _cast(None if teacher_bias is None else teacher_bias.detach()))
    settings = (1 / temperature, (softcap or 0.0) / temperature, (teacher_softcap or 0.0) / temperature, reverse)
    found = _ops.linear_kl_div_forward(_rows(x), autocast(weight), *teacher, *biases, *settings, most_logits)
    return found[0].view(x.shape[:-1])


def _rows(x: Tensor) -> Tensor:
    return autocast(x[None].flatten(0, -2))


def _cast(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else autocast(bias)


def _check_temperature(checks: Checks, temperature: float) -> None:
    if not temperature > 0:
        raise checks.refuse("temperature", temperature, "positive")
