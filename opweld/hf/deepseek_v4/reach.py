"""What each query of a call may see, in tensors that are linear in the length. It takes the place of the masks."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.hf.deepseek_v4.cache import CompressedCache

MASK_NAME = "sliding_attention"


class Reach(NamedTuple):
    window: int
    window_mask: Tensor | None
    """[B, S, window]: which of the keys up to its own a query sees."""
    order: Tensor | None
    """[B, S]: the tokens to compress, ahead of the others."""
    compressed_before: Tensor
    compressed_now: Tensor
    """[B]: how many tokens the compressors have taken in earlier calls, and take in this one."""
    seen: Tensor
    seen_by_indexer: Tensor
    """[B, S]: how many of those tokens a query sees the entries of, and how many its indexer does."""
    cache: Any


def cache_in(call: dict[str, Any]) -> Any:
    """Newer releases have renamed the argument."""
    return call.get("past_key_values") if call.get("cache") is None else call["cache"]


def tokens_in(call: dict[str, Any]) -> Any:
    return call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]


def with_reach(call: dict[str, Any], config: Any, skips_padding: bool) -> dict[str, Any]:
    """The arguments of a call of the model, with a `Reach` for its mask.

    Older releases compress padding like any token, and show a query the entries before its position id. With
    `skips_padding`, as in newer ones, real tokens alone are compressed and counted.
    """
    tokens, cache, positions = tokens_in(call), cache_in(call), call.get("position_ids")
    (batch, length), device = tokens.shape[:2], tokens.device
    skips_padding = skips_padding and any(kind != "sliding_attention" for kind in config.layer_types)
    is_real = _real_tokens(call.get("attention_mask"), length, device)
    steps = torch.arange(length, device=device)[None]
    resumes = isinstance(cache, CompressedCache)
    before = cache.compressed.clone() if resumes else steps.new_zeros(batch)

    order, is_compressed = None, torch.ones(batch, length, dtype=torch.bool, device=device)
    if skips_padding and is_real is not None:
        order, is_compressed = torch.argsort(~is_real, dim=1, stable=True) if length > 1 else None, is_real
    now = is_compressed.sum(1)
    if skips_padding:
        counts = before[:, None] + (steps + 1 if is_real is None else is_real.cumsum(1))
        position_ids = (counts - 1).clamp(min=0) if positions is None else positions
        seen = seen_by_indexer = counts * is_compressed
    else:
        position_ids = before[:, None] + steps if positions is None else positions
        total = before[:, None] + length
        seen_by_indexer = torch.minimum(position_ids + 1, total)
        seen = total if length == 1 else seen_by_indexer

    window, window_mask = config.sliding_window, None
    if resumes:
        window_mask = _windows(cache.advance(is_compressed if is_real is None else is_real, now), window)
    elif is_real is not None:
        window_mask = _windows(F.pad(is_real, (window - 1, 0)), window)
    elif positions is not None and cache is None:
        window_mask = _within_packed_sequences(positions.expand(batch, -1), window)
    reach = Reach(window, window_mask, order, before, now, seen, seen_by_indexer, cache)
    return call | {"attention_mask": {MASK_NAME: reach}, "position_ids": position_ids}


def _real_tokens(mask: Tensor | None, length: int, device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    return (mask if mask.shape[1] == length else mask[:, -length:]).to(device, torch.bool)


def _windows(values: Tensor, window: int) -> Tensor:
    """`unfold`, which would fix the graph to one length."""
    starts = torch.arange(values.shape[1] - window + 1, device=values.device)
    return values[:, starts[:, None] + torch.arange(window, device=values.device)]


def _within_packed_sequences(positions: Tensor, window: int) -> Tensor:
    """A sequence ends wherever the positions do not go up by one."""
    sequence = (positions != positions.roll(1, 1) + 1).cumsum(1)
    return _windows(F.pad(sequence, (window - 1, 0)), window) == sequence[..., None]
