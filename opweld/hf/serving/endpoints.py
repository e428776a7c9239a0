"""Stands before each of transformers' handlers, which read the messages and write the responses.

Left to themselves they drop most of a request's settings, so those go past them to the engine.
"""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from fastapi.responses import JSONResponse, Response
from jinja2 import TemplateError

from opweld.hf.serving.exchange import Exchange, Refusal
from opweld.hf.serving.served import Served
from opweld.hf.serving.server_internals import handler_class
from opweld.hf.serving.settings import check_messages, check_text, settings_of
from opweld.hf.serving.text import StopFilter

RECEIVE: ContextVar[Callable[[], Awaitable[Mapping[str, Any]]]] = ContextVar("receive")
"""ASGI's `receive` for the request at hand. After the body it gives only the news that the exchange is over."""

# These cannot change an answer.
_LABELS = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
# Clients spell out defaults. Any other value asks for what is not done, and is refused.
_DEFAULTS: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "top_logprobs": 0,
    "store": False,
    "background": False,
    "include": [],
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "truncation": "disabled",
}
_FAULTS_OF_A_REQUEST = (ValueError, TypeError, LookupError, AttributeError, TemplateError)


@dataclass(frozen=True)
class Endpoint:
    served: Served
    handler: Any
    subject: str
    """The field that holds the prompt."""
    others: tuple[str, ...]
    """The other fields that the handler reads."""

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        try:
            return await self._respond({name: value for name, value in body.items() if value is not None}, request_id)
        except Refusal as refusal:
            return _error(refusal.status, str(refusal))
        except HTTPException as error:
            return _error(HTTPStatus(error.status_code), error.detail)
        except _FAULTS_OF_A_REQUEST as error:  # The handlers and the chat template take its structure on trust.
            return _error(HTTPStatus.BAD_REQUEST, str(error) if type(error) is ValueError else repr(error))

    async def _respond(self, body: dict[str, Any], request_id: str) -> Response:
        if (model := body.pop("model", self.served.name)) != self.served.name:
            raise Refusal(HTTPStatus.NOT_FOUND, f"this server has only the model {self.served.name!r}, not {model!r}")
        passed = {"stream": False} | {name: body.pop(name) for name in (self.subject, *self.others) if name in body}
        self._check(passed)
        settings = settings_of(_without_defaults(body))
        exchange = Exchange(self.served, settings, continues=self.subject == "prompt")
        _when_over(exchange.cancel)
        response = await self.handler(exchange, exchange).handle_request(passed, request_id)
        await exchange.first_output()
        stops = settings.get("stop")
        return _cut(response, stops) if stops and not passed["stream"] else response

    def _check(self, passed: Mapping[str, Any]) -> None:
        if self.subject not in passed:
            raise ValueError(f"the request has no {self.subject}")
        if not isinstance(passed["stream"], bool):
            raise ValueError("stream must be true or false")
        if "messages" in passed:
            check_messages(passed["messages"])
        if isinstance(items := passed.get("input"), list):
            for item in items:
                if "role" in item or "role" not in items[0]:
                    check_text(item["content"] if "role" in item else [item])
        # They are for the template. As arguments of the call itself, they would let a client bring its own.
        reserved = inspect.signature(self.served.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if names := reserved & passed.get("chat_template_kwargs", {}).keys():
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(names))}")


def endpoints(served: Served) -> tuple[Endpoint, Endpoint, Endpoint]:
    """For chat completions, completions and responses."""
    streaming = ("stream", "stream_options")
    chat = handler_class("chat_completion", "ChatCompletionHandler")
    return (
        Endpoint(served, chat, "messages", (*streaming, "tools", "chat_template_kwargs")),
        Endpoint(served, handler_class("completion", "CompletionHandler"), "prompt", streaming),
        Endpoint(served, handler_class("response", "ResponseHandler"), "input", (*streaming, "tools", "instructions")),
    )


def _without_defaults(body: Mapping[str, Any]) -> dict[str, Any]:
    for name in body.keys() & _DEFAULTS.keys():
        if (given := json.dumps(body[name])) != (default := json.dumps(_DEFAULTS[name])):
            raise ValueError(f"{name} is {given:.80}, and only {default} is supported")
    return {name: value for name, value in body.items() if name not in _DEFAULTS and name not in _LABELS}


_watchers: set[asyncio.Task[None]] = set()  # The event loop holds its tasks weakly.


def _when_over(call: Callable[[], None]) -> None:
    """Once the response has been sent, or the client has left."""
    receive = RECEIVE.get()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        call()

    _watchers.add(task := asyncio.create_task(watch()))
    task.add_done_callback(_watchers.discard)


def _cut(response: Response, stops: list[str]) -> Response:
    """This comes after the handler, which decodes the tokens anew if the model has a response template."""
    body = json.loads(bytes(response.body))
    for choice in body.get("choices", ()):
        holder = choice.get("message", choice)
        for name in holder.keys() & {"text", "content", "reasoning_content"}:
            holder[name] = (stop := StopFilter(stops)).cut(holder[name])
            if stop.has_stopped and choice["finish_reason"] == "length":
                choice["finish_reason"] = "stop"
    return JSONResponse(body)


def _error(status: HTTPStatus, reason: str) -> Response:
    kind = "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return Response(json.dumps({"error": {"message": reason, "type": kind}}), status, media_type="application/json")
