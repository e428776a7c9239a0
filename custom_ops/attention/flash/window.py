"""Causality and sliding windows as one local window."""

from typing import NamedTuple


class LocalWindow(NamedTuple):
    """Query i sees key j if `min_diag <= j - i <= max_diag`. These are signed, unlike the ops' window sizes."""

    min_diag: int
    max_diag: int


def local_window(
    q_len: int, k_len: int, causal: bool, bottom_right: bool, window_left: int, window_right: int
) -> LocalWindow:
    diagonal = k_len - q_len if bottom_right else 0
    right = 0 if causal else window_right
    return LocalWindow(
        -q_len if window_left < 0 else max(diagonal - window_left, -q_len),
        k_len if right < 0 else min(diagonal + right, k_len),
    )
