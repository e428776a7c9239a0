"""Training in FP8 in plain torch. In float64 nothing is rounded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.layers.quantize.reference import dequantized, quantize_blocks
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.fp8 import gradient_dtype
from opweld.fake_impls.quantize import SCALE_BLOCK


def _rounded(matrix: Tensor, rows: int, like: Tensor) -> Tensor:
    if like.dtype == torch.float64:
        return matrix.double()
    codes, scales, *_ = quantize_blocks(matrix, rows)
    assert codes is not None and scales is not None
    return dequantized(codes, scales, torch.float32)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, with a's scales by rows and b's by blocks."""
    return _rounded(a, 1, a) @ _rounded(b, SCALE_BLOCK, a).T


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), grad = ctx.saved_tensors, grads[0].to(ctx.saved_tensors[0].dtype)
        return product(grad, weight.T).to(x.dtype), product(grad.T, x.T).to(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _Product.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
    return (out if bias is None else out + bias).to(x.dtype)


def fp8_linear_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    second_weight: Tensor | None = None,
    second_bias: Tensor | None = None,
    third_weight: Tensor | None = None,
    third_bias: Tensor | None = None,
    up: Tensor | None = None,
    activation: str = "silu",
    keep_input: bool = True,
) -> tuple[Tensor | None, ...]:
    if up is not None:  # Rounded once, as in the kernel: a second rounding moves some values to another FP8 code.
        x = gated_activation(x.to(accumulator_dtype(x)), up.to(accumulator_dtype(x)), activation).to(x.dtype)
    layers = ((weight, bias), (second_weight, second_bias), (third_weight, third_bias))
    rows = x.detach().reshape(-1, x.shape[-1])
    kept = quantize_blocks(rows, 0, SCALE_BLOCK * keep_input)[2:]
    if x.dtype == torch.float64 and keep_input:
        kept = F.pad(rows.T, (0, -len(rows) % SCALE_BLOCK)), rows.new_ones(())
    return *(None if weight is None else linear(x, weight, bias) for weight, bias in layers), *kept


def fp8_linear_backward(
    grad: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    transposed: Tensor | None,
    transposed_scales: Tensor | None,
    input_grad: bool,
) -> tuple[Tensor | None, Tensor | None]:
    rows, grad_x, grad_weight = grad.reshape(-1, grad.shape[-1]), None, None
    if input_grad:
        grad_x = product(rows, weight.T).view(*grad.shape[:-1], weight.shape[1]).to(gradient_dtype(grad))
        grad_x = grad_x if residual is None else grad_x + residual
    if transposed is not None and transposed_scales is not None:
        x = dequantized(transposed, transposed_scales, accumulator_dtype(grad))[:, : len(rows)]
        grad_weight = _rounded(rows.T, 1, grad) @ x.T
    return grad_x, grad_weight
