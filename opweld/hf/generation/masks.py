"""The `attention_mask` of an accelerated step. Its shape follows the cache's capacity, so no length compiles anew."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

from opweld.graph_passes.compat.torch_internals import mark_static, maybe_mark_dynamic
from opweld.hf.cache import StepCache

# Newer releases have renamed the argument.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(create_masks_for_generate).parameters else "past_key_values"


def for_step(mask: Tensor | None, embeddings: Tensor, cache: StepCache) -> Tensor | dict[str, Tensor | None]:
    """`mask` marks the tokens so far that are not padding. `embeddings` has the step's batch, length and device."""
    batch, tokens = embeddings.shape[:2]
    if mask is None:  # a batch without padding must not compile anew
        mask = embeddings.new_ones(batch, cache.capacity, dtype=torch.int64)
    if cache.keeps_padding_mask:
        return _latest(mask, tokens)
    room = cache.capacity - mask.shape[1]
    if cache.format != "16-bit" and cache.layer_types == {"full_attention", "linear_attention"}:
        # Attention over a quantised cache is causal by itself, and so needs no row of the mask for each query.
        keys = _fixed_width(F.pad(mask.bool(), (0, room))[:, None, None])
        return {"full_attention": keys, "linear_attention": _latest(mask, tokens) if tokens > 1 else None}
    padded = F.pad(mask.long(), (0, room))
    if cache.is_hybrid and tokens > 1:  # Attention reads the mask from its start, and a delta net from its end.
        padded = torch.cat((padded, F.pad(mask.long(), (room, 0))), 1)
    return _fixed_width(padded) if tokens > 1 else padded


def _fixed_width(mask: Tensor) -> Tensor:
    mark_static(mask, mask.dim() - 1)
    return mask


def _latest(mask: Tensor, tokens: int) -> Tensor:
    latest = mask[:, -tokens:].to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    if tokens > 1:
        maybe_mark_dynamic(latest, 1)
    return latest
