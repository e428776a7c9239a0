"""RMS norm and layer norm, alone and fused with the residual add, a gate or a modulation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks, absent, broadcasts_over_rows, empty


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """RMS norm over the last dimension, with the gain `weight_offset + weight`.

    The defaults compute `(normed * weight).to(dtype)`, as gpt-oss does.

    Args:
        x: [..., D].
        weight: [D], or None for no gain. It may be float32 beside a 16-bit x.
        eps: Added to the mean square.
        weight_offset: 1.0 gives Gemma's `(normed * (1 + weight)).to(dtype)`.
        round_before_weight: True gives Llama's `normed.to(dtype) * weight`.
        out_dtype: The result's dtype; x's by default.
    """
    check_norm("rms_norm", x, None, x.shape[-1:], weight, None, eps, out_dtype)
    return empty(x, dtype=out_dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """RMS norm of `x + residual`, and that sum, in one kernel.

    x and `residual` are [..., D], and may differ in dtype. The other arguments are those of `rms_norm`.

    Returns:
        `(normed, x + residual)`. The sum has the promoted dtype, as does `normed` unless `out_dtype` is given.
    """
    check_norm("add_rms_norm", x, residual, x.shape[-1:], weight, None, eps, out_dtype)
    return _normed_and_sum(x, residual, out_dtype)


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Layer norm over the trailing dimensions."""
    check_norm("layer_norm", x, None, normalized_shape, weight, bias, eps, out_dtype)
    return empty(x, dtype=out_dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Layer norm of `x + residual`, and that sum."""
    check_norm("add_layer_norm", x, residual, normalized_shape, weight, bias, eps, out_dtype)
    return _normed_and_sum(x, residual, out_dtype)


def norm_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    center: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of any norm for the tensor that was normalised, the weight and the bias."""
    checks = check_norm("norm_backward", x, None, normalized_shape, weight, bias, eps, None)
    checks.tensor("grad", grad, shape=x.shape)
    checks.tensor("grad_sum", grad_sum, shape=x.shape)
    return empty(x), absent(x) if weight is None else empty(weight), absent(x) if bias is None else empty(bias)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str = "silu",
    round_before_weight: bool = False,
) -> Tensor:
    """RMS norm over the last dimension, times `activation(gate)`.

    Args:
        x: [..., D]. The result has its shape and dtype.
        gate: Shaped as x. A [B, T, heads, D] slice of a wider projection is read in place.
        weight: [D], or None for no gain. It may be float32 beside a 16-bit x.
        eps: Added to the mean square.
        activation: "silu" or "sigmoid".
        round_before_weight: Rounds the norm to x's dtype before the weight is applied, as Qwen3.5 and Qwen3-Next do.
    """
    _check_gated("gated_rms_norm", x, gate, weight, eps, activation)
    return empty(x)


def gated_rms_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of gated_rms_norm for x, the gate and the weight."""
    _check_gated("gated_rms_norm_backward", x, gate, weight, eps, activation).tensor("grad", grad, shape=x.shape)
    return empty(x), empty(gate), absent(x) if weight is None else empty(weight)


def modulated_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    center: bool = True,
    scale_offset: float = 1.0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Adaptive norm (adaLN), `norm(x) * (1 + scale) + shift`, in one kernel. For inference: it has no gradient.

    Args:
        x: [..., D].
        scale, shift: [..., D], which broadcast to x: [B, 1, D] for each sample, or [B, S, D] for each token. They may
            be float32 beside a 16-bit x. Chunks of a wider projection are read in place. `shift` may be None.
        eps: Added to the variance, or to the mean square.
        center: True for a layer norm, and False for an RMS norm.
        scale_offset: Takes the place of the 1.
        weight, bias: [D]. The norm's own, which are applied first.
        out_dtype: The result's dtype; x's by default.
    """
    checks = check_norm("modulated_norm", x, None, x.shape[-1:], weight, bias, eps, out_dtype)
    check_modulation(checks, x, scale=scale, shift=shift)
    return empty(x, dtype=out_dtype)


def add_modulated_norm(
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    center: bool = True,
    scale_offset: float = 1.0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`modulated_norm` of `residual + gate * x`, and that sum, in one kernel. For inference: it has no gradient.

    x and `residual` have one shape. `gate` broadcasts to it as `scale` does, or is None. The other arguments are those
    of `modulated_norm`.

    Returns:
        `(normed, sum)`. Both have the promoted dtype of x and `residual`, unless `out_dtype` is given for `normed`.
    """
    checks = check_norm("add_modulated_norm", x, residual, x.shape[-1:], weight, bias, eps, out_dtype)
    check_modulation(checks, x, gate=gate, scale=scale, shift=shift)
    return _normed_and_sum(x, residual, out_dtype)


def check_input_norm(checks: Checks, x: Tensor, norm_weight: Tensor | None, eps: float | None) -> None:
    """The RMS norm that another op applies to its input, if it is given an `eps`."""
    if norm_weight is not None and eps is None:
        raise checks.refuse("eps", None, "given along with norm_weight")
    checks.tensor("norm_weight", norm_weight, shape=x.shape[-1:])
    checks.not_negative("eps", eps)


def _normed_and_sum(x: Tensor, residual: Tensor, out_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    total = empty(x, dtype=torch.promote_types(x.dtype, residual.dtype))
    return empty(total, dtype=out_dtype), total


def check_modulation(checks: Checks, x: Tensor, **operands: Tensor | None) -> None:
    for name, operand in operands.items():
        checks.tensor(name, operand)
        if operand is not None and not broadcasts_over_rows(operand, x):
            needed = f"of a shape that ends in {x.shape[-1]} and broadcasts to x's, {list(x.shape)}"
            raise checks.refuse(name, f"of shape {list(operand.shape)}", needed)


def _check_gated(op: str, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str) -> Checks:
    checks = check_norm(op, x, None, x.shape[-1:], weight, None, eps, None)
    checks.tensor("gate", gate, shape=x.shape)
    checks.choice("activation", activation, ("silu", "sigmoid"))
    return checks


def check_norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x)
    if x.dim() == 0:
        raise checks.refuse("x", "a scalar", "a tensor of one dimension or more")
    if not normalized_shape or tuple(x.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        raise checks.refuse("normalized_shape", list(normalized_shape), f"the end of x's shape {list(x.shape)}")
    checks.tensor("residual", residual, shape=x.shape)
    checks.tensor("weight", weight, shape=normalized_shape)
    checks.tensor("bias", bias, shape=normalized_shape)
    checks.not_negative("eps", eps)
    checks.dtype("out_dtype", out_dtype)
    return checks
