"""One client's request on the engine, with that client's own settings."""

import asyncio
import queue
import uuid
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from opweld.hf.serving.served import Served
from opweld.hf.serving.server_internals import Backend
from opweld.hf.serving.streamer import Streamer
from opweld.hf.serving.text import CONTEXT_TOKENS, decode


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Exchange(Backend):
    """It `continues` its prompt's text, or else answers a chat. All of it runs on the server's event loop."""

    def __init__(self, served: Served, settings: Mapping[str, Any], continues: bool) -> None:
        super().__init__(served.name, served.model, served.tokenizer)
        self._served, self._settings, self._continues = served, settings, continues
        self._key = uuid.uuid4().hex  # Not the request's id, which the client may choose.
        self._streamer: Streamer | None = None
        self._first: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._is_running = False

    def start_streaming(self, prompt: list[int], parser: Any) -> tuple[int, Streamer]:
        stops = self._settings.get("stop", ())
        self._streamer = Streamer(self.processor, self._context(prompt), stops, parser, self.cancel)
        return self._submit(prompt), self._streamer

    async def answer(self, prompt: list[int]) -> tuple[int, str, list[int]]:
        length = self._submit(prompt)
        tokens = (await self.first_output()).generated_tokens
        return length, decode(self.processor, tokens, self._context(prompt)), tokens

    async def first_output(self) -> Any:
        """Until it has come, a failure can still be an HTTP status."""
        output = await self._first
        if output is None:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the client has left")
        if output.error is not None:
            self._check_engine()
            raise Refusal(HTTPStatus.BAD_REQUEST, output.error)
        return output

    def cancel(self) -> None:
        if self._is_running:
            self._is_running = False
            self._served.manager.cancel_request(self._key)
            if self._streamer:
                self._streamer.fail("the request was cancelled")
        if not self._first.done():
            self._first.set_result(None)

    def _context(self, prompt: list[int]) -> list[int]:
        return prompt[-CONTEXT_TOKENS:] if self._continues else []

    def _check_engine(self) -> None:
        if error := self._served.fatal_error:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the engine has stopped: {error}")

    def _submit(self, prompt: list[int]) -> int:
        self._check_engine()
        length = self._served.length_for(prompt, self._settings)
        if self._first.done():  # The client left while its prompt was being tokenised.
            return length
        settings = {**self._settings, "max_new_tokens": length}
        self._served.manager.register_result_handler(self._key, self._receive)
        self._is_running = True
        try:
            self._served.submit(self._key, prompt, settings, streaming=self._streamer is not None)
        except queue.Full:
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "the engine's queue is full: try again later") from None
        return length

    def _receive(self, output: Any) -> None:
        if not self._is_running:
            return
        self._is_running = not output.is_finished()
        if not self._first.done():
            self._first.set_result(output)
        if self._streamer is None:
            return
        try:
            self._streamer.put(output.generated_tokens)
            if output.error is not None:
                self._streamer.fail(output.error)
            elif output.is_finished():
                self._streamer.end()
        except Exception as error:  # Other requests' outputs may be waiting behind this call.
            self._streamer.fail(f"the answer could not be read: {error}")
            self.cancel()
