"""What each format of the KV cache saves, and what it costs in a model's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.table import markdown_table
from opweld.fake_impls.cache import FORMATS
from opweld.hf import attention
from opweld.hf.cache import GenerationCache
from opweld.models import prompt_length


@dataclass
class Quality:
    format: str
    bytes_per_token: int = 0
    """Over all layers and heads."""
    loss: float = 0.0
    divergence: float = 0.0
    """Kullback-Leibler, of its predictions from those with the 16-bit cache, in nats per token."""


def windows_of(model: Any, tokens: Sequence[int], length: int) -> Tensor:
    """The whole windows in a text, which do not overlap."""
    if length < 2:
        raise ValueError("a window needs 2 tokens or more")
    if len(tokens) < prompt_length(model.config, length, length):
        raise ValueError(f"the text has {len(tokens)} tokens, fewer than one window of {length}")
    return torch.tensor(tokens, device=model.device).unfold(0, length, length)


@torch.no_grad()
def measure_formats(model: Any, windows: Tensor) -> list[Quality]:
    """Each window is one prefill. It reads every key and value back from the cache, as decoding does."""
    model.set_attn_implementation(attention.NAME)
    qualities = [Quality(format) for format in FORMATS]
    for window in windows:
        exact = None
        for quality in qualities:
            cache: Any = GenerationCache(model.config, len(window), quality.format)
            predicted = model(window[None], past_key_values=cache).logits[0, :-1].float().log_softmax(-1)
            exact = predicted if exact is None else exact
            quality.loss += F.nll_loss(predicted, window[1:]).item() / len(windows)
            quality.divergence += F.kl_div(predicted, exact, reduction="batchmean", log_target=True).item() / len(
                windows
            )
            # A float32 model stands in for a 16-bit one.
            sizes = (x[0, :, 0].numel() * min(x.element_size(), 2) for layer in cache.layers for x in layer.tensors)
            quality.bytes_per_token = sum(sizes)
    return qualities


def format_qualities(qualities: Sequence[Quality]) -> str:
    lines = [
        [
            each.format,
            f"{each.bytes_per_token:,}",
            f"{math.exp(each.loss):.3f}",
            f"{math.expm1(each.loss - qualities[0].loss):+.2%}",
            f"{each.divergence:.1e}",
        ]
        for each in qualities
    ]
    return markdown_table(["Format", "Bytes per token", "Perplexity", "Change", "KL divergence"], lines)
