"""Mixture of experts in plain torch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.layers.norm.reference import input_norm
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _scored(values: Tensor, score: str) -> Tensor:
    if score in ("softmax", "chosen_softmax"):
        return values
    return values.sigmoid() if score == "sigmoid" else F.softplus(values).sqrt()


def moe_route(
    logits: Tensor,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "max",
    group_fill: float | None = None,
    scale: float = 1.0,
    eps: float = 0.0,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    experts = logits.shape[1]
    logits = logits.to(accumulator_dtype(logits))
    # Other scores are taken again of the chosen logits alone. The root of an unchosen 0 would have a gradient of NaN.
    values = logits.softmax(-1) if score == "softmax" else logits
    if ids is None:
        choice = _scored(values, score) if bias is None else _scored(values, score) + bias
        if top_groups < groups:
            grouped = choice.unflatten(-1, (groups, -1))
            ratings = grouped.topk(2 if group_score == "top2_sum" else 1).values.sum(-1)
            dropped = torch.ones_like(ratings, dtype=torch.bool).scatter(1, _best(ratings, top_groups), False)
            choice = grouped.masked_fill(dropped[..., None], -math.inf if group_fill is None else group_fill).flatten(1)
        ids = _best(choice, top_k)
    known = (ids >= 0) & (ids < experts)
    weights = _scored(values.gather(1, ids.where(known, 0).long()).where(known, 0), score)
    if score == "chosen_softmax":
        weights = weights.where(known, -math.inf).softmax(-1)
    weights = weights.where(known, 0)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return weights * scale, ids.where(known, -1).int()


def moe_route_backward(
    grad_weights: Tensor, logits: Tensor, ids: Tensor, score: str, renormalize: bool, scale: float, eps: float
) -> Tensor | None:
    def forward(logits: Tensor) -> tuple[Tensor, Tensor]:
        return moe_route(logits, ids.shape[1], score, renormalize, scale=scale, eps=eps, ids=ids)

    return reference_gradients(forward, (logits,), (grad_weights,))[0]


def moe_sort(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = topk_ids.flatten().long()
    ids = ids.where((ids >= 0) & (ids < num_experts), num_experts)
    dst_src = ids.argsort(stable=True)
    sizes = ids.new_zeros(num_experts + 1).scatter_add(0, ids, torch.ones_like(ids))[:-1]
    return dst_src.int(), dst_src.argsort().int(), sizes.int()


def group_gemm(
    x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None = None, linear: Linear = F.linear
) -> Tensor:
    rows = x.shape[0]
    ends = sizes.long().clamp(0, rows).cumsum(0).clamp(max=rows).tolist()
    *runs, rest = x.tensor_split(ends)
    biases = [None] * len(runs) if bias is None else bias.to(x.dtype).unbind()
    products = [linear(*operands) for operands in zip(runs, weight.unbind(), biases, strict=True)]
    return torch.cat((*products, x.new_zeros(rest.shape[0], weight.shape[1])))


def group_gemm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None, weight_grads: bool
) -> tuple[Tensor | None, ...]:
    grads = reference_gradients(lambda x, weight, bias: group_gemm(x, weight, sizes, bias), (x, weight, bias), (grad,))
    return grads if weight_grads else (grads[0], None, None)


def moe_combine(
    rows: Tensor,
    topk_weights: Tensor,
    src_dst: Tensor | None = None,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    kept = torch.ones_like(topk_weights, dtype=torch.bool) if mask is None else ~mask
    if src_dst is not None:
        known = (src_dst >= 0) & (src_dst < rows.shape[0])
        rows, kept = rows[src_dst.where(known, 0)], kept & known.view(kept.shape)
    by_token = rows.reshape(*kept.shape, rows.shape[1]).to(accumulator_dtype(rows)).where(kept[..., None], 0)
    total = (by_token * topk_weights.where(kept, 0)[..., None]).sum(1) * scale
    return (total if residual is None else total + residual).to(rows.dtype)


def moe_combine_backward(
    grad: Tensor, rows: Tensor, topk_weights: Tensor, src_dst: Tensor | None, mask: Tensor | None, scale: float
) -> tuple[Tensor | None, ...]:
    return reference_gradients(
        lambda rows, weights: moe_combine(rows, weights, src_dst, mask, None, scale), (rows, topk_weights), (grad,)
    )


def fused_moe_forward(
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
    max_pairs: int | None = None,
    linear: Linear = F.linear,
) -> tuple[Tensor, Tensor | None]:
    experts, _, width = w2.shape
    dst_src, src_dst, sizes = moe_sort(topk_ids, experts)
    projection = group_gemm(x[dst_src // max(topk_ids.shape[1], 1)], w13, sizes, b13, linear)
    gate, up = (projection[:, 0::2], projection[:, 1::2]) if interleaved else projection.tensor_split([width], 1)
    rows = group_gemm(gated_activation(gate, up, activation, alpha, limit, up_offset), w2, sizes, b2, linear)
    out = moe_combine(rows, topk_weights, src_dst, mask=(topk_ids < 0) | (topk_ids >= experts))
    return out, projection[:max_pairs].detach() if keep_projection else None


def fused_moe_step(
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
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    normed, gating = input_norm(x, norm_weight, eps, weight_offset), (activation, alpha, limit, up_offset, interleaved)
    out, _ = fused_moe_forward(normed, w13, w2, topk_weights, topk_ids, b13, b2, *gating)
    return out if residual is None else out + residual


def fused_moe_backward(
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
    linear: Linear = F.linear,
) -> tuple[Tensor | None, ...]:
    def forward(x: Tensor, weights: Tensor, w13: Tensor, w2: Tensor, b13: Tensor | None, b2: Tensor | None) -> Tensor:
        gating = (activation, alpha, limit, up_offset, interleaved)
        return fused_moe_forward(x, w13, w2, weights, topk_ids, b13, b2, *gating, linear=linear)[0]

    grads = reference_gradients(forward, (x, topk_weights, w13, w2, b13, b2), (grad,))
    return grads if weight_grads else (*grads[:2], None, None, None, None)


def _best(values: Tensor, count: int) -> Tensor:
    """Indices of the largest values, best first. Unlike `topk`, this gives ties to the lower index on every device."""
    # On a GPU, a long sort puts a NaN last if its sign bit is set, as it is in one that a CPU has cast to bfloat16.
    return values.where(values == values, math.nan).argsort(dim=-1, descending=True, stable=True)[:, :count]
