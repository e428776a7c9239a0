"""What DeepSeek-V4 keeps between the steps of an accelerated `generate()`, at fixed addresses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from opweld.graph_passes.rewrites.cache_positions import OVERFLOW
from opweld.graph_passes.torch_internals import assert_on_device, mark_static_address
from opweld.hf.cache import GenerationCache, Layer


def _resident(tensor: Tensor) -> Tensor:
    mark_static_address(tensor)
    return tensor


def _slide(history: Tensor, new: Tensor) -> Tensor:
    """Both, joined along the tokens. `history` then holds the latest of them."""
    joined = torch.cat((history, new), 1)
    history.copy_(joined.narrow(1, new.shape[1], history.shape[1]))
    return joined


class CompressedLayer(Layer):
    """The keys of a sliding window, and by name each compressor's entries and the tokens that it has yet to pool.

    Each tensor is allocated when it is first needed, which is in an eager call.
    """

    def __init__(self, capacity: int, window: int) -> None:
        super().__init__(capacity)
        self.window, self.ratio = window, 1
        self.entries: dict[str, Tensor] = {}
        self.states: dict[str, Tensor] = {}

    @property
    def tensors(self) -> list[Any]:
        return [self.keys, *self.entries.values(), *self.states.values()] if self.is_initialized else []

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("opweld: this cache can be used only in a call of the whole DeepSeek-V4 model")

    def with_window(self, keys: Tensor) -> Tensor:
        if self.keys is None:
            self.keys = _resident(keys.new_zeros(len(keys), self.window - 1, *keys.shape[2:]))
            self.is_initialized = True
        return _slide(self.keys, keys)

    def state(self, name: str, x: Tensor, rows: int, width: int) -> Tensor:
        if name not in self.states:
            self.states[name] = _resident(x.new_zeros(len(x), rows, width, dtype=torch.float32))
        return self.states[name]

    def with_entries(self, name: str, new: Tensor, numbers: Tensor, ratio: int) -> Tensor:
        """Rows that hold no entry yet are overwritten later, and a spare row takes those past the end."""
        if name not in self.entries:
            self.ratio = ratio
            self.entries[name] = _resident(new.new_zeros(len(new), self._rows, new.shape[2]))
        entries = self.entries[name]
        sequences = torch.arange(len(new), device=new.device)[:, None]
        return entries.index_put_((sequences, numbers.clamp(max=entries.shape[1] - 1)), new)

    def grow(self, capacity: int) -> None:
        self.max_cache_len = capacity
        for name, entries in self.entries.items():
            self.entries[name] = _resident(F.pad(entries, (0, 0, 0, self._rows - entries.shape[1])))

    def reset(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()

    @property
    def _rows(self) -> int:
        return self.max_cache_len // self.ratio + 1


class CompressedCache(GenerationCache):
    """Only the stand-in for the model's attention can read it, so that runs with it under any backend, or none."""

    keeps_padding_mask = True

    def __init__(self, config: Any, batch: int, capacity: int, device: torch.device) -> None:
        Cache.__init__(self, [CompressedLayer(capacity, config.sliding_window) for _ in config.layer_types])
        self.capacity, self.format = capacity, "16-bit"
        self.length = _resident(torch.zeros((), dtype=torch.int64, device=device))
        self.compressed = _resident(torch.zeros(batch, dtype=torch.int64, device=device))
        """How many tokens of each sequence the compressors have taken."""
        self.is_real = _resident(torch.zeros(batch, config.sliding_window - 1, dtype=torch.bool, device=device))
        """Which keys of the window exist, and are not padding."""

    def advance(self, is_real: Tensor, compressed: Tensor) -> Tensor:
        """Counts a call's tokens. Returns `is_real` with that of the window before it."""
        self.length.add_(is_real.shape[1])
        self.compressed.add_(compressed)
        if not torch.compiler.is_compiling():  # `generate()` has made room beforehand
            assert_on_device(self.length <= self.capacity, OVERFLOW)
        return _slide(self.is_real, is_real)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length

    def reset(self) -> None:
        super().reset()
        for tensor in (self.length, *self._by_sequence):
            tensor.zero_()

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        for tensor in self._by_sequence:
            tensor.copy_(tensor[beam_idx.to(tensor.device)])

    @property
    def _by_sequence(self) -> Sequence[Tensor]:
        return self.compressed, self.is_real
