"""The cache of an accelerated `generate()`: tensors of a fixed size and address, as CUDA graphs need."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, LinearAttentionLayer, StaticCache, StaticLayer, StaticSlidingWindowLayer

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.graph_passes.rewrites.cache_positions import OVERFLOW
from opweld.graph_passes.torch_internals import assert_on_device, mark_static_address
from opweld.hf import delta_rule
from opweld.hf.attention import Stored
from opweld.kv_cache import KVCache

_LEAST_CAPACITY, _LARGEST_STEP = 1024, 16384


def capacity_for(tokens: int) -> int:
    """Each capacity is compiled for, so there are few of them."""
    return min(power_of_two_above(tokens, least=_LEAST_CAPACITY), ceil_div(tokens, _LARGEST_STEP) * _LARGEST_STEP)


class Layer(StaticLayer):
    """Keys and values as they come."""

    cumulative_length: Any
    tensor_names: tuple[str, ...] = ("keys", "values")

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.tensor_names]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.batch_size, self.device = len(key_states), key_states.device
        self._hold(self._allocate(key_states, value_states))
        self.cumulative_length = self.cumulative_length.to(self.device)
        mark_static_address(self.cumulative_length)
        self.is_initialized = True

    def reorder_cache(self, beam_idx: Any) -> None:
        _reorder(self.tensors, beam_idx)

    def grow(self, capacity: int) -> None:
        grown = [F.pad(tensor, (0, 0, 0, capacity - self.max_cache_len)) for tensor in self.tensors]
        self._hold(grown)
        self.max_cache_len = capacity

    def _allocate(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Under autocast, the two differ in dtype."""
        return [rows.new_zeros(*rows.shape[:2], self.max_cache_len, rows.shape[3]) for rows in (keys, values)]

    def _hold(self, tensors: list[Tensor]) -> None:
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            mark_static_address(tensor)
            setattr(self, name, tensor)


class QuantizedLayer(Layer):
    """Codes and scales, which only `attn_implementation="opweld"` can read."""

    tensor_names = (*Layer.tensor_names, "key_scales", "value_scales")

    def __init__(self, max_cache_len: int, format: str) -> None:
        super().__init__(max_cache_len)
        self.format = format

    def _allocate(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        batch, heads, _, head_size = keys.shape
        sizes = (batch, heads, self.max_cache_len, head_size)
        return KVCache.allocate(*sizes, self.format, value_size=values.shape[3], device=keys.device).tensors

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        keys, values, key_scales, value_scales = self.tensors
        cache = KVCache(keys, values, None, key_scales, value_scales, self.format)
        cache.append(key_states, value_states, self.cumulative_length)
        self.cumulative_length.add_(key_states.shape[2])
        if not torch.compiler.is_compiling():  # `generate()` has made room beforehand
            assert_on_device(self.cumulative_length <= self.max_cache_len, OVERFLOW)
        stored = Stored(cache, self.cumulative_length)
        return stored, stored


class StateLayer(LinearAttentionLayer):
    """The convolution's history and the state of a gated delta net. Neither grows with the sequence."""

    tensors: tuple[Tensor, ...] = ()
    """As in `Layer`, what holds a row for each token."""

    @property
    def states(self) -> list[Tensor]:
        return [state for state in (*self.conv_states.values(), *self.recurrent_states.values()) if state is not None]

    def reset(self) -> None:
        """A past of zeros is as good as none, and lets one graph serve a first prompt and a later one."""
        has_past = self.has_previous_state.copy()
        super().reset()
        self.has_previous_state.update(has_past)

    def reorder_cache(self, beam_idx: Any) -> None:
        _reorder(self.states, beam_idx)


def _reorder(tensors: list[Tensor], order: Tensor) -> None:
    for tensor in tensors:
        tensor.copy_(tensor[order.to(tensor.device)])


class GenerationCache(Cache):
    """A sliding window keeps every token too. Its mask hides the old ones, and attention does not read them."""

    layers: list[Any]
    keeps_padding_mask = False
    """Whether a step needs the mask of its own tokens alone."""

    def __init__(self, config: PreTrainedConfig, capacity: int, format: str) -> None:
        known: list[type] = [StaticLayer, StaticSlidingWindowLayer]
        if delta_rule.is_used_by(config):
            known.append(LinearAttentionLayer)
        layers = StaticCache(config, capacity).layers
        if others := {type(layer).__name__ for layer in layers if type(layer) not in known}:
            raise ValueError(
                f"opweld: the model's cache has a {' and a '.join(sorted(others))}, but must hold only"
                " the keys and values of full or sliding-window attention, and the states of gated delta nets"
            )

        def counterpart(layer: object) -> Layer | StateLayer:
            if isinstance(layer, LinearAttentionLayer):
                return StateLayer(layer.number_of_states)
            return Layer(capacity) if format == "16-bit" else QuantizedLayer(capacity, format)

        super().__init__([counterpart(layer) for layer in layers])
        self.capacity, self.format = capacity, format
        self.layer_types = set(getattr(config.get_text_config(decoder=True), "layer_types", None) or ())

    @property
    def is_hybrid(self) -> bool:
        return any(isinstance(layer, StateLayer) for layer in self.layers)

    def make_room(self, tokens: int) -> None:
        if self.capacity < tokens:
            self.capacity = capacity_for(tokens)
            for layer in self.layers:
                if isinstance(layer, Layer):
                    layer.grow(self.capacity)
