"""Dropout of attention probabilities, decided anew wherever one is computed, so that no mask is stored.

torch's generator draws one 32-bit word for each query and each key of a head: the `noise`. A score is kept if the
product of its two words, made odd and wrapped to 32 bits, reaches a threshold. Multiplying by an odd word permutes the
odd words, so along any row or column the decisions are independent. A score costs one multiplication where Philox
would take dozens, and the rule reads the same in the transposed tiles of backward.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.runtime.launch import contiguous


def drop_below(dropout_p: float) -> int:
    """The signed word that this share of all words lies below."""
    return min(round(dropout_p * 2**32) - 2**31, 2**31 - 1)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def dropout_arguments(dropout_p: float, noise: Tensor | None) -> dict[str, Any]:
    if not dropout_p:
        return dict.fromkeys(("noise", "drop_below", "keep_scale"))
    return {"noise": contiguous(noise), "drop_below": drop_below(dropout_p), "keep_scale": keep_scale(dropout_p)}


@triton.jit
def find_words(
    noise: tl.tensor, flat_head: tl.tensor, totals: tl.tuple, origins: tl.tuple, bounds: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where the words of a sequence's queries and of its keys begin. `totals` counts a head's queries and keys."""
    of_queries = noise + flat_head.to(tl.int64) * (totals[0] + totals[1])
    of_keys = of_queries + totals[0]
    if bounds is not None:
        of_queries, of_keys = of_queries + origins[0], of_keys + origins[1]
    return of_queries, of_keys


@triton.jit
def load_words(words: tl.tensor, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.load(words + positions, positions < length, 0) | 1


@triton.jit
def is_kept(row_words: tl.tensor, column_words: tl.tensor, drop_below: tl.tensor) -> tl.tensor:
    return tl.mul(row_words[:, None], column_words[None, :], sanitize_overflow=False) >= drop_below
