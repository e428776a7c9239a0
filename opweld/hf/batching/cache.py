"""The engine's cache as a model of transformers sees it.

Its `update` stores only latents. Otherwise attention gets the step's own keys and values, and pages them. So a model
may work on them in between, token by token.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from opweld.engine.cache import AttentionLayer
from opweld.hf.batching.indexer import Keys, Window
from opweld.hf.batching.latents import Unexpanded, expanded, up_projections
from opweld.hf.interfaces.attention import Call


class PackedCache(Cache):
    """Sequences of many lengths have no one length, so a model that computes with it fails here."""

    layers: list[Any]

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer := self.layers[layer_idx], PagedLatents):
            layer.store(key_states, value_states)
        return key_states, value_states

    def update_compressed_states(self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return Keys(self.layers[layer_idx], states)

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Any:
        return Keys(self.layers[layer_idx], indexer_key_states)

    def get_compression_tail(self, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return Window(self.layers[layer_idx])

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return None


class PagedAttention:
    def __init__(self, paged: AttentionLayer, caps_scores: bool) -> None:
        self.paged, self.caps_scores = paged, caps_scores

    def attend(self, call: Call) -> Tensor:
        dtype = call.value.dtype  # Autocast leaves the other two in float32, after RoPE.
        q, k = (x if x.dtype == dtype else x.to(dtype) for x in (call.query, call.key))
        softcap = call.softcap if self.caps_scores else None
        return self.paged.attend(q, k, call.value, call.scale, softcap or 0.0, call.sinks)


class Indexed:
    """The side of a layer that an indexer's stand-ins call."""

    def __init__(self, paged: AttentionLayer, tail: int) -> None:
        self.paged, self.tail = paged, tail

    def pool(self, states: Tensor, tokens: int, places: Tensor) -> Tensor:
        return self.paged.pools_of(states[0])[None]

    def choose(self, q: Tensor, keys: Tensor, weights: Tensor, count: int, masks: object) -> Tensor:
        return self.paged.choose(q, keys, weights, count)

    @property
    def ranks(self) -> Tensor:
        return self.paged.batch.ranks


class PagedChoice(Indexed):
    """Attention to the keys that an indexer has chosen."""

    def attend(self, call: Call) -> Tensor:
        assert call.indices is not None
        q, k = (x.to(call.value.dtype) for x in (call.query, call.key))
        return self.paged.attend_to_chosen(
            q, k, call.value, _scale(call), self.paged.with_tails(call.indices, self.tail)
        )


class PagedLatents(Indexed):
    """The model still expands the step's own latents. Nothing reads the result, so a compiled step leaves that out."""

    def __init__(self, paged: AttentionLayer, tail: int, up_projection: str) -> None:
        super().__init__(paged, tail)
        self.up_projection = up_projection

    def store(self, latents: Any, rotary: Any) -> None:
        if isinstance(latents, Unexpanded):
            latents, rotary = latents.latents, rotary.latents
        self.paged.append(latents.to(self.paged.k.dtype), rotary.to(self.paged.v.dtype))

    def attend(self, call: Call) -> Tensor:
        call = expanded(call)
        matrices = up_projections(getattr(call.module, self.up_projection), self.paged.k.shape[3], call)
        operands = (call.query.to(call.value.dtype), *matrices, _scale(call))
        if call.indices is None:
            return self.paged.attend_to_latents(*operands)
        return self.paged.attend_to_chosen_latents(*operands, self.paged.with_tails(call.indices, self.tail))


def _scale(call: Call) -> float:
    return call.query.shape[3] ** -0.5 if call.scale is None else call.scale


class States(LinearAttentionLayer):
    """The model hands what it gets from here to its convolution and its recurrence, whose stand-ins call back."""

    record_past = False

    def __init__(self, slots: Any) -> None:
        """`slots` is the engine's `DeltaNetLayer`, or None for a layer that keeps nothing."""
        self.slots, self.has_previous_state, self.conv_states = slots, {0: True}, {0: None}

    @property
    def recurrent_states(self) -> Any:  # type: ignore[override]
        return {0: self}

    def update_conv_state(self, conv_states: Tensor, *args: Any, **kwargs: Any) -> Callable[..., Tensor]:  # type: ignore[override]
        return functools.partial(self.convolve, conv_states)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
    ) -> Tensor:
        return self.slots.convolve(x, weight, bias, activation and "silu")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalizes: bool) -> tuple[Tensor, None]:
        return self.slots.recur(q, k, v, g, beta, normalizes), None

    def scan(self, *operands: Any) -> Tensor:
        return self.slots.scan(*operands)


class Hybrid(LinearAttentionLayer):
    """A layer in which attention and a recurrence run side by side."""

    record_past = False

    def __init__(self, attention: Any, states: States) -> None:
        self.attention, self.states = attention, states
        self.has_previous_state, self.conv_states = {0: True}, {0: None}

    @property
    def recurrent_states(self) -> Any:  # type: ignore[override]
        return {0: self.states}

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        return self.states.update_conv_state(*args, **kwargs)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        return self.states

    def attend(self, call: Call) -> Tensor:
        return self.attention.attend(call)


def by_model_layer(layers: list[Any], hybrids: tuple[int, ...]) -> list[Any]:
    """From the order of `Layout.layers`."""
    count = len(layers) - len(hybrids)
    beside = dict(zip(hybrids, layers[count:], strict=True))
    return [Hybrid(layer, beside[index]) if index in beside else layer for index, layer in enumerate(layers[:count])]


def no_mask(like: Tensor) -> Tensor:
    """transformers passes a mask of four dimensions on as it is, and makes none."""
    return like.new_empty((1, 1, 0, 0), dtype=torch.bool)
