"""Gets each request's outputs to whoever waits for them: a thread that asks, or a callback on an event loop."""

import asyncio
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from opweld.engine.request import Request

Callback = Callable[[GenerationOutput], None]


@dataclass
class Ticket:
    id: str
    request: Request
    streams: bool
    has_logprobs: bool
    timestamps: list[float] | None
    samples: list[str] = field(default_factory=list)
    """The ids of the other samples of its prompt."""
    created: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self._prompt = self.request.tokens.tolist()

    def output(self, now: float) -> GenerationOutput:
        request = self.request
        status = RequestStatus.DECODING
        if request.is_over:
            status = RequestStatus.FINISHED if request.error is None else RequestStatus.FAILED
        return GenerationOutput(
            request_id=self.id,
            prompt_ids=self._prompt,
            generated_tokens=request.tokens[request.prompt_length :].tolist(),
            logprobs=request.logprobs[:] if self.has_logprobs else [],
            error=request.error,
            status=status,
            created_time=self.created,
            lifespan=(request.started or now, now if request.is_over else -1),
            timestamps=None if self.timestamps is None else self.timestamps[:],
        )


class _Handler(NamedTuple):
    callback: Callback
    loop: asyncio.AbstractEventLoop


class Results:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.tickets: dict[str, Ticket] = {}
        """Of the requests that are not over."""
        self.on_abandoned: Callable[[Iterable[Request]], None] = lambda requests: None
        self._ids: dict[Request, str] = {}
        self._unread: OrderedDict[str, deque[GenerationOutput]] = OrderedDict()
        self._handlers: dict[str, _Handler] = {}

    def expect(self, tickets: Iterable[Ticket]) -> None:
        with self.changed:
            for ticket in tickets:
                self.tickets[ticket.id], self._ids[ticket.request] = ticket, ticket.id

    def withdraw(self, request_id: str) -> list[Request]:
        """Drops all that is known of a request and of its prompt's other samples. Returns those that are not over."""
        with self.changed:
            ticket = self.tickets.get(request_id)
            ids = [request_id, *(ticket.samples if ticket else ())]
            requests = [self.tickets.pop(each).request for each in ids if each in self.tickets]
            for request in requests:
                del self._ids[request]
            for each in ids:
                self._unread.pop(each, None)
                self._handlers.pop(each, None)
            self.changed.notify_all()
        return requests

    def deliver(self, requests: Iterable[Request]) -> None:
        now, outputs = time.perf_counter(), []
        with self.changed:
            for request in filter(self._ids.__contains__, requests):
                ticket = self.tickets[self._ids[request]]
                if ticket.timestamps is not None:
                    ticket.timestamps += [now] * (len(request.logprobs) - len(ticket.timestamps))
                if request.is_over:
                    del self.tickets[self._ids.pop(request)]
                if request.is_over or ticket.streams:
                    outputs.append(ticket.output(now))
            abandoned = self._route(outputs)
            if outputs or not self.tickets:
                self.changed.notify_all()
        if abandoned:
            self.on_abandoned(abandoned)

    def handle(self, request_id: str, callback: Callback) -> None:
        """It gets the outputs that have already come too."""
        with self.changed:
            self._handlers[request_id] = _Handler(callback, asyncio.get_running_loop())
            self._route(self._unread.pop(request_id, ()))

    def take(
        self, request_id: str | None, timeout: float | None, may_come: Callable[[], bool]
    ) -> GenerationOutput | None:
        def is_there() -> bool:
            return bool(self._unread) if request_id is None else request_id in self._unread

        with self.changed:
            self.changed.wait_for(lambda: is_there() or not may_come(), timeout)
            if not is_there():
                return None
            request_id = next(iter(self._unread)) if request_id is None else request_id
            outputs = self._unread.pop(request_id)
            output = outputs.popleft()
            if outputs:
                self._unread[request_id] = outputs
            return output

    def _route(self, outputs: Iterable[GenerationOutput]) -> list[Request]:
        """Returns the requests whose event loop has closed."""
        calls: dict[asyncio.AbstractEventLoop, list[tuple[Callback, GenerationOutput]]] = defaultdict(list)
        for output in outputs:
            if handler := self._handlers.get(output.request_id):
                calls[handler.loop].append((handler.callback, output))
                if output.is_finished():
                    del self._handlers[output.request_id]
            else:
                self._unread.setdefault(output.request_id, deque()).append(output)
        abandoned = []
        for loop, batch in calls.items():
            try:
                loop.call_soon_threadsafe(_call_each, loop, batch)  # One wake-up of the loop serves the whole step.
            except RuntimeError:
                abandoned += [request for _, output in batch for request in self.withdraw(output.request_id)]
        return abandoned


def _call_each(loop: asyncio.AbstractEventLoop, batch: list[tuple[Callback, GenerationOutput]]) -> None:
    for callback, output in batch:
        loop.call_soon(callback, output)  # so that one which raises keeps no other from running
