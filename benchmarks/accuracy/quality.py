"""How well a model predicts a text, beside the same model without some saving of memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.reporting.table import markdown_table
from opweld.hf.models import prompt_length


@dataclass
class Quality:
    format: str
    sizes: dict[str, str] = field(default_factory=dict)
    """The table's cells, by heading."""
    losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    """Kullback-Leibler, of its predictions from the exact ones, in nats per token."""

    def add(self, window: Tensor, predicted: Tensor, exact: Tensor) -> None:
        self.losses.append(F.nll_loss(predicted, window[1:]).item())
        self.divergences.append(F.kl_div(predicted, exact, reduction="batchmean", log_target=True).item())


def windows_of(model: Any, tokens: Sequence[int], length: int) -> Tensor:
    """The whole windows in a text, which do not overlap."""
    if length < 2:
        raise ValueError("a window needs 2 tokens or more")
    if len(tokens) < prompt_length(model.config, length, length):
        raise ValueError(f"the text has {len(tokens)} tokens, fewer than one window of {length}")
    return torch.tensor(tokens, device=model.device).unfold(0, length, length)


@torch.no_grad()
def predict(model: Any, window: Tensor, **arguments: Any) -> Tensor:
    """Log-probabilities for each token after the first."""
    return model(window[None], **arguments).logits[0, :-1].float().log_softmax(-1)


def stored_bytes(tensor: Tensor) -> int:
    """A float32 model stands in for a 16-bit one."""
    return tensor.numel() * min(tensor.element_size(), 2)


def format_qualities(qualities: Sequence[Quality]) -> str:
    """The first is the exact one."""
    lines = [
        [
            each.format,
            *each.sizes.values(),
            f"{math.exp(fmean(each.losses)):.3f}",
            f"{math.expm1(fmean(each.losses) - fmean(qualities[0].losses)):+.2%}",
            f"{fmean(each.divergences):.1e}",
        ]
        for each in qualities
    ]
    return markdown_table(["Format", *qualities[0].sizes, "Perplexity", "Change", "KL divergence"], lines)
