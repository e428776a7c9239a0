"""The `attention_mask` of an accelerated step."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

from opweld.hf.cache import StepCache

# Newer releases have renamed the argument.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(create_masks_for_generate).parameters else "past_key_values"


def for_step(mask: Tensor | None, tokens: Tensor, cache: StepCache, length: int) -> Tensor:
    """`mask` marks those of the `length` tokens so far that are not padding. `tokens` are the step's own.

    A decode step's mask is as wide as the cache, so that one CUDA graph serves every length.
    """
    batch, count = tokens.shape[:2]
    width = count if cache.keeps_padding_mask else length if count > 1 else cache.capacity
    if mask is None:  # a batch without padding must not compile anew
        return tokens.new_ones(batch, width, dtype=torch.int64)
    if cache.keeps_padding_mask:
        return mask[:, -width:].to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    return F.pad(mask.long(), (0, width - mask.shape[1]))
