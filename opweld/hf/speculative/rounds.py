"""What the device does: a prefill, and then rounds that draft, verify and roll back without the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.hf.cache import capacity_for
from opweld.hf.speculative.choosing import Chooser
from opweld.hf.speculative.decoder import Decoder, Prefill
from opweld.hf.speculative.drafters import Drafter, HeadDrafter, ModelDrafter, NgramDrafter, SteppingDrafter
from opweld.hf.speculative.mtp import MTPHead
from opweld.hf.speculative.penalties import Penalties
from opweld.hf.speculative.progress import Progress, fixed_zeros, slide, widened
from opweld.hf.speculative.settings import Settings
from opweld.hf.speculative.transcript import pack_report


class Verdict(NamedTuple):
    tokens: Tensor
    accepted: Tensor
    steps: Tensor
    """How many of its tokens each row keeps."""
    outputs: Tensor


def verify(target: Decoder, chooser: Chooser, tokens: Tensor, draft_logits: Tensor | None = None) -> Verdict:
    """Read the pending token and the drafts in one step, and keep in the cache those that stand."""
    cache = target.open_round()
    outputs = target.step(tokens, cache)
    chosen, accepted = chooser.judge(target.head(outputs), tokens[:, 1:], draft_logits)
    steps = target.progress.advance(accepted, tokens.shape[1] - 1)
    cache.commit(steps)
    return Verdict(chosen, accepted, steps, outputs)


class Rounds:
    """The caches and the other state for one batch size."""

    drafter: Drafter

    def __init__(self, model: Any, drafter: Any, drafts: int, format: str, batch: int, places: int) -> None:
        self.drafts = drafts
        self.progress = Progress(batch, capacity_for(places), model.device)
        self.chooser = Chooser(batch, drafts, model.device)
        self._penalties: Penalties | None = None
        self.latest = fixed_zeros((batch, drafts + 1), torch.int64, model.device)
        if isinstance(drafter, MTPHead):
            self.target = Decoder(model.get_decoder(), self.progress, format, model.get_output_embeddings())
            self.drafter = HeadDrafter(drafter, self.target, drafts)
        else:
            self.target = Decoder(model, self.progress, format)
            self.drafter = NgramDrafter(self.progress) if drafter is None else ModelDrafter(drafter, self.progress)
        decoders = [self.target, *([self.drafter.decoder] if isinstance(self.drafter, SteppingDrafter) else [])]
        self.keeps_rows_together = batch > 1 and not all(each.try_rows_apart() for each in decoders)
        if batch > 1 and not self.keeps_rows_together:
            self.progress.let_rows_move_apart()

    def make_room(self, places: int) -> None:
        """After a failure, another call goes on where this one stopped."""
        if places > self.progress.mask.shape[1]:
            self.target.cache.make_room(capacity := capacity_for(places))
            self.drafter.make_room(capacity)
            self.progress.mask = widened(self.progress.mask, capacity, True)

    def start(self, tokens: Tensor, mask: Tensor, settings: Settings, forward: Prefill) -> Tensor:
        """Read a prompt of more than `drafts` tokens, and return the first new one."""
        self.progress.restart(mask, settings.max_new_tokens)
        self.chooser.restart(settings.sampling)
        outputs = self.target.prefill(tokens, mask, forward)
        self.drafter.prefill(tokens, mask, outputs, forward)
        self.chooser.refresh()
        logits, self.chooser.penalties = self.target.head(outputs[:, -1:]), None
        if settings.penalties:
            self._penalties = self._penalties or Penalties(len(logits), logits.shape[2], tokens.device)
            self.chooser.penalties = self._penalties
            self._penalties.restart(settings.penalties, tokens, mask)
        first, _ = self.chooser.pick(logits)
        if self.chooser.penalties is not None:
            self.chooser.penalties.commit(first, torch.ones_like(first[:, 0]))
        self.latest.copy_(torch.cat((tokens[:, -self.drafts :], first), 1))
        return first

    def run(self) -> Tensor:
        """One round. Its report is all that the host needs of it."""
        drafts = self.drafter.draft(self.latest, self.chooser, self.drafts)
        verdict = verify(self.target, self.chooser, torch.cat((self.latest[:, -1:], drafts.tokens), 1), drafts.logits)
        self.drafter.commit(drafts, verdict.outputs, verdict.steps)
        if self.chooser.penalties is not None:
            self.chooser.penalties.commit(verdict.tokens, verdict.steps)
        slide(self.latest, verdict.tokens, verdict.steps)
        return pack_report(verdict.tokens, verdict.accepted, verdict.steps)
