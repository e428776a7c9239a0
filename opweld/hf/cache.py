"""The cache of an accelerated `generate()`: tensors of a fixed size and address, as CUDA graphs need."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.graph_passes.rewrites.cache_positions import OVERFLOW
from opweld.graph_passes.torch_internals import assert_on_device, mark_static_address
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
        for tensor in self.tensors:
            tensor.copy_(tensor[beam_idx.to(tensor.device)])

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


class GenerationCache(Cache):
    """A sliding window keeps every token too. Its mask hides the old ones, and attention does not read them."""

    layers: list[Any]

    def __init__(self, config: PreTrainedConfig, capacity: int, format: str) -> None:
        kinds = [type(layer) for layer in StaticCache(config, capacity).layers]
        if others := {kind.__name__ for kind in kinds if kind not in (StaticLayer, StaticSlidingWindowLayer)}:
            raise ValueError(
                f"opweld.accelerate: the model's cache has a {' and a '.join(sorted(others))}, but must hold only"
                " the keys and values of full or sliding-window attention"
            )
        super().__init__([Layer(capacity) if format == "16-bit" else QuantizedLayer(capacity, format) for _ in kinds])

    @property
    def capacity(self) -> int:
        return self.layers[0].max_cache_len

    def make_room(self, tokens: int) -> None:
        for layer in self.layers:
            if layer.max_cache_len < tokens:
                layer.grow(capacity_for(tokens))
