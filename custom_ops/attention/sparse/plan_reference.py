"""Query positions and work plans in plain torch."""

import torch
from torch import Tensor

from opweld.custom_ops.attention.sparse.plan import MOST_SLOTS, Work
from opweld.fake_impls.paging import MOST_POSITIONS, PLAN_SIZE


def places_of(tokens: int, lengths: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and position, which is negative for a token of no sequence."""
    token, sequences = torch.arange(tokens, device=lengths.device), len(lengths)
    if cu_seqlens is None:
        bounds = torch.arange(sequences + 1, device=lengths.device) * (tokens // max(sequences, 1))
    else:
        bounds = cu_seqlens.long().clamp(0, MOST_POSITIONS)
    sequence = (token[:, None] >= bounds[1:-1]).sum(1)  # Inductor cannot `searchsorted` a slice.
    start, end = bounds[sequence], bounds[sequence + 1]
    position = lengths.clamp(0, MOST_POSITIONS)[sequence] - (end - token)
    return sequence, torch.where((start <= token) & (token < end), position, -1)


def make_plan(lengths: Tensor, cu_seqlens: Tensor | None, tokens: int, slots: int, work: Work) -> Tensor:
    plan = torch.zeros(PLAN_SIZE, dtype=torch.int64, device=lengths.device)
    if not slots or not len(lengths):
        return plan.int()
    seen = (places_of(tokens, lengths, cu_seqlens)[1] + 1).clamp(min=0)
    counts = (seen.clamp(max=work.window), (seen // work.ratio).clamp(max=work.entries))
    tiles = torch.stack([-(-count // work.tile) for count in counts]).sum(0).clamp(min=1)
    too_few, enough = tiles.new_zeros(()), tiles.max()
    for _ in range(MOST_POSITIONS.bit_length()):
        trial = (too_few + enough + 1) // 2
        fits = (-(-tiles // trial)).sum() <= slots
        too_few, enough = torch.where(fits, too_few, trial), torch.where(fits, trial, enough)
    parts = -(-tiles // enough)
    first, slot = parts.cumsum(0) - parts, torch.arange(MOST_SLOTS, device=lengths.device)
    owner = torch.searchsorted(first, slot, right=True) - 1
    plan[:MOST_SLOTS] = torch.where(slot < parts.sum(), owner | (slot - first[owner]) << 10 | parts[owner] << 20, 0)
    plan[MOST_SLOTS : MOST_SLOTS + tokens] = first | parts << 10
    plan[-1] = tokens | slots << 10
    return plan.int()
