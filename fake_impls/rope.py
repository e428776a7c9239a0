"""Rotary position embedding."""

from torch import Tensor

from opweld.fake_impls.checks import Checks, absent, empty_heads

LAYOUTS = ("half", "interleaved", "interleaved_to_half")
MAX_HEAD_SIZE = 4096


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


def rotated_channels(q: Tensor, rotary_dim: int | None, start: int) -> int:
    return q.shape[-1] - start if rotary_dim is None else rotary_dim


def _rotated(
    op: str, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, layout: str, rotary_dim: int | None, start: int
) -> tuple[Tensor, Tensor]:
    checks = Checks(op, q.device)
    checks.tensor("q", q, shape=("batch", "heads", "tokens", "head size"))
    batch, _, length, head_size = q.shape
    checks.tensor("k", k, (q.dtype,), (batch, "heads", length, head_size))
    checks.choice("layout", layout, LAYOUTS)
    check_tables(checks, q, cos, sin, rotary_dim, start)
    return empty_heads(q), absent(q) if k is None else empty_heads(k)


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
