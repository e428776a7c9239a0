"""What the host does: it collects the rounds' tokens, streams them, and ends each row where `generate()` would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.hf.speculative.settings import Settings


@dataclass(frozen=True)
class Speculation:
    sequences: Tensor
    """The prompts and their continuations, as transformers' `generate()` returns them."""
    drafted: int
    """Drafts made for rows that had not ended."""
    accepted: int
    """Those of them that are in `sequences`."""


def pack_report(tokens: Tensor, accepted: Tensor, steps: Tensor) -> Tensor:
    """One tensor, so that a round takes one copy to the host."""
    return torch.cat((steps[:, None], accepted[:, None], tokens), 1)


class Transcript:
    def __init__(self, prompt: Tensor, settings: Settings, streamer: Any) -> None:
        self.prompt, self.settings, self.streamer = prompt, settings, streamer
        self.columns: list[list[int]] = []
        self.running = set(range(len(prompt)))
        self.drafted = self.accepted = 0
        if streamer is not None:
            streamer.put(prompt.cpu())

    @property
    def room(self) -> int:
        """The most tokens that may still follow."""
        return self.settings.max_new_tokens - len(self.columns) if self.running else 0

    def add_token(self, tokens: list[int]) -> None:
        column = [token if row in self.running else self.settings.filler for row, token in enumerate(tokens)]
        self.columns.append(column)
        self.running = {row for row in self.running if column[row] not in self.settings.ends}
        if self.streamer is not None:
            self.streamer.put(torch.tensor(column, device="cpu"))

    def add_round(self, report: list[list[int]]) -> None:
        steps, accepted, *columns = zip(*report, strict=True)
        self.drafted += (len(columns) - 1) * len(self.running)
        for index, column in enumerate(columns[: steps[0]]):
            if self.room:
                self.accepted += sum(index < accepted[row] for row in self.running)
                self.add_token(list(column))

    def close(self) -> Speculation:
        if self.streamer is not None:
            self.streamer.end()
        sequences = torch.cat((self.prompt, self.prompt.new_tensor(self.columns).T), 1)
        return Speculation(sequences, self.drafted, self.accepted)
