"""Linear layers and experts that multiply in FP8, forward and backward, over weights of 16 or 32 bits.

Activations and gradients have a scale for every 128 values of a row, and weights for every block of 128 x 128.
"""

import torch
from torch import Tensor

from opweld.fake_impls import experts
from opweld.fake_impls.checks import Checks, absent, empty
from opweld.fake_impls.dense import check_input
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.quantize import E4M3, SCALE_BLOCK, blocks_and_scales, blocks_in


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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Up to three linear layers in FP8 on one input, which with `up` is the gated activation of x and that.

    The last two results are the input's transposed codes and their scales, which the weights' gradients need.
    """
    checks = check_input("fp8_linear", x, None, None)
    checks.tensor("up", up, (x.dtype,), x.shape)
    check_activation(checks, activation, 1.0, None)
    if third_weight is not None and second_weight is None:
        raise checks.refuse("second_weight", None, "given along with third_weight")
    codes, scales = blocks_and_scales(x, _transposed_shape(x), SCALE_BLOCK * keep_input)
    return (
        _projected(checks, x, "", weight, bias),
        _projected(checks, x, "second_", second_weight, second_bias),
        _projected(checks, x, "third_", third_weight, third_bias),
        empty(codes, dtype=torch.float64) if x.dtype == torch.float64 else codes,
        scales,
    )


def fp8_linear_backward(
    grad: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    transposed: Tensor | None,
    transposed_scales: Tensor | None,
    input_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Gradients of a layer of fp8_linear: its input's, plus a residual, and given the input's codes its weight's.

    Those of float16 come in bfloat16. Its rounding is lost in that of FP8, and neither a partial sum nor a wider
    weight's gradient can overflow it.
    """
    checks = check_input("fp8_linear_backward", grad, None, None)
    checks.tensor("weight", weight, shape=(grad.shape[-1], "inputs"))
    shape, codes = (*grad.shape[:-1], weight.shape[1]), (weight.shape[1], _transposed_shape(grad)[1])
    dtype = gradient_dtype(grad)
    checks.tensor("residual", residual, (dtype,), shape)
    checks.tensor("transposed", transposed, (E4M3, torch.float64), codes)
    checks.tensor("transposed_scales", transposed_scales, (torch.float32,), [*map(blocks_in, codes)])
    grad_weight = absent(grad) if transposed is None else empty(grad, weight.shape, dtype)
    return empty(grad, shape, dtype) if input_grad else absent(grad), grad_weight


def gradient_dtype(grad: Tensor) -> torch.dtype:
    return torch.bfloat16 if grad.dtype == torch.float16 else grad.dtype


def fp8_moe_forward(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    keep_projection: bool = True,
) -> tuple[Tensor, Tensor]:
    """`fused_moe_forward` with its products in FP8."""
    gating = (activation, alpha, limit, up_offset, interleaved)
    return experts.fused_moe_forward(x, w13, w2, topk_weights, topk_ids, b13, b2, *gating, keep_projection)


def fp8_moe_backward(
    grad: Tensor,
    projection: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    activation: str,
    alpha: float,
    limit: float | None,
    up_offset: float,
    interleaved: bool,
    weight_grads: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`fused_moe_backward` with its products in FP8."""
    layer, gating = (x, w13, w2, topk_weights, topk_ids, b13, b2), (activation, alpha, limit, up_offset, interleaved)
    return experts.fused_moe_backward(grad, projection, *layer, *gating, weight_grads)


def _transposed_shape(x: Tensor) -> tuple[int, int]:
    return x.shape[-1], blocks_in(x.numel() // x.shape[-1]) * SCALE_BLOCK


def _projected(checks: Checks, x: Tensor, prefix: str, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        if bias is not None:
            raise checks.refuse(f"{prefix}weight", None, f"given along with {prefix}bias")
        return absent(x)
    checks.tensor(f"{prefix}weight", weight, shape=("outputs", x.shape[-1]))
    checks.between(f"the number of {prefix}weight's outputs", weight.shape[0], 1, 2**30)
    checks.tensor(f"{prefix}bias", bias, shape=weight.shape[:1])
    return empty(x, (*x.shape[:-1], weight.shape[0]))
