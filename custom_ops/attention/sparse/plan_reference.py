"""Query positions and work plans in plain torch."""

import torch
from torch import Tensor

from opweld.custom_ops.attention.sparse.plan import MAX_ITEMS, Work
from opweld.fake_impls.paging import MAX_POSITIONS, PLAN_SIZE


def locate_tokens(num_tokens: int, lengths: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and position, which is negative for a token of no sequence."""
    token, num_seqs = torch.arange(num_tokens, device=lengths.device), lengths.shape[0]
    if cu_seqlens is None:
        bounds = torch.arange(num_seqs + 1, device=lengths.device) * (num_tokens // torch.sym_max(num_seqs, 1))
    else:
        bounds = cu_seqlens.long().clamp(0, MAX_POSITIONS)
    sequence = (token[:, None] >= bounds[1:-1]).sum(1)  # Inductor cannot `searchsorted` a slice.
    start, end = bounds[sequence], bounds[sequence + 1]
    position = lengths.clamp(0, MAX_POSITIONS)[sequence] - (end - token)
    return sequence, torch.where((start <= token) & (token < end), position, -1)


def make_plan(lengths: Tensor, cu_seqlens: Tensor | None, num_tokens: int, num_items: int, work: Work) -> Tensor:
    plan = torch.zeros(PLAN_SIZE, dtype=torch.int64, device=lengths.device)
    if not num_items or not len(lengths):
        return plan.int()
    seen = (locate_tokens(num_tokens, lengths, cu_seqlens)[1] + 1).clamp(min=0)
    counts = (seen.clamp(max=work.window), (seen // work.ratio).clamp(max=work.entries))
    blocks = torch.stack([-(-count // work.block_n) for count in counts]).sum(0).clamp(min=1)
    too_few, enough = blocks.new_zeros(()), blocks.max()
    for _ in range(MAX_POSITIONS.bit_length()):
        trial = (too_few + enough + 1) // 2
        fits = (-(-blocks // trial)).sum() <= num_items
        too_few, enough = torch.where(fits, too_few, trial), torch.where(fits, trial, enough)
    num_splits = -(-blocks // enough)
    first, item = num_splits.cumsum(0) - num_splits, torch.arange(MAX_ITEMS, device=lengths.device)
    owner = torch.searchsorted(first, item, right=True) - 1
    entries = owner | (item - first[owner]) << 10 | num_splits[owner] << 20
    plan[:MAX_ITEMS] = torch.where(item < num_splits.sum(), entries, 0)
    plan[MAX_ITEMS : MAX_ITEMS + num_tokens] = first | num_splits << 10
    plan[-1] = num_tokens | num_items << 10
    return plan.int()
