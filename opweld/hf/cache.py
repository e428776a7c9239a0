"""The cache that compiled steps run on: tensors that move only when it grows, as CUDA graphs need.

It never leaves `generate()`. A kept cache is copied into it before the first step, and out of it after the last.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, cache_utils
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.functional.kv_cache import KVCache
from opweld.graph_passes.compat.cuda_graph_internals import mark_static_address
from opweld.graph_passes.compat.torch_internals import assert_on_device
from opweld.graph_passes.repeats.sizes import resident, tie_sizes
from opweld.graph_passes.rewrites.cache_positions import OVERFLOW
from opweld.hf import delta_nets
from opweld.hf.interfaces.attention import Stored
from opweld.hf.kept_cache import (
    QUANTIZED_TENSORS,
    GenerationCache,
    KeptQuantizedLayer,
    allocate,
    for_each_head,
    static_scales_of,
)

_LEAST_CAPACITY, _LARGEST_STEP = 256, 16384
_RESERVED_TOKENS = 1024
# Layers of these types have a place in the cache, which stays empty.
_FEED_FORWARD = ("mlp", "moe")
# Newer releases have this class for them, and for layers that read another's keys.
_PLACEHOLDER: Any = getattr(cache_utils, "DummyLayer", ())
_STATE_FIELDS = tuple(vars(LinearAttentionLayer()))


def keeps_nothing(config: PreTrainedConfig, layer: int) -> bool:
    types = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    return layer < len(types) and types[layer] in _FEED_FORWARD


def capacity_for(tokens: int) -> int:
    """Each growth copies the cache and records the step again, so there are few capacities."""
    return min(power_of_two_above(tokens, least=_LEAST_CAPACITY), ceil_div(tokens, _LARGEST_STEP) * _LARGEST_STEP)


def room_after(length: int, limit: int) -> int:
    """What to allocate for a call that has come so far. Many allow far more tokens than they make."""
    return max(min(length + _RESERVED_TOKENS, limit), length + 1)  # A full cache would get a graph of its own.


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """A tensor that is made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Layer(StaticLayer):
    """Keys and values as they come."""

    cumulative_length: Any
    tensor_names: tuple[str, ...] = ("keys", "values")

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.tensor_names] if self.is_initialized else []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.batch_size, self.device = len(key_states), key_states.device
        self._hold(self._allocate(key_states, value_states))
        self.cumulative_length = self.cumulative_length.to(self.device)
        mark_static_address(self.cumulative_length)
        self.is_initialized = True

    def first(self, count: int) -> tuple[Any, Any]:
        """What `update` returns, cut to so many tokens."""
        keys, values = self.tensors
        return keys[:, :, :count], values[:, :, :count]

    def reorder_cache(self, beam_idx: Any) -> None:
        _reorder(self.tensors, beam_idx)

    def grow(self, capacity: int) -> None:
        grown = [F.pad(tensor, (0, 0, 0, capacity - self.max_cache_len)) for tensor in self.tensors]
        self._hold(grown)
        self.max_cache_len = capacity

    def new_kept(self) -> Any:
        return DynamicLayer()

    def can_resume(self, kept: Any, length: int) -> bool:
        if not self._is_counterpart(kept) or kept.get_seq_length() != length:
            return False
        pairs = [(tensor, getattr(kept, name)) for name, tensor in self._named_tensors()] if length else []
        return all((a.shape[:2], a.shape[3], a.device) == (b.shape[:2], b.shape[3], b.device) for a, b in pairs)

    def resume(self, kept: Any, length: int) -> None:
        """A sliding window holds only its latest tokens."""
        held = kept.keys.shape[2]
        for name, tensor in self._named_tensors():
            tensor[:, :, length - held : length] = getattr(kept, name)[:, :, :held]
        self.cumulative_length.fill_(length)

    def keep(self, kept: Any, length: int) -> Any:
        """Gives `kept` views of the tokens so far."""
        start = max(length - kept.sliding_window + 1, 0) if kept.is_sliding else 0
        kept.lazy_initialization(*self.tensors[:2])
        vars(kept).update({name: tensor[:, :, start:length] for name, tensor in self._named_tensors()})
        if kept.is_sliding:
            kept.cumulative_length = length
        return kept

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self.tensor_names, self.tensors, strict=True)

    def _is_counterpart(self, kept: Any) -> bool:
        return type(kept) in (DynamicLayer, DynamicSlidingWindowLayer)

    def _allocate(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Under autocast, the two differ in dtype."""
        return [rows.new_zeros(*rows.shape[:2], self.max_cache_len, rows.shape[3]) for rows in (keys, values)]

    def _hold(self, tensors: list[Tensor]) -> None:
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            setattr(self, name, resident(tensor, (0, 2)))


class QuantizedLayer(Layer):
    """Codes and scales, which only `attn_implementation="opweld"` can read."""

    tensor_names = QUANTIZED_TENSORS
    static_scales: Tensor | None = None

    def __init__(self, max_cache_len: int, format: str, static_scales: Tensor | None) -> None:
        super().__init__(max_cache_len)
        self.format, self.static_scales = format, static_scales

    def new_kept(self) -> Any:
        return KeptQuantizedLayer(self.format, self.static_scales)

    def _is_counterpart(self, kept: Any) -> bool:
        return type(kept) is KeptQuantizedLayer and kept.format == self.format

    def _allocate(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        if (scales := for_each_head(self.static_scales, keys)) is not None:
            self.static_scales = resident(scales)
        return allocate(keys, values, self.max_cache_len, self.format).tensors

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        cache = self.codes()
        cache.append(key_states, value_states, self.cumulative_length)
        self.cumulative_length.add_(key_states.shape[2])
        if not torch.compiler.is_compiling():  # `generate()` has made room beforehand
            assert_on_device(self.cumulative_length <= self.max_cache_len, OVERFLOW)
        stored = Stored(cache, self.cumulative_length)
        return stored, stored

    def first(self, count: int) -> tuple[Any, Any]:
        stored = Stored(self.codes(count), None)
        return stored, stored

    def codes(self, count: int | None = None) -> KVCache:
        keys, values, *scales = self.tensors if count is None else [each[:, :, :count] for each in self.tensors]
        return KVCache(keys, values, None, scales[0], scales[1], self.format, self.static_scales)


class StateLayer(LinearAttentionLayer):
    """The convolution's history and the state of a gated delta net or of Mamba-2. Neither grows with the sequence."""

    tensor_names: tuple[str, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    """As in `Layer`, what holds a row for each token."""

    @property
    def states(self) -> list[Tensor]:
        return _states(self)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        super().lazy_initialization(*args, **kwargs)
        for state in self.states:
            resident(state)

    def reset(self) -> None:
        """A past of zeros is as good as none, and lets one graph serve a first prompt and a later one."""
        has_past = self.has_previous_state.copy()
        super().reset()
        self.has_previous_state.update(has_past)

    def reorder_cache(self, beam_idx: Any) -> None:
        _reorder(self.states, beam_idx)

    def new_kept(self) -> Any:
        return LinearAttentionLayer(self.number_of_states)

    def can_resume(self, kept: Any, length: int) -> bool:
        return type(kept) is LinearAttentionLayer and self._has_states_like(kept, length)

    def _has_states_like(self, kept: Any, length: int) -> bool:
        if any(kept.has_previous_state.values()) != bool(length):
            return False
        return not length or [(x.shape, x.device) for x in self.states] == [(x.shape, x.device) for x in _states(kept)]

    def resume(self, kept: Any, length: int) -> None:
        counters = [(x, vars(kept)[name]) for name, x in self._fields() if isinstance(x, Tensor)]
        for own, theirs in (*zip(self.states, _states(kept), strict=True), *counters):
            own.copy_(theirs)

    def keep(self, kept: Any, length: int) -> Any:
        """Gives `kept` the states themselves."""
        vars(kept).update({name: copy.copy(x) if isinstance(x, dict) else x for name, x in self._fields()})
        return kept

    def _fields(self) -> list[tuple[str, Any]]:
        return [(name, x) for name, x in vars(self).items() if name in _STATE_FIELDS]


class EmptyLayer(StateLayer):
    """For a layer that is only an MLP, or reads another's keys. `kind` is the class that transformers has for it."""

    def __init__(self, kind: type) -> None:
        super().__init__()
        self.kind = kind

    def new_kept(self) -> Any:
        return self.kind()

    def can_resume(self, kept: Any, length: int) -> bool:
        return type(kept) is self.kind

    def resume(self, kept: Any, length: int) -> None:
        pass

    def keep(self, kept: Any, length: int) -> Any:
        return kept


def has_states(layer: object) -> bool:
    return isinstance(layer, StateLayer) and not isinstance(layer, EmptyLayer)


class HybridLayer(Layer, StateLayer):  # type: ignore[misc]
    """For a layer in which attention and a recurrence run side by side."""

    def __init__(self, max_cache_len: int, number_of_states: int) -> None:
        Layer.__init__(self, max_cache_len)
        StateLayer.__init__(self, number_of_states)

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:  # type: ignore[override]
        (StateLayer if states else Layer).lazy_initialization(self, *keys_and_values, **states)

    def reset(self) -> None:
        Layer.reset(self)
        StateLayer.reset(self)

    def reorder_cache(self, beam_idx: Any) -> None:
        _reorder([*self.tensors, *self.states], beam_idx)

    def new_kept(self) -> Any:
        return LinearAttentionAndFullAttentionLayer(self.number_of_states)

    def can_resume(self, kept: Any, length: int) -> bool:
        return Layer.can_resume(self, kept, length) and self._has_states_like(kept, length)

    def resume(self, kept: Any, length: int) -> None:
        Layer.resume(self, kept, length)
        StateLayer.resume(self, kept, length)

    def keep(self, kept: Any, length: int) -> Any:
        return Layer.keep(self, StateLayer.keep(self, kept, length), length)

    def _is_counterpart(self, kept: Any) -> bool:
        return type(kept) is LinearAttentionAndFullAttentionLayer


def _states(layer: LinearAttentionLayer) -> list[Tensor]:
    return [state for state in (*layer.conv_states.values(), *layer.recurrent_states.values()) if state is not None]


def _unshare(layer: Any) -> None:
    """Replaces each tensor of a kept layer with a copy."""
    for table in (vars(layer), *(x for x in vars(layer).values() if isinstance(x, dict))):
        for name, x in table.items():
            if isinstance(x, Tensor):
                table[name] = x.clone(memory_format=torch.contiguous_format)


def _reorder(tensors: list[Tensor], order: Tensor) -> None:
    for tensor in tensors:
        tensor.copy_(tensor[order.to(tensor.device)])


class StepInputs(NamedTuple):
    """A step's sizes are taken from these tensors, since numbers would not stay dynamic across a graph break."""

    tokens: Tensor
    mask: Tensor
    """As wide as the cache in a decode step, and else as the tokens so far."""

    @property
    def is_prompt(self) -> bool:
        return self.tokens.size(1) > 1


class StepCache(Cache):
    """A sliding window keeps every token too. Its mask hides the old ones, and attention does not read them."""

    layers: list[Any]
    keeps_padding_mask = False
    """Whether a step needs the mask of its own tokens alone."""
    step: StepInputs | None = None
    counterparts: ClassVar[Mapping[type, type[Layer]]] = {}
    """For further kinds of transformers' static layers."""
    extent: Tensor
    """Empty, and as long as the layers' tensors."""

    def __init__(self, config: PreTrainedConfig, capacity: int, format: str) -> None:
        known: list[type] = [StaticLayer, StaticSlidingWindowLayer, *self.counterparts]
        if delta_nets.is_used_by(config):
            known += LinearAttentionLayer, LinearAttentionAndStaticFullAttentionLayer
        layers = StaticCache(config, capacity).layers
        empty = {n for n, layer in enumerate(layers) if keeps_nothing(config, n) or isinstance(layer, _PLACEHOLDER)}
        kinds = {type(layer) for index, layer in enumerate(layers) if index not in empty}
        if others := {kind.__name__ for kind in kinds.difference(known)}:
            raise ValueError(
                f"opweld: the model's cache has a {' and a '.join(sorted(others))}, but must hold only"
                " the keys and values of full or sliding-window attention, and the states of gated delta nets"
                " or Mamba-2"
            )

        def counterpart(index: int, layer: object) -> Layer | StateLayer:
            if index in empty:
                return EmptyLayer(type(layer))
            if isinstance(layer, LinearAttentionAndStaticFullAttentionLayer):
                if format != "16-bit":
                    raise ValueError('opweld: a layer has states beside its keys, so the cache must be "16-bit"')
                return HybridLayer(capacity, layer.number_of_states)
            if isinstance(layer, LinearAttentionLayer):
                return StateLayer(layer.number_of_states)
            if format == "16-bit":
                return self.counterparts.get(type(layer), Layer)(capacity)
            return QuantizedLayer(capacity, format, static_scales_of(config, index, format))

        super().__init__([counterpart(index, layer) for index, layer in enumerate(layers)])
        self.format = format
        self._set_capacity(capacity)

    def _set_capacity(self, capacity: int) -> None:
        """A step with an input on another device could not be recorded."""
        devices = (tensor.device for layer in self.layers for tensor in layer.tensors)
        self.capacity, self.extent = capacity, resident(torch.empty(0, 0, capacity, device=next(devices, None)), [2])

    @contextmanager
    def reading(self, step: StepInputs) -> Iterator[None]:
        """In this block a prompt sees the filled part alone. The backend can then tell what its masks mean."""
        self.step = step
        try:
            yield
        finally:
            self.step = None

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        whole, layer = super().update(key_states, value_states, layer_idx, *args, **kwargs), self.layers[layer_idx]
        tie_sizes([self.extent, *layer.tensors], axis=2)
        if self.step is None or not self.step.is_prompt:
            return whole
        length = self.step.mask.size(1)
        if key_states.size(2) <= length:  # This guard tells the backend that each query has its own key to see.
            pass
        return layer.first(length)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Dynamo would take `capacity` for a constant."""
        return self.extent.size(2) if self.step is None else self.step.mask.size(1), 0

    def get_query_offset(self, layer_idx: int = 0) -> int:
        if self.step is None or not self.step.is_prompt:
            return super().get_query_offset(layer_idx)
        return self.step.mask.size(1) - self.step.tokens.size(1)

    @property
    def is_hybrid(self) -> bool:
        return any(map(has_states, self.layers))

    @property
    def is_in_use(self) -> bool:
        """Whether the model has written to every layer."""
        layers = (layer for layer in self.layers if not isinstance(layer, EmptyLayer))
        return all(layer.is_initialized if isinstance(layer, Layer) else layer.states for layer in layers)

    def make_room(self, tokens: int) -> None:
        """After a failure, another call goes on where this one stopped."""
        if self.capacity < tokens:
            with lasting_tensors():
                for layer in self.layers:
                    if isinstance(layer, Layer):
                        layer.grow(capacity_for(tokens))
                self._set_capacity(capacity_for(tokens))

    def can_resume(self, kept: Any) -> bool:
        if type(kept) not in (DynamicCache, GenerationCache) or kept.offloading:
            return False
        if not kept.layers:  # It was made without a configuration.
            return self.format == "16-bit" and not self.is_hybrid
        if len(kept.layers) != len(self.layers) or any(getattr(layer, "record_past", False) for layer in kept.layers):
            return False
        length = int(kept.get_seq_length())
        return all(own.can_resume(theirs, length) for own, theirs in zip(self.layers, kept.layers, strict=True))

    def resume(self, kept: Any) -> None:
        """The cache is empty, and has room."""
        if length := int(kept.get_seq_length()):
            for own, theirs in zip(self.layers, kept.layers, strict=True):
                own.resume(theirs, length)

    def keep(self, kept: Any, length: int) -> Any:
        """Returns the kept cache, which now reads this one's memory. That cannot fail halfway, as copying could."""
        kept.layers = kept.layers or [layer.new_kept() for layer in self.layers]
        for own, theirs in zip(self.layers, kept.layers, strict=True):
            own.keep(theirs, length)
        return kept

    def release(self, kept: Any) -> None:
        """Gives the kept cache memory of its own, so that this one can serve the next call."""
        with lasting_tensors():
            for layer in kept.layers:
                _unshare(layer)
