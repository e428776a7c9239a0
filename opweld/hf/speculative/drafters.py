"""The two sources of drafts. Each reads the latest tokens, which end with the pending one."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from opweld.hf.speculative.decoder import Decoder, Prefill
from opweld.hf.speculative.mtp import MTPHead
from opweld.hf.speculative.progress import Progress, fixed_zeros, slide
from opweld.hf.speculative.tentative import Tentative


class Drafter(ABC):
    """`outputs` are the target's, and `own` are the drafter's at its latest token."""

    decoder: Decoder
    behind: int
    """How many places before the pending token a round starts."""

    @abstractmethod
    def prefill(self, tokens: Tensor, mask: Tensor, outputs: Tensor, forward: Prefill) -> None:
        """Read the prompt but for its last token."""

    @abstractmethod
    def first_input(self, latest: Tensor) -> Tensor: ...

    @abstractmethod
    def next_input(self, draft: Tensor, own: Tensor) -> Tensor: ...

    @abstractmethod
    def commit(self, cache: Tentative, outputs: Tensor, steps: Tensor) -> None: ...


class ModelDrafter(Drafter):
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

    def commit(self, cache: Tentative, outputs: Tensor, steps: Tensor) -> None:
        cache.commit(steps)


class HeadDrafter(Drafter):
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

    def commit(self, cache: Tentative, outputs: Tensor, steps: Tensor) -> None:
        slide(self.hidden, outputs, steps)
