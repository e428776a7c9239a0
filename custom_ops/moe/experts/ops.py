"""Registration and autograd of the mixture-of-experts ops."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.moe.experts import combine, fused, grouped_gemm, reference, route, sort
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import experts as fake

moe_route = Op(fake.moe_route, reference.moe_route, route.moe_route)
moe_route_backward = Op(fake.moe_route_backward, reference.moe_route_backward, route.moe_route_backward)
moe_sort = Op(fake.moe_sort, reference.moe_sort, sort.moe_sort)
group_gemm = Op(fake.group_gemm, reference.group_gemm, grouped_gemm.group_gemm)
group_gemm_backward = Op(fake.group_gemm_backward, reference.group_gemm_backward, grouped_gemm.group_gemm_backward)
moe_combine = Op(fake.moe_combine, reference.moe_combine, combine.moe_combine)
moe_combine_backward = Op(fake.moe_combine_backward, reference.moe_combine_backward, combine.moe_combine_backward)
fused_moe_forward = Op(fake.fused_moe_forward, reference.fused_moe_forward, fused.fused_moe_forward)
fused_moe_step = Op(fake.fused_moe_step, reference.fused_moe_step, fused.fused_moe_step)
fused_moe_backward = Op(fake.fused_moe_backward, reference.fused_moe_backward, fused.fused_moe_backward)

_EXPERT_PARAMETERS = ("w13", "w2", "b13", "b2")


@composite
def moe_topk_softmax(gating_output: Tensor, topk: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Softmax routing: each token's `topk` largest probabilities in float32, descending, and their int32 ids."""
    return moe_route(gating_output, topk, "softmax", renormalize)


@composite
def fused_moe(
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
) -> Tensor:
    """Run each token through its gated experts, and sum the results with the routing weights."""
    return run_layer(x, w13, w2, topk_weights, topk_ids, b13, b2, activation, alpha, limit, up_offset, interleaved)


def run_layer(*arguments: Any, max_pairs: int | None = None) -> Tensor:
    """On all the arguments of `fused_moe`. It keeps the projection only if a gradient is wanted."""
    trains = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in arguments)
    return fused_moe_forward(*arguments, trains, max_pairs)[0]


@moe_route.gradient(saves=("logits", "chosen"), outputs=("weights", "chosen"))
def _moe_route_gradient(call: SimpleNamespace, grad: Tensor, _: None) -> dict[str, Tensor | None]:
    grad_logits = moe_route_backward(grad, call.logits, call.chosen, call.score, call.renormalize, call.scale, call.eps)
    # The bias only steers the choice, which has no slope.
    return {"logits": grad_logits, "bias": None}


@group_gemm.gradient(saves=("x", "weight", "sizes", "bias"))
def _group_gemm_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    grads = group_gemm_backward(grad, call.x, call.weight, call.sizes, call.bias, bool(call.needs - {"x"}))
    return dict(zip(("x", "weight", "bias"), grads, strict=True))


@moe_combine.gradient(saves=("rows", "topk_weights", "src_dst", "mask"))
def _moe_combine_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    grads = moe_combine_backward(grad, call.rows, call.topk_weights, call.src_dst, call.mask, call.scale)
    return dict(zip(("rows", "topk_weights"), grads, strict=True), residual=grad)


def register_gradient(forward: Op, backward: Op) -> None:
    """For ops with the arguments of `fused_moe_forward` and `fused_moe_backward`."""

    @forward.gradient(
        saves=("projection", "x", "topk_weights", "topk_ids", *_EXPERT_PARAMETERS),
        outputs=("out", "projection"),
        constant_outputs=("projection",),
    )
    def gradient(call: SimpleNamespace, grad: Tensor, _: None) -> dict[str, Tensor]:
        tensors = (call.x, call.w13, call.w2, call.topk_weights, call.topk_ids, call.b13, call.b2)
        gating = (call.activation, call.alpha, call.limit, call.up_offset, call.interleaved)
        # A graph traced for inference kept no projection, and may be differentiated all the same.
        projection = call.projection if call.keep_projection else forward(*tensors, *gating, True)[1]
        grads = backward(grad, projection, *tensors, *gating, not call.needs.isdisjoint(_EXPERT_PARAMETERS))
        return dict(zip(("x", "topk_weights", *_EXPERT_PARAMETERS), grads, strict=True))


register_gradient(fused_moe_forward, fused_moe_backward)
