"""Reads each layer's window from the mask that transformers makes for it, whatever the configuration calls it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

QUERIES = 3
# A model is told that so many tokens came before the queries.
_FAR = (1 << 20) + 7
KEYS = _FAR + QUERIES
_WORDS = ("window", "layer", "chunk", "attn_implementation")


class OtherMask(ValueError):
    """It is neither causal nor a sliding window."""


class FarCache(Cache):
    """Its masks are those of a few queries after a very long past."""

    is_sliding: Any = ()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return _FAR

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return _FAR + query_length, 0


def window_of(mask: Tensor | None) -> int | None:
    """The keys that a query sees in a mask for a `FarCache`, or None for all so far."""
    if mask is None:
        return None
    visible = (mask if mask.dtype == torch.bool else mask == 0).flatten(0, -3)
    window = int(visible[0, -1].sum())
    distances = torch.arange(_FAR, KEYS, device=mask.device)[:, None] - torch.arange(KEYS, device=mask.device)
    if not torch.equal(visible, ((distances >= 0) & (distances < window))[None]):
        raise OtherMask
    return window if window < KEYS else None


def window_settings(config: Any) -> Iterator[str]:
    """While these stay the same, so do the windows."""
    settings = vars(config.get_text_config(decoder=True))
    return (repr(value) for name, value in settings.items() if any(word in name for word in _WORDS))
