"""transformers' `ContinuousBatchingManager`, on opweld's engine."""

import contextlib
import itertools
import queue
import random
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

from opweld.engine.core import Engine
from opweld.engine.memory import Limits
from opweld.engine.request import Request, Sampling
from opweld.engine.worker import Worker
from opweld.hf.batching.limits import MAX_QUEUE_SIZE
from opweld.hf.batching.model import Programs
from opweld.hf.batching.requests import Recipe
from opweld.hf.batching.results import Callback, Results, Ticket
from opweld.hf.steps import Notices


def sample_ids(request_id: str, samples: int) -> list[str]:
    """As transformers names them."""
    return [request_id, *(f"{request_id}__child#{index}" for index in range(samples - 1))]


class Manager:
    """Its methods may be called from any thread. One that is dropped stops, and frees its cache."""

    def __init__(
        self,
        model: Any,
        programs: Programs,
        generation_config: GenerationConfig,
        continuous_batching_config: ContinuousBatchingConfig,
        limits: Limits,
        notices: Notices,
    ) -> None:
        self.model, self.generation_config = model, generation_config
        self.continuous_batching_config = continuous_batching_config
        self.warmed_up = False
        self._programs, self._notices, self._results = programs, notices, Results()
        self.engine = Engine(programs.load, limits)
        self._worker = Worker(self.engine, self._results.deliver, programs.session)
        self._results.on_abandoned = self._worker.cancel
        self._numbers, self._seeds = itertools.count(), None
        if continuous_batching_config.seed is not None:
            self._seeds = random.Random(continuous_batching_config.seed)
        weakref.finalize(self, self._worker.stop, abort=True, keep_memory=False).atexit = False

    @property
    def background_thread_status(self) -> Worker:
        """transformers' server reads its `fatal_error`."""
        return self._worker

    def warmup(self) -> None:
        """Compiles, allocates the cache and records the decode steps, which the first requests would wait for."""
        try:
            sampling = Recipe(self.model, self.generation_config, {}, self._notices).requests([0], int)[0].sampling
        except (TypeError, ValueError):  # Each request will say what is wrong, unless it has settings of its own.
            sampling = Sampling()
        with self.pause() if self.is_running() else self._programs.session():
            self.engine.warm_up(sampling)
        self.warmed_up = True

    def is_running(self) -> bool:
        return self._worker.is_running

    def start(self) -> None:
        if self.is_running():
            self._notices.give("start() finds the manager running already")
        else:
            self._worker.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Finishes the requests, or with `hard_stop` fails them, and frees the cache unless it is to be kept."""
        self._worker.stop(hard_stop, keep_for_next_session)
        if (batching := vars(self.model).get("_opweld_batching")) and keep_for_next_session:
            batching.kept = self
        self.warmed_up &= keep_for_next_session
        if block:
            self.join(timeout=timeout)

    def join(self, stop_trigger_time: float | None = None, timeout: float | None = None) -> None:
        self._worker.join(timeout)

    def destroy(self) -> None:
        self.stop()
        if (batching := vars(self.model).get("_opweld_batching")) and batching.kept is self:
            batching.kept = None

    def pause(self, release_memory: bool = False) -> contextlib.AbstractContextManager[int | None]:
        """The model may be changed in this block. With `release_memory` it gives the bytes of cache that were freed."""
        return self._worker.paused(release_memory)

    def add_request(
        self,
        input_ids: Sequence[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,
    ) -> str:
        """A request with a bad token or setting is answered at once, by an output with an `error`."""
        request_id = self.new_id() if request_id is None else request_id
        settings |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
        self.submit(self.prepare({request_id: input_ids}, streaming, record_timestamps, settings))
        return request_id

    def add_requests(
        self,
        inputs: Iterable[Sequence[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **settings: Any,
    ) -> list[str]:
        prompts = {self.new_id(): prompt for prompt in inputs}
        self.submit(self.prepare(prompts, streaming, record_timestamps, settings | {"max_new_tokens": max_new_tokens}))
        return list(prompts)

    def cancel_request(self, request_id: str) -> None:
        """It gives no more outputs, and nor do the other samples of its prompt."""
        self._worker.cancel(self._results.withdraw(request_id))

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        """None after the timeout, or once the manager has stopped."""
        return self._results.take(request_id, timeout, self.is_running)

    def __iter__(self) -> Iterator[GenerationOutput]:
        return iter(self.get_result, None)

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        """To leave it before its end cancels the request."""

        def may_come() -> bool:
            return self.is_running() and request_id in self._results.tickets

        while output := self._results.take(request_id, None, may_come):
            if output.is_finished():
                yield output
                return
            try:
                yield output
            except GeneratorExit:
                self.cancel_request(request_id)
                raise

    def register_result_handler(self, request_id: str, callback: Callback) -> None:
        """The callback is called with each output, on the event loop that is running now."""
        self._results.handle(request_id, callback)

    def prepare(
        self, prompts: Mapping[str, Sequence[int]], streams: bool, has_timestamps: bool, settings: dict[str, Any]
    ) -> list[Ticket]:
        """A ticket for each sample of each prompt. A bad one's request has failed already."""
        config, recipe, reason = settings.pop("generation_config", None) or self.generation_config, None, ""
        try:
            recipe = Recipe(self.model, config, settings, self._notices)
        except (TypeError, ValueError) as error:
            reason = str(error)
        tickets, has_logprobs = [], self.continuous_batching_config.return_logprobs
        for request_id, prompt in prompts.items():
            try:
                requests = recipe.requests(prompt, self._draw_seed) if recipe else [_failed(reason)]
            except (TypeError, ValueError) as error:
                requests = [_failed(str(error)) for _ in range(recipe.samples if recipe else 1)]
            ids = sample_ids(request_id, len(requests))
            for each, request in zip(ids, requests, strict=True):
                others = ids[1:] if each == request_id else []
                tickets.append(Ticket(each, request, streams, has_logprobs, [] if has_timestamps else None, others))
        return tickets

    def submit(self, tickets: list[Ticket]) -> None:
        """All are taken, or none."""
        results, most = self._results, self.max_unfinished
        with results.changed:
            if taken := [ticket.id for ticket in tickets if ticket.id in results.tickets]:
                raise ValueError(f"opweld: the request {taken[0]!r} has not finished, so its id cannot be used again")
            if len(results.tickets) + len(tickets) > most:
                raise queue.Full(
                    f"opweld: at most {most:,} requests may be unfinished, and {len(results.tickets):,} are"
                )
            results.expect(tickets)
        good = [ticket.request for ticket in tickets if not ticket.request.is_over]
        bad = [ticket.request for ticket in tickets if ticket.request.is_over]
        if reason := self._worker.submit(good):
            for request in good:
                request.fail(reason)
            bad += good
        results.deliver(bad)

    @property
    def max_unfinished(self) -> int:
        """Those that can run at once, and those that may wait."""
        return self.engine.limits.max_sequences + (self.continuous_batching_config.max_queue_size or MAX_QUEUE_SIZE)

    def new_id(self) -> str:
        return f"req_{next(self._numbers)}"

    def _draw_seed(self) -> int:
        """From torch's generator unless the manager has a seed, so that `torch.manual_seed` makes a run repeatable."""
        return self._seeds.getrandbits(63) if self._seeds else int(torch.randint(1 << 62, (), device="cpu"))


def _failed(reason: str) -> Request:
    request = Request(array("i"), 0)
    request.fail(reason)
    return request
