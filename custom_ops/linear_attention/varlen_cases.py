"""Steps of continuous batching, for the cases of the ops that update a pool of states."""

import itertools
from collections.abc import Sequence

import torch

from opweld.custom_ops.runtime.case import Arguments, Draw

# The lengths of a step's sequences, by the name of its workload.
WORKLOADS = {"varlen-decode-512": [1] * 512, "varlen-mixed-t8192": [1] * 256 + [5000, 2900, 30, 6]}


def sample_step(draw: Draw, lengths: Sequence[int], slots: int) -> tuple[int, Arguments]:
    """The number of tokens, with any padding, and the bounds and slots. Some slots lie outside the pool."""
    before, after = draw.choice((0, 0), (0, 9), (1, 1))
    bounds = torch.tensor(
        list(itertools.accumulate(lengths, initial=before)), dtype=draw.choice(torch.int32, torch.int64)
    )
    indices = draw.integers((max(len(lengths), slots + 1),), 0, 999).argsort()[: len(lengths)] - 1
    return before + sum(lengths) + after, {"cu_seqlens": draw.lay_out(bounds), "state_indices": draw.lay_out(indices)}


def step_of(device: torch.device, lengths: Sequence[int]) -> Arguments:
    """The bounds and slots, in a pool that has one for each sequence."""
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return {"cu_seqlens": bounds, "state_indices": torch.randperm(len(lengths), dtype=torch.int32, device=device)}
