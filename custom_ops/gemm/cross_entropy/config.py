"""Tiles of the cross-entropy kernels."""

from opweld.custom_ops.runtime.launch import ceil_div

_TILE_ROWS = 128


def block_and_warps(width: int) -> tuple[int, int]:
    """Two sizes only, since the last slice's width changes with the number of tokens."""
    return (512, 2) if width <= 1024 else (8192, 8)


def most_block(has_entropy: bool) -> int:
    """The entropy takes registers, and an SM needs several programs to keep its loads in flight."""
    return 2048 if has_entropy else 8192


def tokens_at_once(tokens: int, classes: int, most_logits: int) -> int:
    """Even shares, in whole tiles of the products."""
    most = max(most_logits // classes, 1)
    step = _TILE_ROWS if most >= _TILE_ROWS else 1
    shares = max(ceil_div(tokens, most // step * step), 1)
    return max(min(ceil_div(tokens, shares * step) * step, tokens), 1)
