"""A table that is also the output layer's weight gets two gradients, and the lookup's is zero but for a few rows.

Their sum exists only in the backward graph, so this rewrite is a pattern for Inductor, which then updates those rows
in place. That spares writing a second table, and reading both.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opweld.graph_passes.compat.pattern_internals import PATTERNS, replace_sums_with
from opweld.graph_passes.matching.values import at_most, same_sizes


def add_to_used_rows(
    total: Tensor, grad: Tensor, input: Tensor, row_count: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    """`total + embedding_backward(grad, input, ...)`. Each use of a row writes the same whole sum to it."""
    indices = input.flatten().long()
    rows = indices.clamp(0, row_count - 1)
    # A small table, in which a row's place is that of its first use in sorted order.
    places = torch.searchsorted(rows.sort().values, rows)
    counts = indices == rows if padding_idx is None else (indices == rows) & (rows != padding_idx % row_count)
    uses = places.where(counts, -1).view(input.shape)
    sums = torch.ops.opweld.embedding_backward(grad, uses, rows.shape[0], None, scale_grad_by_freq)
    return total.index_put((rows,), total[rows] + sums[places])


def _pays(total: Any, grad: Tensor, input: Tensor, row_count: Any, *settings: Any) -> bool:
    if not (isinstance(total, Tensor) and isinstance(row_count, int)) or total.dtype != grad.dtype:
        return False
    is_whole = same_sizes(total.shape, (row_count, grad.shape[-1]))
    return is_whole and row_count > 0 and not at_most(row_count, input.numel())


@functools.cache
def install() -> None:
    if PATTERNS.is_on:
        with PATTERNS.attempt():
            replace_sums_with(torch.ops.opweld.embedding_backward.default, add_to_used_rows, _pays)
