"""Rotary position embedding in plain torch."""

import torch
from torch import Tensor

from opweld.custom_ops.layers.norm.reference import rms_norm
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.rope import rotated_channels


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    layout: str = "half",
    rotary_dim: int | None = None,
    start: int = 0,
) -> tuple[Tensor, Tensor | None]:
    channels = rotated_channels(q, rotary_dim, start)
    reads, writes = ("interleaved", "half") if layout == "interleaved_to_half" else (layout, layout)

    def per_member(table: Tensor) -> tuple[Tensor, Tensor]:
        table = table.unsqueeze(-3)
        return _members(table, writes) if table.shape[-1] == channels else (table, table)

    (first_cos, second_cos), (first_sin, second_sin) = per_member(cos), per_member(sin)

    def rotate(x: Tensor) -> Tensor:
        first, second = _members(x[..., start : start + channels].to(accumulator_dtype(x)), reads)
        members = (first * first_cos - second * first_sin, second * second_cos + first * second_sin)
        rotated = torch.stack([each.unflatten(-1, _runs(writes, channels)) for each in members], -2).flatten(-3)
        return torch.cat((x[..., :start], rotated.to(x.dtype), x[..., start + channels :]), -1)

    return rotate(q), None if k is None else rotate(k)


def rope_backward(
    grad_q: Tensor, grad_k: Tensor | None, cos: Tensor, sin: Tensor, layout: str, rotary_dim: int | None, start: int
) -> tuple[Tensor | None, ...]:
    # The op is linear, so it can be differentiated at any point of the right shape.
    grads = (grad_q, grad_k)
    return reference_gradients(lambda q, k: rope(q, k, cos, sin, layout, rotary_dim, start), grads, grads)


def qk_norm_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    layout: str = "half",
    rotary_dim: int | None = None,
    start: int = 0,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    q_prefix: Tensor | None = None,
    k_prefix: Tensor | None = None,
    q_prefix_weight: Tensor | None = None,
    k_prefix_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    def normalize(x: Tensor, weight: Tensor | None) -> Tensor:
        by_token = x.transpose(1, 2)
        rows = by_token.flatten(2) if across_heads else by_token
        normed = rms_norm(rows, weight, eps, weight_offset, out_dtype=accumulator_dtype(x))
        return normed.reshape(by_token.shape).transpose(1, 2)

    def rotate(x: Tensor, weight: Tensor | None, prefix: Tensor | None, prefix_weight: Tensor | None) -> Tensor:
        normed = normalize(x, weight)
        if prefix is not None:
            normed = torch.cat((normalize(prefix, prefix_weight), normed), 2)
        return rope(normed, None, cos, sin, layout, rotary_dim, start)[0].to(x.dtype)

    rotated_k = None if k is None else rotate(k, k_weight, k_prefix, k_prefix_weight)
    return rotate(q, q_weight, q_prefix, q_prefix_weight), rotated_k


def _runs(pairing: str, channels: int) -> tuple[int, int]:
    """Runs of first members alternate with runs of second ones. There are so many of each, and so long."""
    count = {"half": 1, "axial": 2, "interleaved": channels // 2}[pairing]
    return count, channels // 2 // count


def _members(x: Tensor, pairing: str) -> tuple[Tensor, Tensor]:
    """The first and the second member of every channel pair."""
    count, length = _runs(pairing, x.shape[-1])
    first, second = x.unflatten(-1, (count, 2, length)).unbind(-2)
    return first.flatten(-2), second.flatten(-2)
