"""How far a batch has come, in tensors at fixed addresses, which a CUDA graph reads and writes by itself."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.graph_passes.repeats.sizes import resident


def fixed_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return resident(torch.zeros(shape, dtype=dtype, device=device))


def widened(rows: Tensor, capacity: int, filler: int) -> Tensor:
    """For a tensor with an entry for each place of each row."""
    return resident(F.pad(rows, (0, capacity - rows.shape[1]), value=filler), (0, 1))


def slide(window: Tensor, later: Tensor, steps: Tensor) -> None:
    """Move the first `steps[b]` tokens of `later[b]` into the end of `window[b]`. Both have their tokens on axis 1."""
    rows, kept = (torch.arange(size, device=window.device) for size in window.shape[:2])
    window.copy_(torch.cat((window, later), 1)[rows[:, None], kept + steps[:, None]])


class Progress:
    """A place is an index into the cache, and so counts a row's padding. A position does not."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.length = fixed_zeros((), torch.int64, device)
        """The place of the pending token, which has been chosen but not read. It is [B, 1] if the rows move apart."""
        self.last_place = fixed_zeros((), torch.int64, device)
        self.padding = fixed_zeros((batch, 1), torch.int64, device)
        self.mask = widened(torch.ones(batch, 0, dtype=torch.bool, device=device), capacity, True)
        self.finished = fixed_zeros((batch,), torch.bool, device)

    def let_rows_move_apart(self) -> None:
        self.length = fixed_zeros(self.padding.shape, torch.int64, self.padding.device)

    def restart(self, mask: Tensor, new_tokens: int) -> None:
        length = mask.shape[1]
        self.length.fill_(length)
        self.last_place.fill_(length + new_tokens - 1)
        self.padding.copy_(length - mask.sum(1, keepdim=True))
        self.mask.fill_(True)[:, :length] = mask
        self.finished.fill_(False)

    def positions(self, places: Tensor) -> Tensor:
        """Drafts past the last token are never kept, and must not run off a table of positions."""
        return (places.minimum(self.last_place) - self.padding).clamp(min=0)

    def advance(self, accepted: Tensor, drafts: int) -> Tensor:
        """Returns how many tokens each row moves on by. Rows that share a length keep to the slowest unfinished one."""
        if self.length.dim():
            steps = (accepted + 1).masked_fill(self.finished, 0)
            self.length.add_(steps[:, None])
            return steps
        steps = accepted.masked_fill(self.finished, drafts).amin() + 1
        self.length.add_(steps)
        return steps.repeat(accepted.shape[0])
