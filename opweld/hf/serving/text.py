"""An answer's text. The engine ends an answer with the token that completes a stop string, and the text ends before."""

from collections.abc import Sequence
from typing import Any

CONTEXT_TOKENS = 8
"""Tokenizers drop the space before the first word, so a continuation is decoded after so much of its prompt."""


def decode(tokenizer: Any, tokens: Sequence[int], context: Sequence[int] = ()) -> str:
    before, whole = tokenizer.decode([list(context), [*context, *tokens]], skip_special_tokens=True)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(tokens, skip_special_tokens=True)


class StopFilter:
    """Passes text on up to the first stop string. What may yet become one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.has_stopped = stops, "", False

    def feed(self, more: str) -> str:
        if self.has_stopped:
            return ""
        text = self.held + more
        if found := [start for stop in self.stops if (start := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self.stops), default=0)), len(text))
        end = next((start for start in starts if any(stop.startswith(text[start:]) for stop in self.stops)), len(text))
        self.held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held

    def cut(self, text: str) -> str:
        """For a text that is whole."""
        return self.feed(text) + self.flush()
