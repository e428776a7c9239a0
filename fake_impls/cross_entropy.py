"""An output layer and functions of its logits, which exist only a slice at a time.

x is [tokens, inputs], and the weight [classes, inputs]. The logits are `logit_scale * linear(x)`, and with a softcap
`softcap * tanh(logits / softcap)`. A token's `lse` is its log-sum-exp in two parts, the largest logit and the sum of
exponentials below it. As one number it would be rounded at the size of the logits, and every probability with it.
"""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, accumulator_dtype, empty

MAX_CLASSES = 2**30
ALL_LOGITS, MOST_LOGITS, FEWER_LOGITS = 2**62, 2**29, 2**27
# Slices start at multiples of this, which keeps cuBLAS's operands aligned.
CLASS_STEP = 128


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
    """Each token's loss; and for backward, its log-sum-exp and the first slice of the linear layer's output."""
    checks = _check("linear_cross_entropy", x, weight, target, bias, label_smoothing, softcap)
    checks.between("most_logits", most_logits, 1, ALL_LOGITS)
    losses = empty(x, x.shape[:1], accumulator_dtype(x))
    return losses, empty(losses, (x.shape[0], 2)), empty(x, (x.shape[0], slice_width(x, weight, most_logits)))


def slice_width(x: Tensor, weight: Tensor, most_logits: int) -> int:
    if most_logits == ALL_LOGITS:  # So that it is known for any number of tokens.
        return weight.shape[0]
    steps = torch.sym_max(most_logits // CLASS_STEP // torch.sym_max(x.shape[0], 1), 1)
    return torch.sym_min(weight.shape[0], steps * CLASS_STEP)


def linear_cross_entropy_backward(
    grad: Tensor,
    lse: Tensor,
    first_slice: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of linear_cross_entropy_forward for x, the weight and the bias."""
    checks = _check("linear_cross_entropy_backward", x, weight, target, bias, label_smoothing, softcap)
    checks.tensor("grad", grad, shape=target.shape)
    checks.tensor("lse", lse, (accumulator_dtype(x),), (x.shape[0], 2))
    checks.tensor("first_slice", first_slice, (x.dtype,), (x.shape[0], "classes of a slice"))
    if isinstance(width := first_slice.shape[1], int):
        checks.between("the width of first_slice", width, 1, weight.shape[0])
    return _gradients(x, weight, bias, needs_x, needs_weight)


def _check(
    op: str,
    x: Tensor,
    weight: Tensor,
    target: Tensor | None,
    bias: Tensor | None,
    label_smoothing: float,
    softcap: float,
) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, shape=("tokens", "inputs"))
    checks.tensor("weight", weight, (x.dtype,), ("classes", x.shape[1]))
    checks.between("the number of classes", weight.shape[0], 1, MAX_CLASSES)
    checks.tensor("target", target, INDICES, x.shape[:1])
    checks.tensor("bias", bias, (x.dtype,), weight.shape[:1])
    checks.share("label_smoothing", label_smoothing)
    checks.not_negative("softcap", softcap)
    return checks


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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each token's log-probability, entropy, mean logit and top class; and for backward its `lse` and one thing more.

    That is the first slice of the logits, or with `keeps_slopes` the log-probability's gradient for x. Only the first
    `count` tokens are computed. The others, and the ignored ones, have zeros and a top class of -1.
    """
    checks = _check("linear_log_probs", x, weight, target, bias, 0.0, softcap)
    checks.tensor("count", count, INDICES, ())
    checks.between("most_logits", most_logits, 1, ALL_LOGITS)
    floats = [empty(x, x.shape[:1], accumulator_dtype(x)) for _ in range(3)]
    width = x.shape[1] if keeps_slopes else slice_width(x, weight, most_logits)
    kept = empty(floats[0] if keeps_slopes else x, (x.shape[0], width))
    return *floats, empty(x, x.shape[:1], torch.int64), empty(floats[0], (x.shape[0], 2)), kept  # type: ignore[return-value]


def linear_log_probs_backward(
    grad: Tensor,
    grad_entropy: Tensor | None,
    entropy: Tensor,
    lse: Tensor,
    first_slice: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    count: Tensor | None,
    ignore_index: int | None,
    logit_scale: float,
    softcap: float,
    most_logits: int,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of linear_log_probs_forward for x, the weight and the bias."""
    checks = _check("linear_log_probs_backward", x, weight, target, bias, 0.0, softcap)
    for name, tensor in (("grad", grad), ("grad_entropy", grad_entropy), ("entropy", entropy)):
        checks.tensor(name, tensor, shape=target.shape)
    checks.tensor("count", count, INDICES, ())
    checks.tensor("lse", lse, (accumulator_dtype(x),), (x.shape[0], 2))
    checks.tensor("first_slice", first_slice, (x.dtype,), (x.shape[0], slice_width(x, weight, most_logits)))
    return _gradients(x, weight, bias, needs_x, needs_weight)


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
    """Each token's KL divergence of a student's softmax from a teacher's; and for backward, the `lse` of both."""
    checks = _check("linear_kl_div", x, weight, None, bias, 0.0, softcap)
    _check_teacher(checks, x, weight, teacher_x, teacher_weight, teacher_bias, teacher_softcap, most_logits)
    divergences = empty(x, x.shape[:1], accumulator_dtype(x))
    return divergences, empty(divergences, (x.shape[0], 4))


def linear_kl_div_backward(
    grad: Tensor,
    divergences: Tensor,
    lse: Tensor,
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    logit_scale: float,
    softcap: float,
    teacher_softcap: float,
    reverse: bool,
    most_logits: int,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of linear_kl_div_forward for the student's x, weight and bias."""
    checks = _check("linear_kl_div_backward", x, weight, None, bias, 0.0, softcap)
    _check_teacher(checks, x, weight, teacher_x, teacher_weight, teacher_bias, teacher_softcap, most_logits)
    checks.tensor("grad", grad, shape=x.shape[:1])
    checks.tensor("divergences", divergences, (accumulator_dtype(x),), x.shape[:1])
    checks.tensor("lse", lse, (accumulator_dtype(x),), (x.shape[0], 4))
    return _gradients(x, weight, bias, needs_x, needs_weight)


def _check_teacher(
    checks: Checks,
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    softcap: float,
    most_logits: int,
) -> None:
    checks.tensor("teacher_x", teacher_x, (x.dtype,), (x.shape[0], "inputs"))
    checks.tensor("teacher_weight", teacher_weight, (x.dtype,), (weight.shape[0], teacher_x.shape[1]))
    checks.tensor("teacher_bias", teacher_bias, (x.dtype,), weight.shape[:1])
    checks.not_negative("teacher_softcap", softcap)
    checks.between("most_logits", most_logits, 1, ALL_LOGITS)


def _gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, needs_x: bool, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad_bias = absent(x) if bias is None else empty(bias)
    return empty(x) if needs_x else absent(x), empty(weight) if needs_weight else absent(x), grad_bias
