"""Registration and autograd of the output layer's losses."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.cross_entropy import divergence, launchers, reference
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import cross_entropy as fake

linear_cross_entropy_forward = Op(
    fake.linear_cross_entropy_forward, reference.linear_cross_entropy_forward, launchers.linear_cross_entropy_forward
)
linear_cross_entropy_backward = Op(
    fake.linear_cross_entropy_backward, reference.linear_cross_entropy_backward, launchers.linear_cross_entropy_backward
)
linear_log_probs_forward = Op(
    fake.linear_log_probs_forward, reference.linear_log_probs_forward, launchers.linear_log_probs_forward
)
linear_log_probs_backward = Op(
    fake.linear_log_probs_backward, reference.linear_log_probs_backward, launchers.linear_log_probs_backward
)
linear_kl_div_forward = Op(
    fake.linear_kl_div_forward, reference.linear_kl_div_forward, divergence.linear_kl_div_forward
)
linear_kl_div_backward = Op(
    fake.linear_kl_div_backward, reference.linear_kl_div_backward, divergence.linear_kl_div_backward
)


@linear_cross_entropy_forward.gradient(
    saves=("lse", "first_slice", "x", "weight", "target", "bias"),
    outputs=("losses", "lse", "first_slice"),
    constant_outputs=("lse", "first_slice"),
)
def _linear_cross_entropy_gradient(call: SimpleNamespace, grad: Tensor, *_: None) -> dict[str, Tensor]:
    grads = linear_cross_entropy_backward(
        *(grad, call.lse, call.first_slice, call.x, call.weight, call.target, call.bias),
        *(call.ignore_index, call.label_smoothing, call.logit_scale, call.softcap),
        *("x" in call.needs, "weight" in call.needs),
    )
    return dict(zip(("x", "weight", "bias"), grads, strict=True))


@linear_log_probs_forward.gradient(
    saves=("entropy", "lse", "kept", "x", "weight", "target", "bias", "count"),
    outputs=("log_probs", "entropy", "mean_logits", "top_class", "lse", "kept"),
    constant_outputs=("mean_logits", "top_class", "lse", "kept"),
)
def _linear_log_probs_gradient(
    call: SimpleNamespace, grad: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> dict[str, Tensor]:
    grad = torch.zeros_like(call.entropy) if grad is None else grad
    if call.keeps_slopes and grad_entropy is None and call.needs == {"x"}:
        return {"x": (grad[:, None] * call.kept).to(call.x.dtype)}
    head = (call.x, call.weight, call.target, call.bias, call.count)
    settings = (call.ignore_index, call.logit_scale, call.softcap, call.most_logits)
    entropy, lse, first_slice = call.entropy, call.lse, call.kept
    if call.keeps_slopes:
        # Forward cut the tokens, and backward cuts the classes. A logit that is rounded another way would not cancel
        # with the first pass's maximum.
        again = linear_log_probs_forward(*head, *settings, False)
        entropy, lse, first_slice = again[1], again[4], again[5]
    grads = linear_log_probs_backward(
        *(grad, grad_entropy, entropy, lse, first_slice, *head, *settings),
        *("x" in call.needs, "weight" in call.needs),
    )
    return dict(zip(("x", "weight", "bias"), grads, strict=True))


@linear_kl_div_forward.gradient(
    saves=("divergences", "lse", "x", "weight", "teacher_x", "teacher_weight", "bias", "teacher_bias"),
    outputs=("divergences", "lse"),
    constant_outputs=("lse",),
)
def _linear_kl_div_gradient(call: SimpleNamespace, grad: Tensor, _: None) -> dict[str, Tensor]:
    grads = linear_kl_div_backward(
        *(grad, call.divergences, call.lse, call.x, call.weight, call.teacher_x, call.teacher_weight),
        *(call.bias, call.teacher_bias, call.logit_scale, call.softcap, call.teacher_softcap, call.reverse),
        *(call.most_logits, "x" in call.needs, "weight" in call.needs),
    )
    return dict(zip(("x", "weight", "bias"), grads, strict=True))


class _AsLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return rows.view(*x.shape[:-1], rows.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grads[0].reshape(-1, grads[0].shape[-1])
        grad_x = grads[0] @ weight.to(rows.dtype) if needs[0] else None
        grad_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(rows.dtype) if needs[1] else None
        return None, grad_x, grad_weight, rows.sum(0) if needs[2] else None


@composite
def as_linear(rows: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear(x, weight, bias)` with its gradients, given its `rows`, which another op has computed."""
    return _AsLinear.apply(rows, x, weight, bias)
