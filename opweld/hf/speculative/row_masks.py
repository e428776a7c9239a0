"""Masks for rows that are at different places, which transformers cannot make."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

from opweld.hf import windows


class Pattern(NamedTuple):
    """What a kind of layer sees."""

    window: int | None
    dtype: torch.dtype


Patterns = Pattern | dict[str, Pattern | None] | None
"""Laid out as the masks that the model takes."""


def patterns_of(model: Any) -> Patterns:
    """Raises `OtherMask`."""

    def read(masks: Any) -> Any:
        if isinstance(masks, dict):
            return {kind: read(mask) for kind, mask in masks.items()}
        if masks is not None and masks.dim() != 4:
            raise windows.OtherMask
        return None if masks is None else Pattern(windows.window_of(masks), masks.dtype)

    embeddings = torch.empty(1, windows.QUERIES, 0, dtype=model.dtype, device=model.device)
    return read(create_masks_for_generate(model.config, embeddings, None, windows.FarCache([])))


def row_masks(patterns: Patterns, places: Tensor, is_real: Tensor) -> Any:
    """`places` are the queries', [B, T]. `is_real` marks those of the whole cache that are not padding."""
    if isinstance(patterns, dict):
        return {kind: row_masks(pattern, places, is_real) for kind, pattern in patterns.items()}
    if patterns is None:
        return None
    distances = places[:, None, :, None] - torch.arange(is_real.shape[1], device=places.device)
    visible = is_real[:, None, None] & (distances >= 0)
    if patterns.window is not None:
        visible = visible & (distances < patterns.window)
    if patterns.dtype == torch.bool:
        return visible
    return torch.zeros_like(visible, dtype=patterns.dtype).masked_fill(~visible, torch.finfo(patterns.dtype).min)
