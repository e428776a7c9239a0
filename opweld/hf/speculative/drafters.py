"""The sources of drafts. Each reads the latest tokens, which end with the pending one."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.graph_passes.repeats.sizes import resident
from opweld.hf.speculative.choosing import Chooser
from opweld.hf.speculative.decoder import Decoder, Prefill
from opweld.hf.speculative.mtp import MTPHead
from opweld.hf.speculative.progress import Progress, fixed_zeros, slide, widened

NGRAMS = "ngram"
_LONGEST_NGRAM = 4


class Drafts(NamedTuple):
    tokens: Tensor
    logits: Tensor | None = None
    """Those that they were drawn from, unless they are certain."""
    cache: Any = None


class Drafter(ABC):
    """`outputs` are the target's."""

    @abstractmethod
    def prefill(self, tokens: Tensor, mask: Tensor, outputs: Tensor, forward: Prefill) -> None:
        """Read the prompt."""

    @abstractmethod
    def draft(self, latest: Tensor, chooser: Chooser, count: int) -> Drafts: ...

    @abstractmethod
    def commit(self, drafts: Drafts, outputs: Tensor, steps: Tensor) -> None: ...

    @abstractmethod
    def make_room(self, capacity: int) -> None: ...


class NgramDrafter(Drafter):
    """Goes on from where the latest tokens came before: the most of them, and then the most recently."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.history = resident(torch.zeros_like(progress.mask, dtype=torch.int64), (0, 1))

    def prefill(self, tokens: Tensor, mask: Tensor, outputs: Tensor, forward: Prefill) -> None:
        self.history[:, : tokens.shape[1]] = tokens

    def draft(self, latest: Tensor, chooser: Chooser, count: int) -> Drafts:
        history, pending = self.history, self.progress.length.expand(latest.shape[0], 1)
        places = torch.arange(history.shape[1], device=history.device)
        history.scatter_(1, pending - count + places[: count + 1], latest)
        is_match, scores = places < pending, places.where(places < pending, -1)
        real = history.where(self.progress.mask, -1)
        for back in range(_LONGEST_NGRAM):
            own = history.gather(1, (pending - back).clamp(min=0))
            is_match = is_match & (F.pad(real, (back, -back), value=-1) == own)
            scores = scores + places.shape[0] * is_match
        found = scores.argmax(1, keepdim=True)
        # What runs into the pending token repeats from there.
        return Drafts(history.gather(1, found + 1 + places[:count] % (pending - found)))

    def commit(self, drafts: Drafts, outputs: Tensor, steps: Tensor) -> None:
        """The next round finds the accepted tokens among the latest."""

    def make_room(self, capacity: int) -> None:
        self.history = widened(self.history, capacity, 0)


class SteppingDrafter(Drafter):
    """Runs a decoder for each draft. `own` are that decoder's outputs at its latest token."""

    decoder: Decoder
    behind: int
    """How many places before the pending token a round starts."""

    @abstractmethod
    def first_input(self, latest: Tensor) -> Tensor: ...

    @abstractmethod
    def next_input(self, draft: Tensor, own: Tensor) -> Tensor: ...

    def make_room(self, capacity: int) -> None:
        self.decoder.cache.make_room(capacity)

    def draft(self, latest: Tensor, chooser: Chooser, count: int) -> Drafts:
        cache, inputs = self.decoder.open_round(self.behind), self.first_input(latest)
        tokens: list[Tensor] = []
        all_logits = []
        for index in range(count):
            own = self.decoder.step(inputs, cache)[:, -1:]
            draft, logits = chooser.pick(self.decoder.head(own), tokens)
            tokens.append(draft)
            all_logits.append(logits)
            if index + 1 < count:
                inputs = self.next_input(draft, own)
        return Drafts(torch.cat(tokens, 1), torch.cat(all_logits, 1), cache)


class ModelDrafter(SteppingDrafter):
    """It never reads its own last draft, which may be accepted. So it stays one token behind, and starts with two."""

    behind = 1

    def __init__(self, model: Any, progress: Progress) -> None:
        self.decoder = Decoder(model, progress)

    def prefill(self, tokens: Tensor, mask: Tensor, outputs: Tensor, forward: Prefill) -> None:
        self.decoder.prefill(tokens[:, :-1], mask[:, :-1], forward)

    def first_input(self, latest: Tensor) -> Tensor:
        return latest[:, -2:]

    def next_input(self, draft: Tensor, own: Tensor) -> Tensor:
        return draft

    def commit(self, drafts: Drafts, outputs: Tensor, steps: Tensor) -> None:
        drafts.cache.commit(steps)


class HeadDrafter(SteppingDrafter):
    """At each place it reads the target's hidden state and the next token.

    While drafting it has only its own hidden states. So each round starts by reading again, with the target's, as many
    places as the last round can have added.
    """

    def __init__(self, head: MTPHead, target: Decoder, drafts: int) -> None:
        self.head, self.embedding, self.behind = head, target.model.get_input_embeddings(), drafts + 1
        self.decoder = Decoder(head.body, target.progress, head=target.head)
        shape = (len(target.progress.mask), self.behind, target.config.hidden_size)
        self.hidden = fixed_zeros(shape, target.dtype, target.model.device)

    def prefill(self, tokens: Tensor, mask: Tensor, outputs: Tensor, forward: Prefill) -> None:
        self.decoder.prefill(self.next_input(tokens[:, 1:], outputs[:, :-1]), mask[:, :-1], forward)
        self.hidden.copy_(outputs[:, -self.behind :])

    def first_input(self, latest: Tensor) -> Tensor:
        return self.next_input(latest, self.hidden)

    def next_input(self, draft: Tensor, own: Tensor) -> Tensor:
        return self.head.join(self.embedding(draft), own)

    def commit(self, drafts: Drafts, outputs: Tensor, steps: Tensor) -> None:
        slide(self.hidden, outputs, steps)
