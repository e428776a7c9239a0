"""Where a batch's tokens lie once they are packed end to end."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.hf.encoder.attention import Grid, Varlen

# SDPA copies a mask whose rows are not aligned, and the two cases would be compiled apart.
_ROW_ALIGNMENT = 16


class Packing:
    """Making one waits for the device, once. The indices are worked out later, while the embeddings run."""

    def __init__(self, real: Tensor, read: Tensor | None = None) -> None:
        """Both are [batch, length]. What is `read` is computed even if padded, though no token sees it."""
        self.real, self.kept = real, real if read is None else real | read
        runs = real[:, 1:] > real[:, :-1]
        most_runs = (runs.sum(1) + real[:, 0]).max()
        real_count, self.count, most_runs = torch.stack((real.sum(), self.kept.sum(), most_runs)).tolist()
        self.keeps_padding, self._has_holes = self.count > real_count, most_runs > 1
        self._attention: dict[tuple[int | None, bool], Varlen | Grid] = {}

    @functools.cached_property
    def _indices(self) -> Tensor:
        return torch.nonzero_static(self.kept.flatten(), size=self.count)[:, 0]

    def has_a_row_per_token(self, tensor: Tensor) -> bool:
        batch, length = self.real.shape
        return tensor.shape[:2] in ((batch, length), (1, length))

    def pack(self, tensor: Tensor) -> Tensor:
        """[batch or 1, length, ...] to [1, tokens, ...]."""
        indices = self._indices if len(tensor) == len(self.real) else self._indices % self.real.shape[1]
        return tensor.flatten(0, 1)[None].index_select(1, indices)

    def unpack(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(self.real.numel(), *packed.shape[2:])
        return padded.index_copy_(0, self._indices, packed[0]).unflatten(0, self.real.shape)

    def attention(self, window: int | None, by_kernel: bool) -> Varlen | Grid:
        """A window counts positions, holes included, where the kernel counts tokens."""
        if (window, by_kernel) not in self._attention:
            fits = by_kernel and not self.keeps_padding and (window is None or not self._has_holes)
            self._attention[window, by_kernel] = Varlen(self._cu_seqlens, window) if fits else self._grid(window)
        return self._attention[window, by_kernel]

    @functools.cached_property
    def _cu_seqlens(self) -> Tensor:
        return _free(pad(self.real.sum(1).cumsum(0, dtype=torch.int32), (1, 0)), 0)

    def _grid(self, window: int | None) -> Grid:
        batch, length = self.real.shape
        extra = -length % _ROW_ALIGNMENT
        kept, real = pad(self.kept, (0, extra)), pad(self.real, (0, extra))
        tokens = (kept.flatten().cumsum(0) - 1).clamp_(min=0).view_as(kept)
        # Dynamo would compile a single row apart, so its queries make two rows with the same keys.
        rows = max(batch, 2)
        visible = real.expand(rows, -1)[:, None, None]
        if window is not None:
            near = real.new_ones(length + extra, length + extra).triu_(-window).tril_(window)
            visible = visible & near.view(rows // batch, 1, -1, length + extra)
        slots = self._indices + self._indices // length * extra
        queries, keys, visible = (
            each.clone(memory_format=torch.contiguous_format)
            for each in (tokens.view(rows, -1), tokens.expand(rows, -1), visible)
        )
        return Grid(_free(queries, 0, 1), _free(keys, 0, 1), _free(visible, 0, 2, 3), _free(slots, 0))


def _free(tensor: Tensor, *dims: int) -> Tensor:
    for dim in dims:
        maybe_mark_dynamic(tensor, dim)
    return tensor
