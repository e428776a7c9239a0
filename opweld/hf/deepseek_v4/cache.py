"""What DeepSeek-V4 keeps between the steps of an accelerated `generate()`, and between calls."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from opweld.graph_passes.repeats.sizes import resident, tie_sizes
from opweld.hf.cache import Layer, StepCache, lasting_tensors


def _held(tensor: Tensor, varying: Sequence[int] = (0,)) -> Tensor:
    """A graph makes a tensor only for a cache that its caller keeps, on which no step is recorded."""
    return tensor if torch.compiler.is_compiling() else resident(tensor, varying)


def _slide(history: Tensor, new: Tensor) -> Tensor:
    """Both, joined along the tokens. `history` then holds the latest of them."""
    joined = torch.cat((history, new), 1)
    history.copy_(joined.narrow(1, new.shape[1], history.shape[1]))
    return joined


class CompressedLayer(Layer):
    """The keys of a sliding window, and by name each compressor's entries and the tokens that it has yet to pool.

    Each tensor is allocated when it is first needed.
    """

    def __init__(self, capacity: int, window: int) -> None:
        super().__init__(capacity)
        self.window, self.ratio = window, 1
        self.cumulative_length = None  # The cache counts for all its layers.
        self.entries: dict[str, Tensor] = {}
        self.states: dict[str, Tensor] = {}

    @property
    def tensors(self) -> list[Any]:
        return [self.keys, *self.entries.values(), *self.states.values()] if self.is_initialized else []

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("opweld: this cache can be used only in a call of the whole DeepSeek-V4 model")

    def with_window(self, keys: Tensor) -> Tensor:
        if self.keys is None:
            self.keys = _held(keys.new_zeros(len(keys), self.window - 1, *keys.shape[2:]))
            self.is_initialized = True
        return _slide(self.keys, keys)

    def state(self, name: str, x: Tensor, rows: int, width: int) -> Tensor:
        if name not in self.states:
            self.states[name] = _held(x.new_zeros(len(x), rows, width, dtype=torch.float32))
        return self.states[name]

    def with_entries(self, name: str, new: Tensor, numbers: Tensor, ratio: int) -> Tensor:
        """Rows that hold no entry yet are overwritten later, and a spare row takes those past the end."""
        if name not in self.entries:
            self.ratio = ratio
            self.entries[name] = _held(new.new_zeros(len(new), self._rows, new.shape[2]), (0, 1))
        entries = self.entries[name]
        sequences = torch.arange(len(new), device=new.device)[:, None]
        return entries.index_put_((sequences, numbers.clamp(max=entries.shape[1] - 1)), new)

    def grow(self, capacity: int) -> None:
        self.max_cache_len = capacity
        for name, entries in self.entries.items():
            self.entries[name] = _held(F.pad(entries, (0, 0, 0, self._rows - entries.shape[1])), (0, 1))

    def renew(self, capacity: int) -> None:
        self.grow(capacity)
        self.keys = None if self.keys is None else self.keys.clone()
        self.states = {name: state.clone() for name, state in self.states.items()}

    def reset(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()

    @property
    def _rows(self) -> int:
        return self.max_cache_len // self.ratio + 1


class CompressedCache(StepCache):
    """Only the stand-in for the model's attention can read it, so that runs with it under any backend, or none."""

    keeps_padding_mask = True
    is_kept = True
    """transformers has no cache in this layout, so a caller keeps a copy of this one."""

    def __init__(self, config: Any, batch: int, capacity: int, device: torch.device) -> None:
        Cache.__init__(self, [CompressedLayer(capacity, config.sliding_window) for _ in config.layer_types])
        self.format, self.is_kept = "16-bit", False
        self._set_capacity(capacity)
        self.length = _held(torch.zeros((), dtype=torch.int64, device=device))
        self.compressed = _held(torch.zeros(batch, dtype=torch.int64, device=device))
        """How many tokens of each sequence the compressors have taken."""
        self.is_real = _held(torch.zeros(batch, config.sliding_window - 1, dtype=torch.bool, device=device))
        """Which keys of the window exist, and are not padding."""

    def advance(self, is_real: Tensor, compressed: Tensor) -> Tensor:
        """Counts a call's tokens. Returns `is_real` with that of the window before it."""
        if self.is_kept:  # Otherwise `generate()` has made room beforehand.
            self._renew(self.capacity + is_real.shape[1])
        self.length.add_(is_real.shape[1])
        self.compressed.add_(compressed)
        return _slide(self.is_real, is_real)

    def _renew(self, capacity: int) -> None:
        """Like transformers' caches, a kept one gets new tensors in each call.

        So it need not read its length to make room, and autograd or inference mode may have a claim on the old ones.
        """
        for layer in self.layers:
            layer.renew(capacity)
        self._set_capacity(capacity)
        self.length, self.compressed, self.is_real = (x.clone() for x in (self.length, *self._by_sequence))

    def _set_capacity(self, capacity: int) -> None:
        self.capacity = capacity

    def tie_sizes(self) -> None:
        """After the model, since a layer must be the first to reach its own tensors."""
        for ratio in {layer.ratio for layer in self.layers}:
            tie_sizes([x for layer in self.layers if layer.ratio == ratio for x in layer.entries.values()], axis=1)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return int(self.length) if self.is_kept else self.length

    @property
    def is_compileable(self) -> bool:
        """transformers would make dense masks for it."""
        return not self.is_kept

    def can_resume(self, kept: Any) -> bool:
        def layout(cache: CompressedCache) -> list[Any]:
            return [(len(tensor), tensor.shape[2:], tensor.device) for tensor in cache._tensors]

        return isinstance(kept, CompressedCache) and layout(kept) == layout(self)

    def resume(self, kept: Any) -> None:
        self.length.copy_(kept.length)
        for own, theirs in zip(self._tensors, kept._tensors, strict=True):
            both = tuple(slice(min(sizes)) for sizes in zip(own.shape, theirs.shape, strict=True))
            own[both] = theirs[both]

    def keep(self, kept: Any, length: int) -> Any:
        kept = kept if isinstance(kept, CompressedCache) else copy.copy(self)
        vars(kept).update(vars(self), is_kept=True)
        return kept

    def release(self, kept: Any) -> None:
        with lasting_tensors():
            vars(kept).update(copy.deepcopy(vars(kept)))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise RuntimeError("opweld: DeepSeek-V4's cache cannot be cropped, since it has pooled its tokens")

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.compressed)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        with lasting_tensors():
            chosen = {id(tensor): _held(tensor[indices]) for tensor in self._tensors}
            vars(self).update(copy.deepcopy(vars(self), chosen))

    def reset(self) -> None:
        super().reset()
        for tensor in (self.length, *self._by_sequence):
            tensor.zero_()

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        for tensor in self._by_sequence:
            tensor.copy_(tensor[beam_idx.to(tensor.device)])

    @property
    def _tensors(self) -> list[Tensor]:
        """All that have a row for each sequence."""
        return [*self._by_sequence, *(tensor for layer in self.layers for tensor in layer.tensors)]

    @property
    def _by_sequence(self) -> Sequence[Tensor]:
        return self.compressed, self.is_real
