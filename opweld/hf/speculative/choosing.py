"""Choosing tokens on the device: greedily, or by sampling with a temperature, top-k and top-p."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.hf.speculative.penalties import Penalties
from opweld.hf.speculative.progress import fixed_zeros
from opweld.hf.speculative.settings import Sampling


class Chooser:
    """The temperature and top-p are tensors, so that a new value compiles nothing."""

    def __init__(self, batch: int, drafts: int, device: torch.device) -> None:
        self.uniforms = fixed_zeros((batch, 2 * drafts + 1), torch.float32, device)
        """One to draw each draft, one to judge each, and one for the token after them."""
        self.temperature = fixed_zeros((), torch.float32, device)
        self.top_p = fixed_zeros((), torch.float32, device)
        self.samples, self.top_k, self.has_top_p = False, 0, False
        self.penalties: Penalties | None = None

    def restart(self, sampling: Sampling | None) -> None:
        self.samples = sampling is not None
        if sampling:
            self.temperature.fill_(sampling.temperature)
            self.top_p.fill_(sampling.top_p)
            self.top_k, self.has_top_p = sampling.top_k, sampling.top_p < 1

    def refresh(self) -> None:
        """Draw the next round's random numbers, from the device's default generator."""
        if self.samples:
            self.uniforms.uniform_()

    def pick(self, logits: Tensor, earlier: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """The draft that follows the round's earlier ones, [B, 1], and the logits that it was drawn from, [B, 1, V]."""
        no_drafts, index = logits.new_empty(logits.shape[0], 0, dtype=torch.int64), len(earlier)
        if self.penalties is not None:
            logits = self.penalties.apply(logits, torch.cat((no_drafts, *earlier), 1))
        logits, uniforms = self._filtered(logits), self.uniforms[:, index : index + 1] if self.samples else None
        return torch.ops.opweld.accept_drafts(logits, no_drafts, uniforms)[0], logits

    def judge(self, logits: Tensor, drafts: Tensor, draft_logits: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.penalties is not None:
            logits = self.penalties.apply(logits, drafts)
        randomness = (self.uniforms[:, drafts.shape[1] :], draft_logits) if self.samples else ()
        return torch.ops.opweld.accept_drafts(self._filtered(logits), drafts, *randomness)

    def _filtered(self, logits: Tensor) -> Tensor:
        """Tokens that tie with the last one kept are kept too."""
        if not self.samples:
            return logits
        logits, vocabulary = logits.float() / self.temperature, logits.shape[-1]
        count = min(self.top_k or vocabulary, vocabulary)
        if count == vocabulary and not self.has_top_p:
            return logits
        best = logits.topk(count).values
        logits = logits.masked_fill(logits < best[..., -1:], -math.inf)
        if not self.has_top_p:
            return logits
        shares = (best - logits.logsumexp(-1, keepdim=True)).exp()
        least = best.masked_fill(shares.cumsum(-1) - shares >= self.top_p, math.inf).amin(-1, keepdim=True)
        return logits.masked_fill(logits < least, -math.inf)
