"""Learns from two short calls what a model's layers keep, and whether the engine can run them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import LinearAttentionLayer, StaticLayer

from opweld.engine.layout import Attention, DeltaNet, Heads, Layout
from opweld.fake_impls.checks import Checks
from opweld.fake_impls.conv import MAX_TAPS
from opweld.fake_impls.delta import MAX_KEY_CHANNELS
from opweld.fake_impls.kv_cache import check_head_size
from opweld.fake_impls.sparse import MOST_ROPE_CHANNELS
from opweld.fake_impls.ssm import MAX_STATE_SIZE
from opweld.hf import windows
from opweld.hf.batching.cache import PackedCache, States, by_model_layer, no_mask
from opweld.hf.batching.indexer_probe import FAR_PAST, SeenIndexer, tail_of
from opweld.hf.batching.latents import NotAbsorbed, Unexpanded, expanded, find_latents
from opweld.hf.batching.unsupported import Unsupported
from opweld.hf.cache import keeps_nothing
from opweld.hf.interfaces.attention import Call
from opweld.hf.kept_cache import static_scales_of
from opweld.hf.module_internals import attributes_restored

Forward = Callable[[PackedCache, Tensor, Tensor, Tensor, Tensor], Tensor]

_TOKENS = windows.QUERIES
_KNOWN_TENSORS = ("s_aux", "sinks", "position_ids", "indices")


def layout_of(model: Any, forward: Forward, format: str, notify: Callable[[str], None], is_observed: bool) -> Layout:
    config = model.config.get_text_config(decoder=True)
    static = StaticCache(model.config, 1).layers
    has_states = [isinstance(layer, LinearAttentionLayer) or keeps_nothing(config, n) for n, layer in enumerate(static)]
    hybrids = tuple(index for index, layer in enumerate(static) if has_states[index] and isinstance(layer, StaticLayer))
    has_states = [is_stateful and index not in hybrids for index, is_stateful in enumerate(has_states)]
    has_states += [False] * (config.num_hidden_layers - len(has_states)) + [True] * len(hybrids)
    positions = torch.arange(_TOKENS, device=model.device)

    def call(kind: type[PackedCache], mask: Tensor, past: int) -> tuple[list[Any], Tensor]:
        seen: list[Any] = [_SeenStates() if has else _SeenAttention(past, model.device) for has in has_states]
        cache = kind(by_model_layer(seen, hybrids))
        try:
            with attributes_restored(model):
                return seen, forward(cache, mask, positions[None] * 0, positions[None], positions)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise Unsupported(f"it cannot take packed sequences ({error!r})") from error

    layers, logits = call(_NearCache, empty := no_mask(positions), 0)
    calls = [layer.call for layer in layers if isinstance(layer, _SeenAttention)]
    if not all(calls):
        raise Unsupported("one of its layers does not use transformers' attention interface")
    if any(
        each and each.indices is None and each.mask is not None and each.mask.shape != empty.shape for each in calls
    ):
        raise Unsupported("its attention makes a mask of its own")
    for index, seen in enumerate(layers):
        if isinstance(seen, _SeenAttention) and seen.call and seen.call.indices is not None:
            tail_of(seen.call, layers[: index + 1])
    layers, _ = call(_FarCache, positions.new_ones(1, windows.KEYS), FAR_PAST)
    found: list[Any] = [
        None if keeps_nothing(config, n) else layer.kept(layers[:n], format) for n, layer in enumerate(layers)
    ]
    for layer in found:
        if isinstance(layer, Attention) and layer.source is not None and found[layer.source].window != layer.window:
            raise Unsupported("two layers read the same keys through different windows")
    for index, seen in enumerate(layers):
        if isinstance(seen, _SeenAttention) and seen.expands:
            try:
                found[index] = seen.as_latents(found, index, format, is_observed)
            except NotAbsorbed as reason:
                if found[index].is_sparse or seen.was_put_off:
                    raise Unsupported(f"an indexer chooses keys that cannot be kept as latents: {reason}") from None
                notify(f"latent attention keeps its keys and values expanded, since {reason}")
        if isinstance(seen, _SeenAttention) and (seen.index_size or found[index].is_sparse):
            found[index] = seen.with_indexer(found[index], format)
    for index, layer in enumerate(found):
        is_writer = isinstance(layer, Attention) and layer.source is None
        if is_writer and (scales := static_scales_of(config, index, format)) is not None:
            by_head = scales.expand(2, layer.heads.num_heads).tolist()
            found[index] = replace(layer, static_scales=tuple(map(tuple, by_head)))
    return Layout(tuple(found), format, logits.shape[-1], logits.dtype, logits.device, hybrids)


class _NearCache(PackedCache):
    def update_compressed_states(self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.layers[layer_idx].store_index(states, *args, **kwargs)
        return super().update_compressed_states(states, layer_idx)


class _FarCache(windows.FarCache, _NearCache):
    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """What may be latents is swapped for random ones. The model's are all of one token, and may be zeros."""
        is_put_off, generator = isinstance(key_states, Unexpanded), torch.Generator().manual_seed(0)
        given = [x.latents if is_put_off else x for x in (key_states, value_states)]
        if not isinstance(layer := self.layers[layer_idx], _SeenAttention) or {x.shape[1] for x in given} != {1}:
            return key_states, value_states
        latents, rotary = (torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in given)
        layer.cached = latents, rotary
        return (Unexpanded(latents), Unexpanded(rotary)) if is_put_off else layer.cached


