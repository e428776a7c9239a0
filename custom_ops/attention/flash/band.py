"""Causality and sliding windows as one band of diagonals."""

from typing import NamedTuple


class Band(NamedTuple):
    """Query i sees key j if `lowest <= j - i <= highest`."""

    lowest: int
    highest: int


def band_of(q_len: int, k_len: int, causal: bool, bottom_right: bool, window_left: int, window_right: int) -> Band:
    diagonal = k_len - q_len if bottom_right else 0
    right = 0 if causal else window_right
    return Band(
        -q_len if window_left < 0 else max(diagonal - window_left, -q_len),
        k_len if right < 0 else min(diagonal + right, k_len),
    )
