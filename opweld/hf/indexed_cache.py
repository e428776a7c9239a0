"""The cache of compiled steps for attention that an indexer chooses. Each layer also keeps its indexer's keys.

Older releases of transformers store a key for each token. Newer ones leave out padding, and may pool several tokens
into a key, with a tail of those that are yet to be pooled.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, StaticCache, cache_utils

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.graph_passes.repeats.sizes import resident
from opweld.hf.cache import Layer, StepCache

_POOLS = hasattr(cache_utils, "StaticCompressedLayer")
KEEPS_LATENTS = _POOLS
"""The older releases also expand such a layer's keys and values before they cache them."""
COUNTS_TOKENS = _POOLS
"""An indexer's mask holds running counts of real tokens. In the older releases it is that of attention."""
_STATIC, _DYNAMIC = (
    getattr(cache_utils, f"{kind}{'Compressed' if _POOLS else 'Indexed'}Layer") for kind in ("Static", "Dynamic")
)
_NAME = "indexer"


def has_indexer(config: PreTrainedConfig) -> bool:
    return any(type(layer) is _STATIC for layer in StaticCache(config, 1).layers)


class IndexedLayer(Layer):
    """By name, `streams` of [B, rows, D]. A layer that takes over an earlier one's choice has none."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.streams: dict[str, Tensor] = {}
        self.group_sizes: dict[str, int] = {}
        self.tails: dict[str, Tensor] = {}
        self.indexed: Tensor | None = None
        """How many tokens the stream has, where the call does not say."""

    def append(self, keys: Tensor) -> Tensor:
        if self.indexed is None:
            self.indexed = resident(keys.new_zeros((), dtype=torch.int64))
        rows = self.indexed + torch.arange(keys.shape[1], device=keys.device)
        self.indexed.add_(keys.shape[1])
        return self._stream(_NAME, keys, 1).index_copy_(1, rows, keys)

    def write(self, name: str, keys: Tensor, tokens_before: Tensor, group_size: int, tail: Tensor | None) -> Tensor:
        """`tokens_before` is a column. Rows that hold no whole group yet are overwritten later."""
        if tail is not None:
            if name not in self.tails:
                self.tails[name] = resident(tail.new_zeros(tail.shape))
            self.tails[name].copy_(tail)
        sequences = torch.arange(keys.shape[0], device=keys.device)[:, None]
        rows = tokens_before // group_size + torch.arange(keys.shape[1], device=keys.device)
        return self._stream(name, keys, group_size).index_put_((sequences, rows), keys)

    def _stream(self, name: str, keys: Tensor, group_size: int) -> Tensor:
        if name not in self.streams:
            self.group_sizes[name], rows = group_size, ceil_div(self.max_cache_len, group_size)
            self.streams[name] = resident(keys.new_zeros(len(keys), rows, keys.shape[2]), (0, 1))
        return self.streams[name]

    def grow(self, capacity: int) -> None:
        for name, stream in self.streams.items():
            more = ceil_div(capacity, self.group_sizes[name]) - stream.shape[1]
            self.streams[name] = resident(F.pad(stream, (0, 0, 0, more)), (0, 1))
        super().grow(capacity)

    def reset(self) -> None:
        super().reset()
        for tensor in (*self.streams.values(), *self.tails.values(), self.indexed):
            if tensor is not None:
                tensor.zero_()

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        for tensor in (*self.streams.values(), *self.tails.values()):
            tensor.copy_(tensor[beam_idx.to(tensor.device)])

    def new_kept(self) -> Any:
        return _DYNAMIC()

    def can_resume(self, kept: Any, length: int) -> bool:
        if not super().can_resume(kept, length):
            return False
        return not length or [x.keys() for x in _held_by(kept)] == [self.streams.keys(), self.tails.keys()]

    def resume(self, kept: Any, length: int) -> None:
        super().resume(kept, length)
        streams, tails = _held_by(kept)
        for name, stream in streams.items():
            rows = min(stream.shape[1], self.streams[name].shape[1])
            self.streams[name][:, :rows] = stream[:, :rows]
        for name, tail in tails.items():
            self.tails[name].copy_(tail)
        if self.indexed is not None:
            self.indexed.fill_(length)

    def keep(self, kept: Any, length: int) -> Any:
        streams = {name: x[:, : ceil_div(length, self.group_sizes[name])] for name, x in self.streams.items()}
        if _POOLS:
            kept.compressed_states, kept.compression_tails = streams, dict(self.tails)
        elif streams:
            kept.lazy_initialization_indexer(streams[_NAME])
            kept.indexer_keys = streams[_NAME]
        return super().keep(kept, length)

    def _is_counterpart(self, kept: Any) -> bool:
        return type(kept) is _DYNAMIC


def _held_by(kept: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The streams and the tails of transformers' own layer."""
    if _POOLS:
        return kept.compressed_states, kept.compression_tails
    return {_NAME: kept.indexer_keys} if kept.is_indexer_initialized else {}, {}


class IndexedCache(StepCache):
    counterparts: ClassVar = {_STATIC: IndexedLayer}

    def __init__(self, config: PreTrainedConfig, capacity: int, format: str) -> None:
        if format != "16-bit":
            raise ValueError('opweld: an indexer chooses the keys of this model, so its cache must be "16-bit"')
        super().__init__(config, capacity, format)

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        keys = self._tied(self.layers[layer_idx].append(indexer_key_states), 1)
        return keys if self.step is None or not self.step.is_prompt else keys[:, : self.step.mask.size(1)]

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = _NAME,
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """The mask holds running counts of real tokens, which also hide the stream's unfilled rows."""
        before = attention_mask[:, -query_length - 1, None]
        return self._tied(self.layers[layer_idx].write(name, states, before, group_size, tail), group_size)

    def get_compression_tail(self, layer_idx: int, name: str = _NAME) -> Tensor | None:
        return self.layers[layer_idx].tails.get(name)

    def _tied(self, stream: Tensor, group_size: int) -> Tensor:
        """As with `tie_sizes`, the comparison gives all layers' streams one size."""
        if stream.size(1) == (self.extent.size(2) + group_size - 1) // group_size:
            pass
        return stream
