"""Dropout of attention probabilities. The `noise` has a word for each query and each key of a head."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.dropout import drop_below, keep_scale
from opweld.custom_ops.runtime.launch import contiguous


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