class _SeenAttention(SeenIndexer):
    call: Call | None = None
    cached: tuple[Tensor, Tensor] | None = None
    was_put_off = False

    @property
    def expands(self) -> bool:
        return self.was_put_off or bool(self.call and self.cached and self.call.key.shape[1] > 1)

    def as_latents(self, found: list[Any], index: int, format: str, is_observed: bool) -> Attention:
        if not (self.call and self.cached):
            raise NotAbsorbed("it caches none")
        if is_observed:
            raise NotAbsorbed("a hook may change them")
        is_shared = any(getattr(layer, "source", None) == index for layer in found) or found[index].source is not None
        if format != "16-bit" or found[index].window is not None or is_shared:
            raise NotAbsorbed("they are quantised, in a sliding window or shared between layers")
        heads, latents = find_latents(self.call, *self.cached)
        return replace(found[index], heads=heads, latents=latents)

    def with_indexer(self, kept: Attention, format: str) -> Attention:
        call = self.call
        assert call
        if not kept.is_sparse:
            raise Unsupported("its attention is not given the keys that its indexer chooses")
        if self.index_size and kept.source is not None:
            raise Unsupported("a layer with an indexer reads another layer's keys")
        if format != "16-bit" or call.softcap or call.sinks is not None or call.key.shape[3] > 2 * MOST_ROPE_CHANNELS:
            raise Unsupported("an indexer chooses keys that are quantised or too wide, or have a softcap or sinks")
        return replace(kept, heads=kept.heads._replace(index_size=self.index_size, pooling=self.pooling))

    def attend(self, call: Call) -> Tensor:
        if self.call is not None:
            raise Unsupported("one of its layers attends twice")
        self.was_put_off = isinstance(call.key, Unexpanded)
        self.call = call = expanded(call)
        return call.value.new_zeros(1, _TOKENS, call.query.shape[1], call.value.shape[3])

    def kept(self, earlier: list[Any], format: str) -> Attention:
        call = self.call
        assert call
        given = call.others | {"position_bias": call.position_bias}
        if unknown := [name for name, x in given.items() if isinstance(x, Tensor) and name not in _KNOWN_TENSORS]:
            raise Unsupported(f"its attention takes {' and '.join(unknown)}")
        if not call.is_causal or call.key.shape[2] != _TOKENS:
            raise Unsupported("its attention is not causal self-attention")
        heads = Heads(call.key.shape[1], call.key.shape[3], call.value.shape[3], call.value.dtype)
        try:
            for size in (heads.key_size, heads.value_size):
                check_head_size(Checks("paged_attention", call.key.device), "the head size", size, format)
        except ValueError as error:
            raise Unsupported(str(error)) from error
        calls = (getattr(layer, "call", None) for layer in earlier)
        sources = (
            index for index, each in enumerate(calls) if each and each.key is call.key and each.value is call.value
        )
        if call.indices is not None:
            return Attention(heads, source=next(sources, None), is_sparse=True, tail=tail_of(call, [*earlier, self]))
        try:
            return Attention(heads, windows.window_of(call.mask), next(sources, None))
        except windows.OtherMask:
            raise Unsupported("its mask is neither causal nor a sliding window") from None


class _SeenStates(States):
    def __init__(self) -> None:
        super().__init__(self)
        self.shapes: list[tuple[int, ...]] = []

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **rest: Any
    ) -> Tensor:
        if activation not in (None, "silu", "swish") or rest.get("dilation", 1) != 1 or weight.shape[1] > MAX_TAPS:
            raise Unsupported("there is no kernel for its convolution")
        self.shapes.append(tuple(weight.shape))
        self.input_dtype = x.dtype
        return x

    def attend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalizes: bool) -> tuple[Tensor, None]:
        if not q.dtype == k.dtype == v.dtype or k.shape[3] > MAX_KEY_CHANNELS:
            raise Unsupported("there is no kernel for its delta rule")
        self.shapes.append((v.shape[2], k.shape[3], v.shape[3]))
        return v, None

    def scan(self, *operands: Any) -> Tensor:
        x, _, _, B, C, *_ = operands
        if not x.dtype == B.dtype == C.dtype or B.shape[3] > MAX_STATE_SIZE:
            raise Unsupported("there is no kernel for its scan")
        self.shapes.append((*x.shape[2:], B.shape[3]))
        return x.contiguous()

    def kept(self, earlier: list[Any], format: str) -> DeltaNet:
        if list(map(len, self.shapes)) != [2, 3]:
            raise Unsupported("one of its layers has states, but is not one convolution and one known recurrence")
        history, state = self.shapes
        return DeltaNet(history, state, self.input_dtype)
