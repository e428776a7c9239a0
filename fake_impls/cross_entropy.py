"""A linear layer and the cross-entropy of its logits, which exist only a slice of the classes at a time.

x is [tokens, inputs], and the weight [classes, inputs]. The logits are `logit_scale * linear(x)`, and with a softcap
`softcap * tanh(logits / softcap)`. A token's `lse` is its log-sum-exp in two parts, the largest logit and the sum of
exponentials below it. As one number it would be rounded at the size of the logits, and every probability with it.
"""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, accumulator_dtype, empty

MAX_CLASSES = 2**30
MOST_LOGITS = 2**29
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
    checks.between("most_logits", most_logits, 1, 2**62)
    losses = empty(x, x.shape[:1], accumulator_dtype(x))
    return losses, empty(losses, (x.shape[0], 2)), empty(x, (x.shape[0], slice_width(x, weight, most_logits)))


def slice_width(x: Tensor, weight: Tensor, most_logits: int) -> int:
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
    grad_bias = absent(x) if bias is None else empty(bias)
    return empty(x) if needs_x else absent(x), empty(weight) if needs_weight else absent(x), grad_bias


def _check(
    op: str, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, label_smoothing: float, softcap: float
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
