"""A model of transformers as a program for the engine: its own forward, on sequences that lie end to end."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from opweld.engine.cache import AttentionLayer, PagedCache
from opweld.engine.layout import Attention
from opweld.engine.program import Program, as_in_a_new_thread, run_step
from opweld.graph_passes.compat.torch_internals import is_sharded
from opweld.hf.batching import indexer
from opweld.hf.batching.cache import (
    PackedCache,
    PagedAttention,
    PagedChoice,
    PagedLatents,
    States,
    by_model_layer,
    no_mask,
)
from opweld.hf.batching.latents import expanders, expansion_put_off
from opweld.hf.batching.probe import layout_of
from opweld.hf.batching.unsupported import Unsupported
from opweld.hf.generation.refusals import cache_argument_of, compresses, rope_that_follows_the_length
from opweld.hf.indexed_cache import COUNTS_TOKENS, KEEPS_LATENTS, has_indexer
from opweld.hf.interfaces import attention
from opweld.hf.module_internals import gradient_hooks_set_aside, hooks_of, inventory
from opweld.hf.steps import Notices, compiled_step, turn
from opweld.hf.survey import survey
from opweld.hf.windows import window_settings

_PLAIN = (Tensor, Parameter)


class Programs:
    """Keeps what has been learnt and compiled from one manager to the next."""

    def __init__(self, model: Any, format: str, options: Mapping[str, Any], notices: Notices) -> None:
        self._model, self._format, self._notices = model, format, notices
        self._compiled = compiled_step(run_step, options, notices.give)
        self._latest: tuple[tuple[Any, ...], Program] | None = None
        self._lock, self._sessions, self._implementation = threading.RLock(), 0, ""

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """The model has opweld's attention in this block, which serves its other calls too."""
        self._model.eval()
        config = self._model.config.get_text_config(decoder=True)
        with self._lock:
            if not self._sessions:
                self._implementation, config._attn_implementation = config._attn_implementation, attention.NAME
            self._sessions += 1
        try:
            yield
        finally:
            with self._lock:
                self._sessions -= 1
                if not self._sessions and config._attn_implementation == attention.NAME:
                    config._attn_implementation = self._implementation

    def load(self) -> Program:
        """Within a `session`. Raises `Unsupported`."""
        model, config = self._model, self._model.config.get_text_config(decoder=True)
        if config._attn_implementation != attention.NAME:
            self._implementation, config._attn_implementation = config._attn_implementation, attention.NAME
        if model.training:
            model.eval()
        with gradient_hooks_set_aside(model):
            found = survey(model)
        obstacle = found.obstacle or ("the model has a hook" if found.is_observed and hooks_of(model) else None)
        if obstacle:
            self._notices.give(f"steps are not compiled, since {obstacle}")
        state = (found.key, obstacle, self._implementation, *window_settings(config))
        with self._lock:
            if self._latest is None or self._latest[0] != state:
                self._latest = state, self._program(None if obstacle else found.key)
            return self._latest[1]

    def _program(self, key: int | None) -> Program:
        """Without a key it is not compiled."""
        model = self._model
        _check(model)
        keeps_rows = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        settings = (key is None, keeps_rows, cache_argument_of(model), _counting_layer(model))
        forward = functools.partial(_forward, model, *settings)
        put_off = expanders(model) if has_indexer(model.config) and not KEEPS_LATENTS else []
        with as_in_a_new_thread(model.device), expansion_put_off(put_off):
            layout = layout_of(model, forward, self._format, self._notices.give, is_observed=key is None)
        run = run_step if key is None else self._compiled.under(key)
        caps_scores = self._implementation != "sdpa"  # It drops the cap, and so the model's other calls do.

        def bind(cache: PagedCache) -> Callable[[], None]:
            layers: list[Any] = [
                PagedAttention(layer, caps_scores) if isinstance(layer, AttentionLayer) else States(layer)
                for layer in cache.layers
            ]
            for index, kept in enumerate(layout.layers):
                if isinstance(kept, Attention) and kept.latents:
                    layers[index] = PagedLatents(layers[index].paged, kept.tail, kept.latents.up_projection)
                elif isinstance(kept, Attention) and kept.is_sparse:
                    layers[index] = PagedChoice(layers[index].paged, kept.tail)
            packed = functools.partial(
                forward, PackedCache(by_model_layer(layers, layout.hybrids)), no_mask(cache.batch.sampled)
            )

            def step() -> None:
                with turn(), gradient_hooks_set_aside(model), expansion_put_off(put_off):
                    run(packed, cache)

            return step

        def weights() -> list[Tensor]:
            return list({id(each): each for each in inventory(model).tensors if type(each) in _PLAIN}.values())

        return Program(layout, bind, weights, is_observed=key is None)


def _forward(
    model: Any,
    runs_hooks: bool,
    keeps_rows: bool,
    cache_argument: str,
    counting_layer: int | None,
    cache: PackedCache,
    mask: Tensor,
    tokens: Tensor,
    positions: Tensor,
    rows: Tensor,
) -> Tensor:
    # An indexer's mask counts real tokens. By this one, none is padding, and a key's rank is its position.
    masks = mask if counting_layer is None else {indexer.LAYER_TYPE: cache.layers[counting_layer].ranks}
    inputs: dict[str, Any] = {"input_ids": tokens, "position_ids": positions, "attention_mask": masks}
    inputs |= {cache_argument: cache, "use_cache": True, "return_dict": True, attention.PAGED: cache}
    call = model if runs_hooks else model.forward
    return call(**inputs, logits_to_keep=rows).logits[0] if keeps_rows else call(**inputs).logits[0, rows]


def _counting_layer(model: Any) -> int | None:
    """The first whose mask counts tokens, if any does."""
    if not (COUNTS_TOKENS and has_indexer(model.config)):
        return None
    layer_types = model.config.get_text_config(decoder=True).layer_types
    if set(layer_types) - {"linear_attention"} != {indexer.LAYER_TYPE}:
        raise Unsupported("an indexer chooses the keys of only some of its layers of attention")
    return layer_types.index(indexer.LAYER_TYPE)


def _check(model: Any) -> None:
    if compresses(model):
        raise Unsupported("it compresses its keys itself")
    layer_types = set(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())
    if layer_types != {"linear_attention"} and not model._can_set_attn_implementation():
        raise Unsupported("it does not use transformers' attention interface")
    if any(map(is_sharded, weights := list(model.parameters()))) or getattr(model, "_device_mesh", None) is not None:
        raise Unsupported("it is sharded over several processes")
    if len({weight.device for weight in weights}) > 1 or model.device.type == "meta":
        raise Unsupported("its weights are not all on one device")
    if kind := rope_that_follows_the_length(model):
        raise Unsupported(f"the frequencies of its {kind} RoPE follow the longest sequence in a batch")
