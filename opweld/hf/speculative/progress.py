"""How far a batch has come, in tensors at fixed addresses, which a CUDA graph reads and writes by itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.graph_passes.compat.torch_internals import mark_static_address


def fixed_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.zeros(shape, dtype=dtype, device=device)
    mark_static_address(tensor)
    return tensor


def slide(window: Tensor, later: Tensor, steps: Tensor) -> None:
    """Move the first `steps` tokens of `later` into the end of `window`. Both have their tokens on axis 1."""
    kept = torch.arange(window.shape[1], device=window.device) + steps[0]
    window.copy_(torch.cat((window, later), 1).index_select(1, kept))


class Progress:
    """A place is an index into the cache, the same for all rows. A position does not count a row's padding."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.length = fixed_zeros((), torch.int64, device)
        """The place of the pending token, which has been chosen but not read."""
        self.last_place = fixed_zeros((), torch.int64, device)
        self.padding = fixed_zeros((batch, 1), torch.int64, device)
        self.mask = fixed_zeros((batch, capacity), torch.bool, device)
        self.finished = fixed_zeros((batch,), torch.bool, device)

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
        """Move all rows on by as many tokens as the slowest unfinished one has, and return that number for each."""
        steps = accepted.masked_fill(self.finished, drafts).amin() + 1
        self.length.add_(steps)
        return steps.repeat(len(accepted))
