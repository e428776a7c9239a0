"""Sequences that lie end to end in one row, each with a slot in a pool of states."""

import itertools
from collections.abc import Iterator

from torch import Tensor


def each_sequence(cu_seqlens: Tensor, state_indices: Tensor | None, T: int) -> Iterator[tuple[slice, Tensor]]:
    """For the references: the tokens of each sequence that has any, and its slot as a tensor of [1]."""
    for index, (bos, eos) in enumerate(itertools.pairwise(cu_seqlens.clamp(0, T).tolist())):
        if bos < eos:
            yield (
                slice(bos, eos),
                cu_seqlens.new_tensor([index]) if state_indices is None else state_indices[index, None],
            )
