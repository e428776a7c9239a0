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
        self.rows: list[list[int]] = [[] for _ in prompt]
        self.running = set(range(len(prompt)))
        self.drafted = self.accepted = self._streamed = 0
        self.moves = [0] * len(prompt)
        """How far the device has moved each row, which may be past its end."""
        if streamer is not None:
            streamer.put(prompt.cpu())

    def add_first(self, tokens: list[int]) -> None:
        for row, token in enumerate(tokens):
            self._add(row, token)
        self._stream()

    def add_round(self, report: list[list[int]]) -> None:
        for row, (steps, accepted, *tokens) in enumerate(report):
            self.moves[row] += steps
            self.drafted += (len(tokens) - 1) * (row in self.running)
            for index, token in enumerate(tokens[:steps]):
                if row in self.running:
                    self.accepted += index < accepted
                    self._add(row, token)
        self._stream()

    def close(self) -> Speculation:
        if self.streamer is not None:
            self.streamer.end()
        columns = self.prompt.new_tensor([self._column(index) for index in range(max(map(len, self.rows)))])
        return Speculation(torch.cat((self.prompt, columns.T), 1), self.drafted, self.accepted)

    def _add(self, row: int, token: int) -> None:
        self.rows[row].append(token)
        if token in self.settings.ends or len(self.rows[row]) == self.settings.max_new_tokens:
            self.running.remove(row)

    def _stream(self) -> None:
        """A streamer takes one token of every row at a time, so it waits for the slowest."""
        if self.streamer is not None:
            whole = min((len(self.rows[row]) for row in self.running), default=max(map(len, self.rows)))
            for index in range(self._streamed, whole):
                self.streamer.put(torch.tensor(self._column(index), device="cpu"))
            self._streamed = whole

    def _column(self, index: int) -> list[int]:
        return [row[index] if index < len(row) else self.settings.filler for row in self.rows]
