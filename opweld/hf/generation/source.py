"""What an encoder-decoder's steps read of its source: the encoder's results, and the cross-attention's keys and values.

They are held in tensors that seldom move, so a step's CUDA graph reads them in place, call after call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

from opweld.custom_ops.runtime.launch import power_of_two_above
from opweld.graph_passes.repeats.sizes import resident, tie_sizes
from opweld.hf.cache import Layer, StepCache, lasting_tensors

OUTPUTS, MASK = "encoder_outputs", "attention_mask"
STATES = "last_hidden_state"

_LEAST_CAPACITY = 64


class CrossLayer(Layer):
    """Written whole, by a call's first step."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        for held, rows in zip(self.tensors, (key_states, value_states), strict=True):
            held.copy_(rows)
        return key_states, value_states

    def resize(self, capacity: int) -> None:
        if self.is_initialized and capacity != self.max_cache_len:
            self.grow(capacity)
        self.max_cache_len = capacity


class Source(Cache):
    """The cross-attention's cache, with the `arguments` of the model's `forward` that describe the source."""

    layers: list[Any]

    def __init__(self, layers: int) -> None:
        super().__init__([CrossLayer(0) for _ in range(layers)])
        self.length = self.capacity = 0
        self.arguments: dict[str, Any] = {}
        self._held: dict[tuple[str, str], Tensor] = {}

    def hold(self, outputs: ModelOutput, mask: Tensor | None, pads: bool) -> None:
        """If it `pads`, sources of many lengths share one capacity, and so one CUDA graph."""
        states = outputs[STATES]
        self.length = capacity = states.shape[1]
        if pads:
            capacity = max(self.capacity, power_of_two_above(self.length, least=_LEAST_CAPACITY))
            mask = states.new_ones(states.shape[:2], dtype=torch.int64) if mask is None else mask.bool().long()

        def held(place: tuple[str, str], given: Tensor) -> Tensor:
            shape = (len(given), capacity, *given.shape[2:]) if pads else given.shape
            own = self._held.get(place)
            if own is None or (own.shape, own.dtype) != (shape, given.dtype):
                own = self._held[place] = resident(given.new_empty(shape, device=states.device), (0, 1))
            if not pads:
                return own.copy_(given)
            own[:, : self.length], own[:, self.length :] = given, 0
            return own

        with lasting_tensors():
            fields = {name: held((OUTPUTS, name), tensor) for name, tensor in outputs.items()}
            self.arguments = {OUTPUTS: type(outputs)(**fields), MASK: None if mask is None else held((MASK, ""), mask)}
            for layer in self.layers:
                layer.resize(capacity)
        self.capacity = capacity


class DecoderCache(StepCache):
    """The self-attention's cache, and its `source`. Beams share their source, so that is never reordered."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config, 1, "16-bit")
        self.source = Source(len(self.layers))

    def paired(self, is_filled: bool) -> EncoderDecoderCache:
        """As the model takes it. Unless the source `is_filled`, the model computes its keys and values."""
        tie_sizes([tensor for layer in self.source.layers for tensor in layer.tensors], axis=2)
        return _Pair(self, is_filled)

    def drop_unused_layers(self) -> None:
        """T5's configuration counts the encoder's layers, and its decoder may have fewer."""
        while len(self.layers) > 1 and not self.layers[-1].is_initialized:
            del self.layers[-1], self.source.layers[-1]

    @property
    def is_in_use(self) -> bool:
        return all(layer.is_initialized for layer in (*self.layers, *self.source.layers))

    def keep(self, kept: Any, length: int) -> Any:
        if isinstance(kept.self_attention_cache, StaticCache):
            kept = EncoderDecoderCache(DynamicCache(), DynamicCache())
        parts = (self, kept.self_attention_cache, length), (self.source, kept.cross_attention_cache, self.source.length)
        for ours, theirs, count in parts:
            theirs.layers = theirs.layers or [layer.new_kept() for layer in ours.layers]
            for own, layer in zip(ours.layers, theirs.layers, strict=False):
                own.keep(layer, count)
        kept.is_updated.update(dict.fromkeys(range(len(self.layers)), True))
        return kept

    def release(self, kept: Any) -> None:
        super().release(kept.self_attention_cache)
        super().release(kept.cross_attention_cache)


class _Pair(EncoderDecoderCache):
    self_attention_cache: Any
    cross_attention_cache: Any

    def __init__(self, cache: DecoderCache, is_filled: bool) -> None:
        self.self_attention_cache, self.cross_attention_cache = cache, cache.source
        self.is_updated: Any = _ForEachLayer(is_filled)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.self_attention_cache.get_query_offset(layer_idx)


class _ForEachLayer:
    """Stands for a dictionary by layer. A step then changes no Python object, and equal layers are traced once."""

    def __init__(self, value: bool) -> None:
        self.value = value

    def get(self, layer_idx: int, default: object = None) -> bool:
        return self.value

    def __getitem__(self, layer_idx: int) -> bool:
        return self.value

    def __setitem__(self, layer_idx: int, value: bool) -> None:
        pass


def has_one_length(outputs: ModelOutput, mask: Tensor | None) -> bool:
    """Whether the source is a state for each position, and the mask has a flag for each."""
    return list(outputs) == [STATES] and (mask is None or mask.shape == outputs[STATES].shape[:2])


def hides_masked_positions(forward: Callable[..., Any], outputs: ModelOutput) -> bool:
    """Whether the decoder reads what `attention_mask` shows of the source, and nothing else. Whisper's reads it all."""
    states = outputs[STATES]
    one = torch.arange(states.shape[2], device=states.device).sin().to(states.dtype)
    mask = torch.tensor([[1, 0]], device=states.device)

    def logits(shown: Tensor, hidden: Tensor) -> Tensor:
        source = {OUTPUTS: type(outputs)(**{STATES: torch.stack((shown, hidden))[None]}), MASK: mask}
        return forward(**source, decoder_input_ids=mask[:, :1], use_cache=False, return_dict=True).logits

    plain = logits(one, one)
    return plain.equal(logits(one, -one)) and not plain.equal(logits(-one, one))
