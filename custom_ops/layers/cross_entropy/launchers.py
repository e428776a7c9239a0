"""The products on cuBLAS, a slice of the classes at a time, with the kernels between them.

Cutting the classes, and not the tokens, writes each row of the weight's gradient once. What is summed over the slices
is x's gradient, which is far smaller.
"""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.products import unrounded_linear
from opweld.custom_ops.layers.cross_entropy import config, kernels
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.fake_impls.checks import empty


def linear_cross_entropy_forward(
    outputs: tuple[Tensor, Tensor, Tensor], x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> None:
    """The first slice comes last, and so stays in the buffer for backward."""
    (losses, lse, buffer), (*settings, _) = outputs, rest
    for classes in reversed(_slices(len(weight), buffer.shape[1])):
        products = _linear(buffer, x, weight, bias, classes)
        arguments = _arguments(products, target, classes, len(weight), *settings)
        launch(kernels.cross_entropy_forward, len(x), x.device, losses=losses, lse=lse, **arguments)


def linear_cross_entropy_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    lse: Tensor,
    first_slice: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *rest: Any,
) -> None:
    (grad_x, grad_weight, grad_bias), (*settings, needs_x, needs_weight) = outputs, rest
    buffer, slices = empty(first_slice), _slices(len(weight), first_slice.shape[1])
    sum_for_x = torch.zeros_like(grad_x, dtype=torch.float32) if needs_x and len(slices) > 1 else None
    for classes in slices:
        products = _linear(buffer, x, weight, bias, classes) if classes.start else first_slice
        grads = buffer[:, : products.shape[1]]
        arguments = _arguments(products, target, classes, len(weight), *settings)
        launch(
            kernels.cross_entropy_backward,
            len(x) * ceil_div(products.shape[1], arguments["BLOCK_N"]),
            x.device,
            grad_products=strided(grads),
            grad=strided(grad),
            lse=contiguous(lse),
            **arguments,
        )
        if sum_for_x is not None:
            sum_for_x += unrounded_linear(grads, weight[classes].T)
        elif needs_x:
            torch.mm(grads, weight, out=grad_x)
        if needs_weight:
            torch.mm(grads.T, x, out=grad_weight[classes])
        if bias is not None:
            grad_bias[classes] = grads.sum(0)
    if sum_for_x is not None:
        grad_x.copy_(sum_for_x)


def _slices(classes: int, width: int) -> list[slice]:
    return [slice(first, min(first + width, classes)) for first in range(0, classes, width)]


def _linear(buffer: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, classes: slice) -> Tensor:
    out = buffer[:, : classes.stop - classes.start]
    if bias is None:
        return torch.mm(x, weight[classes].T, out=out)
    return torch.addmm(bias[classes], x, weight[classes].T, out=out)


def _arguments(
    products: Tensor,
    target: Tensor,
    classes: slice,
    class_count: int,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
) -> dict[str, Any]:
    block_n, num_warps = config.block_and_warps(products.shape[1])
    return {
        "products": strided(products),
        "target": strided(target),
        "width": products.shape[1],
        "first_class": classes.start,
        "classes": class_count,
        "ignore_index": ignore_index,
        "smoothing": float(label_smoothing) or None,
        "scale": float(logit_scale),
        "softcap": float(softcap) or None,
        "BLOCK_N": block_n,
        "num_warps": num_warps,
        # Fused into the subtraction of its row's maximum, a scaled logit would be unrounded where the maximum is not.
        "enable_fp_fusion": logit_scale == 1 and not softcap,
    }
