"""Penalties on the tokens so far, which for a later token of a round include the drafts before it."""

import torch
from torch import Tensor

from opweld.custom_ops.sampling.tokens.reference import penalized
from opweld.hf.speculative.progress import fixed_zeros


class Penalties:
    """Their values are a tensor, so that new ones compile nothing."""

    def __init__(self, batch: int, vocabulary: int, device: torch.device) -> None:
        self.values = fixed_zeros((1, 3), torch.float32, device)
        self.counts = fixed_zeros((batch, vocabulary), torch.int32, device)
        """As for `sample_tokens`: twice the times that a token was generated, plus 1 if it is in the prompt."""

    def restart(self, values: tuple[float, float, float], prompt: Tensor, mask: Tensor) -> None:
        self.values.copy_(torch.tensor([values]))
        self.counts.zero_().scatter_add_(1, prompt, mask.int()).clamp_(max=1)

    def apply(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """The last row of `logits`, [B, rows, V], follows all the drafts, and each row before it one fewer."""
        vocabulary, count = torch.arange(logits.shape[2], device=logits.device), drafts.shape[1]
        seen = [self.counts]
        for index in range(count):
            seen.append(seen[-1] + 2 * (drafts[:, index, None] == vocabulary).int())
        return penalized(logits.float(), torch.stack(seen[-logits.shape[1] :], 1), self.values)

    def commit(self, tokens: Tensor, steps: Tensor) -> None:
        are_kept = torch.arange(tokens.shape[1], device=tokens.device) < steps[:, None]
        self.counts.scatter_add_(1, tokens, 2 * are_kept.int())
