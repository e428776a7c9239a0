"""Tiles of the cross-entropy kernels."""


def block_and_warps(width: int) -> tuple[int, int]:
    """Two sizes only, since the last slice's width changes with the number of tokens."""
    return (512, 2) if width <= 1024 else (8192, 8)
