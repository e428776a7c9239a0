"""Printing tokens as they come, and timing them."""

import time
from typing import Any

from transformers import TextStreamer


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._arrivals: list[float] = []

    def put(self, value: Any) -> None:
        self._arrivals.append(time.perf_counter())
        super().put(value)

    def summary(self, prompt_tokens: int) -> str:
        prompt, first, *later = self._arrivals
        text = f"{prompt_tokens} tokens in, {1 + len(later)} out; the first after {1e3 * (first - prompt):.0f} ms"
        return f"{text}, then {len(later) / (later[-1] - first):.1f} tokens/s" if later else text
