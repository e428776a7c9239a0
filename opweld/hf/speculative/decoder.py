"""A transformers model with its cache, as the prefill and the rounds call it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask

from opweld.graph_passes.repeats.sizes import set_few_rows_apart
from opweld.hf.cache import StepCache, has_states
from opweld.hf.generation import inputs as step_inputs
from opweld.hf.generation import masks
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.generation.refusals import makes_own_masks
from opweld.hf.module_internals import attributes_restored
from opweld.hf.speculative.progress import Progress
from opweld.hf.speculative.row_masks import Patterns, patterns_of, row_masks
from opweld.hf.speculative.tentative import Tentative

Prefill = Callable[[Any, dict[str, Any], bool], Any]


def run(model: Any, inputs: dict[str, Any]) -> Tensor:
    """The logits or, from a model without a head, the last hidden states."""
    return model(**inputs, use_cache=True)[0]


class Decoder:
    """Tokens are ids, [B, T], or embeddings, [B, T, H]. `head` makes logits of what the model returns."""

    def __init__(self, model: Any, progress: Progress, format: str = "16-bit", head: nn.Module | None = None) -> None:
        self.model, self.progress, self.head = model, progress, head or nn.Identity()
        self.config, self.dtype = model.config.get_text_config(decoder=True), model.dtype
        batch, capacity = progress.mask.shape
        self.cache = StepCache(model.config, capacity, format)
        self.convolutions = {
            index: model.get_decoder().layers[index].linear_attn.conv1d
            for index, layer in enumerate(self.cache.layers)
            if has_states(layer)
        }
        self.patterns: Patterns = None
        # One token tells each layer its shapes and its device.
        run(model, {"input_ids": progress.padding.new_zeros(batch, 1), CACHE_ARGUMENT: self.cache})

    def try_rows_apart(self) -> bool:
        """Whether the model can read rows that are at different places. The trial spoils the cache."""
        if makes_own_masks(self.model):
            return False
        zeros = torch.zeros_like(self.progress.padding)
        try:
            self.patterns = patterns_of(self.model)
            with attributes_restored(self.model):
                self.step(zeros, Tentative(self.cache, self.convolutions, zeros, self.progress.mask))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False
        return self.patterns is not None

    def prefill(self, tokens: Tensor, mask: Tensor, forward: Prefill = step_inputs.prefill) -> Tensor:
        """Start again from a prompt. `forward` may be its default, compiled."""
        self.cache.reset()
        inputs = _named(tokens, (mask.cumsum(1) - 1).clamp(min=0)) | {"use_cache": True, CACHE_ARGUMENT: self.cache}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        inputs["attention_mask"] = masks.for_step(mask, tokens, self.cache, mask.shape[1])
        return step_inputs.run_prefill(forward, self.model, inputs, pads=True)[0]

    def open_round(self, behind: int = 0) -> Tentative:
        """The round's first step starts so many places before the pending token."""
        return Tentative(self.cache, self.convolutions, self.progress.length - behind, self.progress.mask)

    def step(self, tokens: Tensor, cache: Tentative) -> Tensor:
        set_few_rows_apart(tokens.shape[0] * tokens.shape[1])
        cache.open_step(tokens.shape[1])
        inputs = _named(tokens, self.progress.positions(cache.places))
        return run(self.model, inputs | {"attention_mask": self._mask(tokens, cache), CACHE_ARGUMENT: cache})

    def _mask(self, tokens: Tensor, cache: Tentative) -> Any:
        if cache.start.dim():
            return row_masks(self.patterns, cache.places, self.progress.mask)
        if not self.convolutions:
            return self.progress.mask
        # Given a mask, a delta net multiplies its input by it, which keeps its norm out of the projections' launch.
        embeddings = tokens.new_empty(*tokens.shape[:2], 1, dtype=self.dtype)
        causal = create_causal_mask(self.config, embeddings, self.progress.mask, cache, allow_is_causal_skip=False)
        return {"full_attention": causal, "linear_attention": None}


def _named(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    return {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens, "position_ids": positions}
