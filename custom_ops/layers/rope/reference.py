"""Rotary position embedding in plain torch."""

import torch
from torch import Tensor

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
    reads_interleaved, writes_interleaved = layout != "half", layout == "interleaved"

    def per_member(table: Tensor) -> tuple[Tensor, Tensor]:
        table = table.unsqueeze(-3)
        return _members(table, writes_interleaved) if table.shape[-1] == channels else (table, table)

    (first_cos, second_cos), (first_sin, second_sin) = per_member(cos), per_member(sin)

    def rotate(x: Tensor) -> Tensor:
        first, second = _members(x[..., start : start + channels].to(accumulator_dtype(x)), reads_interleaved)
        members = (first * first_cos - second * first_sin, second * second_cos + first * second_sin)
        rotated = torch.stack(members, -1).flatten(-2) if writes_interleaved else torch.cat(members, -1)
        return torch.cat((x[..., :start], rotated.to(x.dtype), x[..., start + channels :]), -1)

    return rotate(q), None if k is None else rotate(k)


def rope_backward(
    grad_q: Tensor, grad_k: Tensor | None, cos: Tensor, sin: Tensor, layout: str, rotary_dim: int | None, start: int
) -> tuple[Tensor | None, ...]:
    # The op is linear, so it can be differentiated at any point of the right shape.
    grads = (grad_q, grad_k)
    return reference_gradients(lambda q, k: rope(q, k, cos, sin, layout, rotary_dim, start), grads, grads)


def _members(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second member of every channel pair."""
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
