"""A transformers model with its cache, as the prefill and the rounds call it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.hf.cache import StateLayer, StepCache
from opweld.hf.generation import masks
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.speculative.progress import Progress
from opweld.hf.speculative.tentative import Tentative

Prefill = Callable[[Any, dict[str, Any]], Tensor]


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
            if isinstance(layer, StateLayer)
        }
        # One token tells each layer its shapes and its device.
        run(model, {"input_ids": progress.padding.new_zeros(batch, 1), CACHE_ARGUMENT: self.cache})

    def prefill(self, tokens: Tensor, mask: Tensor, forward: Prefill = run) -> Tensor:
        """Start again from a prompt. `forward` may be `run`, compiled."""
        self.cache.reset()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = _named(tokens.clone(memory_format=torch.contiguous_format), positions)
        for tensor in inputs.values():
            maybe_mark_dynamic(tensor, 1)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        return forward(
            self.model,
            inputs | {"attention_mask": masks.for_step(mask, tokens, self.cache), CACHE_ARGUMENT: self.cache},
        )

    def open_round(self, behind: int = 0) -> Tentative:
        """The round's first step starts so many places before the pending token."""
        return Tentative(self.cache, self.convolutions, self.progress.length - behind)

    def step(self, tokens: Tensor, cache: Tentative) -> Tensor:
        cache.open_step(tokens.shape[1])
        inputs = _named(tokens, self.progress.positions(cache.places))
        return run(self.model, inputs | {"attention_mask": self._mask(tokens, cache), CACHE_ARGUMENT: cache})

    def _mask(self, tokens: Tensor, cache: Tentative) -> Any:
        if not self.convolutions:
            return self.progress.mask
        # Given a mask, a delta net multiplies its input by it, which keeps its norm out of the projections' launch.
        embeddings = tokens.new_empty(*tokens.shape[:2], 1, dtype=self.dtype)
        causal = create_causal_mask(self.config, embeddings, self.progress.mask, cache, allow_is_causal_skip=False)
        return {"full_attention": causal, "linear_attention": None}


def _named(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    return {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens, "position_ids": positions}
