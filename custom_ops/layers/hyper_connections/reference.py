"""Hyper-connections in plain torch."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype


def hyper_connection(
    streams: Tensor,
    weight: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    count = streams.shape[-2]
    pre, post, comb = _logits(streams, weight, base, scale, norm_eps).tensor_split((count, 2 * count), -1)
    comb = comb.unflatten(-1, (count, count)).softmax(-1) + eps
    for axis in (-2, *(-1, -2) * (iterations - 1)):
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return (2 * post.sigmoid()).to(streams.dtype), comb.to(streams.dtype), _collapse(streams, pre, eps)


def hyper_head(
    streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    return _collapse(streams, _logits(streams, weight, base, scale, norm_eps), eps)


def hyper_mix(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    wide = accumulator_dtype(streams)
    mixed = (comb.to(wide)[..., None] * streams.to(wide)[..., None, :]).sum(-3)
    return (post.to(wide)[..., None] * update.to(wide)[..., None, :] + mixed).to(streams.dtype)


def _logits(streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, norm_eps: float) -> Tensor:
    wide = accumulator_dtype(streams)
    flat = streams.flatten(-2).to(wide)
    normed = flat * (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    groups = (torch.arange(len(weight), device=weight.device) // streams.shape[-2]).clamp(max=2)
    return normed @ weight.to(wide).T * scale.to(wide)[groups] + base.to(wide)


def _collapse(streams: Tensor, logits: Tensor, eps: float) -> Tensor:
    return ((logits.sigmoid() + eps)[..., None] * streams).sum(-2).to(streams.dtype)
