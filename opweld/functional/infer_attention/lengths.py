"""Sequence lengths. A list is checked and copied to the device. A tensor is already there, and the ops clip it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks

Lengths = Sequence[int] | Tensor


def per_sequence(checks: Checks, name: str, lengths: Lengths | None, batch: int, most: int) -> Tensor | None:
    """From one length for all, or the first `batch` of a longer list. None stands for `most` throughout."""
    if lengths is None:
        return None
    if isinstance(lengths, Tensor):
        checks.tensor(name, lengths, INDICES, ("sequences",))
    if 1 != len(lengths) < batch:
        raise checks.refuse(f"the length of {name}", len(lengths), f"1, or at least the batch's {batch}")
    lengths = lengths[:batch]
    if isinstance(lengths, Tensor):
        return lengths
    for length in lengths:
        checks.between(f"an entry of {name}", length, 0, most)
    if all(length == most for length in lengths):
        return None
    return torch.tensor(lengths, dtype=torch.int32, device=checks.device)


def running_totals(checks: Checks, name: str, ends: Lengths | None, tokens: int) -> tuple[Tensor, int]:
    """From where each packed sequence ends: the totals with a leading 0, and a bound on the longest sequence."""
    if ends is None:
        raise checks.refuse(name, None, "given with a packed layout")
    if isinstance(ends, Tensor):
        checks.tensor(name, ends, INDICES, ("sequences",))
        return F.pad(ends, (1, 0)), tokens
    start = longest = 0
    for end in ends:
        checks.between(f"a running total in {name}", end, start, tokens)
        start, longest = end, max(longest, end - start)
    return torch.tensor([0, *ends], dtype=torch.int32, device=checks.device), longest
