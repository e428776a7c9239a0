"""An answer's tokens as they come, turned into what transformers' handlers send: text, reasoning and tool calls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from opweld.hf.serving.server_internals import parsers_take_tokens, part, stream_error
from opweld.hf.serving.text import StopFilter

_PARSERS_TAKE_TOKENS = parsers_take_tokens()
_chunks_of = part("response_events_to_chunks")


class Streamer:
    """`queue` ends with None or with an error. `parser` is that of the model's response template, if it has one."""

    def __init__(
        self, tokenizer: Any, context: Sequence[int], stops: Sequence[str], parser: Any, cancel: Callable[[], None]
    ) -> None:
        self.queue: asyncio.Queue[Any] = asyncio.Queue()
        self.total_tokens, self.cancel = 0, cancel
        self._tokenizer, self._parser = tokenizer.backend_tokenizer, parser
        self._decoder = DecodeStream(list(context), skip_special_tokens=parser is None)
        self._stops = StopFilter(stops)
        self._kind: type = str
        if parser is not None:
            self._send(_chunks_of(parser.initial_events))

    def put(self, tokens: Sequence[int]) -> None:
        """Takes all the answer's tokens so far."""
        for token in tokens[self.total_tokens :]:
            if self._parser is not None and _PARSERS_TAKE_TOKENS:
                self._send(_chunks_of(self._parser.feed([token])))
            elif text := self._decoder.step(self._tokenizer, token):
                self._send([text] if self._parser is None else _chunks_of(self._parser.feed(text)))
        self.total_tokens = len(tokens)

    def end(self) -> None:
        if self._parser is not None:
            with contextlib.suppress(ValueError, RuntimeError):  # It ended within a tool call, which cannot be made.
                self._send(_chunks_of(self._parser.finalize()[1]))
        self._send([None])

    def fail(self, reason: str) -> None:
        self._send([stream_error(reason)])

    def _send(self, items: Iterable[Any]) -> None:
        for item in items:
            if type(item) is not self._kind and (held := self._stops.flush()):
                self.queue.put_nowait(self._kind(held))
            if not isinstance(item, str):
                self.queue.put_nowait(item)
                continue
            self._kind = type(item)  # Reasoning is a subclass of str.
            if text := self._stops.feed(item):
                self.queue.put_nowait(self._kind(text))
