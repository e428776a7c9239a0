"""Dropout of a matrix, decided anew wherever an entry is computed, so that no mask is stored.

torch's generator draws one 32-bit word for each row and each column: the `noise`. An entry is kept if the product of
its two words, made odd and wrapped to 32 bits, reaches a threshold. Multiplying by an odd word permutes the odd words,
so along any row or column the decisions are independent. An entry costs one multiplication where Philox would take
dozens, and the rule reads the same in the transposed tiles of backward.
"""

import triton
import triton.language as tl
from torch import Tensor


def drop_below(dropout_p: float) -> int:
    """The signed word that this share of all words lies below."""
    return min(round(dropout_p * 2**32) - 2**31, 2**31 - 1)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


@triton.jit
def load_words(words: tl.tensor, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.load(words + positions, positions < length, 0) | 1


@triton.jit
def is_kept(row_words: tl.tensor, column_words: tl.tensor, drop_below: tl.tensor) -> tl.tensor:
    return tl.mul(row_words[:, None], column_words[None, :], sanitize_overflow=False) >= drop_below


def dropout_mask(noise: Tensor, rows: int, dropout_p: float) -> Tensor:
    """In plain torch. The words of the rows come first."""
    words = noise.long() | 1
    return (words[..., :rows, None] * words[..., None, rows:]).int() >= drop_below(dropout_p)
