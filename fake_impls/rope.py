"""Rotary position embedding, alone and after an RMS norm."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks, absent, empty_heads

LAYOUTS = ("half", "interleaved", "interleaved_to_half", "axial")
MAX_HEAD_SIZE = 4096
# A norm across heads holds all of a token's channels in registers.
MAX_TOKEN_CHANNELS = 16384


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    layout: str = "half",
    rotary_dim: int | None = None,
    start: int = 0,
) -> tuple[Tensor, Tensor]:
    """Rotate channel pairs of q and k, both [B, heads, S, D], in one launch."""
    return _rotated("rope", q, k, cos, sin, layout, rotary_dim, start)


def rope_backward(
    grad_q: Tensor, grad_k: Tensor | None, cos: Tensor, sin: Tensor, layout: str, rotary_dim: int | None, start: int
) -> tuple[Tensor, Tensor]:
    """Gradients of rope for q and k."""
    return _rotated("rope_backward", grad_q, grad_k, cos, sin, layout, rotary_dim, start)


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
) -> tuple[Tensor, Tensor]:
    """RMS norm of q and k, both [B, heads, S, D], and then their rotation, in one pass."""
    checks = _check_heads("qk_norm_rope", q, k, layout)
    checks.not_negative("eps", eps)
    checks.tensor("q_prefix", q_prefix, (q.dtype,), (*q.shape[:2], "tokens", q.shape[3]))
    if (k_prefix is not None) != (k is not None and q_prefix is not None):
        raise checks.refuse("k_prefix", None if k_prefix is None else "given", "given just when k and q_prefix are")
    if k is not None and q_prefix is not None:
        checks.tensor("k_prefix", k_prefix, (q.dtype,), (*k.shape[:2], *q_prefix.shape[2:]))
    _check_weight(checks, "q", q, q_weight, across_heads)
    _check_weight(checks, "k", k, k_weight, across_heads)
    _check_weight(checks, "q_prefix", q_prefix, q_prefix_weight, across_heads)
    _check_weight(checks, "k_prefix", k_prefix, k_prefix_weight, across_heads)
    length = q.shape[2] + (0 if q_prefix is None else q_prefix.shape[2])
    q_out = _empty_with_length(q, length)
    check_tables(checks, q_out, cos, sin, rotary_dim, start)
    _check_axes(checks, layout, rotated_channels(q, rotary_dim, start))
    return q_out, absent(q) if k is None else _empty_with_length(k, length)


def rotated_channels(q: Tensor, rotary_dim: int | None, start: int) -> int:
    return q.shape[-1] - start if rotary_dim is None else rotary_dim


def _rotated(
    op: str, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, layout: str, rotary_dim: int | None, start: int
) -> tuple[Tensor, Tensor]:
    checks = _check_heads(op, q, k, layout)
    check_tables(checks, q, cos, sin, rotary_dim, start)
    _check_axes(checks, layout, rotated_channels(q, rotary_dim, start))
    return empty_heads(q), absent(q) if k is None else empty_heads(k)


def _check_heads(op: str, q: Tensor, k: Tensor | None, layout: str) -> Checks:
    checks = Checks(op, q.device)
    checks.tensor("q", q, shape=("batch", "heads", "tokens", "head size"))
    batch, _, length, head_size = q.shape
    checks.tensor("k", k, (q.dtype,), (batch, "heads", length, head_size))
    checks.choice("layout", layout, LAYOUTS)
    return checks


def _check_axes(checks: Checks, layout: str, channels: int) -> None:
    if layout == "axial" and channels % 4:
        raise checks.refuse("rotary_dim", channels, 'a multiple of 4 in the layout "axial"')


def _check_weight(checks: Checks, name: str, x: Tensor | None, weight: Tensor | None, across_heads: bool) -> None:
    if x is None:
        if weight is not None:
            raise checks.refuse(f"{name}_weight", "given", f"None without {name}")
        return
    width = x.shape[1] * x.shape[3] if across_heads else x.shape[3]
    if across_heads:
        checks.between(f"the number of channels in all of {name}'s heads", width, 0, MAX_TOKEN_CHANNELS)
    checks.tensor(f"{name}_weight", weight, shape=(width,))


def _empty_with_length(like: Tensor, length: int) -> Tensor:
    """Stored as `empty_heads` would."""
    batch, heads, _, head_size = like.shape
    strides = (length * heads * head_size, head_size, heads * head_size, 1)
    return torch.empty_strided((batch, heads, length, head_size), strides, dtype=like.dtype, device=like.device)


def check_tables(checks: Checks, q: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, start: int) -> None:
    batch, _, length, head_size = q.shape
    checks.between("q's head size", head_size, 2, MAX_HEAD_SIZE)
    checks.between("start", start, 0, head_size - 2)
    channels = rotated_channels(q, rotary_dim, start)
    checks.between("rotary_dim", channels, 2, head_size - start)
    if channels % 2:
        raise checks.refuse("rotary_dim", channels, "even")
    checks.tensor("cos", cos)
    if not (
        cos.dim() in (2, 3)
        and (cos.dim() == 2 or cos.shape[0] in (1, batch))
        and cos.shape[-2] == length
        and cos.shape[-1] in (channels // 2, channels)
    ):
        needed = f"of shape [{length}, W] or [{batch} or 1, {length}, W], W being {channels // 2} or {channels}"
        raise checks.refuse("cos", f"of shape {list(cos.shape)}", needed)
    checks.tensor("sin", sin, shape=cos.shape)
