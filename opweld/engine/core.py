"""The engine's loop, one turn at a time: launch the next step, then read the tokens of the last."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.engine.memory import Limits
from opweld.engine.program import Program, as_in_a_new_thread
from opweld.engine.request import Request, Sampling
from opweld.engine.runner import Runner
from opweld.engine.scheduler import Scheduler, Step
from opweld.engine.tables import PageTables

# A fingerprint costs about two steps.
_STEPS_TRUSTED = 256


class _Launched(NamedTuple):
    step: Step
    wait: Callable[[], list[list[float]]]


class Engine:
    """For one thread at a time. Its owner may change the model whenever it has no request, or after `rest`."""

    scheduler: Scheduler

    def __init__(self, load: Callable[[], Program], limits: Limits) -> None:
        """`load` gives the model as it now is."""
        self._load, self.limits = load, limits
        self.requests: dict[Request, None] = {}
        """Those that are not over, in the order that they came."""
        self._news: dict[Request, None] = {}
        self._runner: Runner | None = None
        self._launched: _Launched | None = None
        self._is_awake = False
        self._fingerprint: Tensor | None = None
        """Of the model that computed the prefixes in the cache."""
        self._unchecked_steps: int | None = None
        """Since the fingerprint was compared. None if that was before the last rest."""

    @property
    def has_work(self) -> bool:
        return bool(self.requests or self._news)

    def add(self, request: Request) -> None:
        self.requests[request] = None
        if self._is_awake:
            self._enqueue(request)

    def cancel(self, request: Request) -> None:
        request.is_over = True
        self._retire(request)
        if not self.requests and self._is_awake:
            if self._unchecked_steps is None:  # The owner has not waited, and may be changing the model by now.
                self.scheduler.forget_prefixes()
            self._launched, self._is_awake = None, False

    def abandon(self, reason: str) -> list[Request]:
        """Fails every request. Returns what `step` would."""
        for request in list(self.requests):
            request.fail(reason)
            self._news[request] = None
            self.cancel(request)
        return self._take_news()

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Returns the requests that have a new token or are over."""
        if not self.requests:
            return self.rest()
        presumed = None if self._is_awake else self._start_ahead()
        runner = self._wake()
        earlier, self._launched = self._launched, None
        step = presumed if presumed and self.scheduler.running else self.scheduler.schedule()  # A new cache has none.
        if step.chunks:
            self._launched = _Launched(step, runner.launch(step))
        if earlier:
            self._read(earlier)
        # A first token would wait for the next step's guards. Someone else's code needs each token at once, and must
        # not see a step past the end.
        if presumed or runner.program.is_observed or any(chunk.sequence.request.process for chunk in step.chunks):
            self._drain()
        if self._unchecked_steps is not None:
            self._unchecked_steps += 1
        return self._take_news() if self.requests else self.rest()

    @torch.no_grad()
    def rest(self) -> list[Request]:
        """Finishes the step that is running. Returns what `step` would."""
        if self._is_awake:
            self._drain()
            self._check_the_model()
            self._is_awake = False
        return self._take_news()

    def warm_up(self, sampling: Sampling) -> None:
        """`sampling` is what most requests will ask for."""
        if not self._is_awake:
            with as_in_a_new_thread(self._load().layout.device):
                self._wake().record_common_steps(sampling)
            self._is_awake = False

    def release(self) -> int:
        """Frees the cache, and returns its bytes. Requests are computed again. A step that is running is lost."""
        released = self._runner.cache.bytes if self._runner else 0
        self._runner = self._launched = self._fingerprint = None
        self._is_awake = False
        if released and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return released

    def _start_ahead(self) -> Step | None:
        """Looking for changes to the model takes about as long as a short prompt, which can run meanwhile."""
        runner, request = self._runner, next(iter(self.requests))
        if not runner or runner.cache.states or len(self.requests) > 1 or not self.scheduler.starts_afresh(request):
            return None
        self.scheduler.add(request)
        runner.presume(step := self.scheduler.schedule())
        return step

    def _wake(self) -> Runner:
        if self._is_awake and self._runner:
            return self._runner
        program, self._unchecked_steps = self._load(), None
        if self._runner and self._runner.program.layout != program.layout:
            self.release()
        if self._runner is None:
            self.limits = replace(self.limits, page_size=program.layout.fitting_page_size(self.limits.page_size))
            self._runner = Runner.filling_the_memory(program, self.limits)
            self.scheduler = self._new_scheduler(self._runner)
            self._check_the_model()
        elif self._runner.program is not program:
            self._runner.use(program)
            self.scheduler.forget_prefixes()
        else:
            self._runner.expect_changes()
        known = self.scheduler.running.keys() | self.scheduler.waiting.keys()
        for request in [request for request in self.requests if request not in known]:
            self._enqueue(request)
        self._is_awake = True
        return self._runner

    def _new_scheduler(self, runner: Runner) -> Scheduler:
        layout, limits = runner.program.layout, self.limits
        tables = PageTables(layout.groups, runner.sizes.pools, limits.page_size)
        has_states, shares = bool(layout.state_bytes), limits.shares_prefixes
        return Scheduler(tables, limits.max_tokens, runner.sizes.slots, has_states, shares, self._check_the_model)

    def _check_the_model(self) -> None:
        """Forgets the prefixes if the model is not the one that computed them."""
        assert self._runner
        is_recent = self._unchecked_steps is not None and self._unchecked_steps < _STEPS_TRUSTED
        if is_recent or not self.limits.shares_prefixes:
            return
        earlier, self._unchecked_steps = self._fingerprint, 0
        self._fingerprint = None if self._runner.program.is_observed else self._runner.fingerprint()
        if earlier is None or self._fingerprint is None or not torch.equal(earlier, self._fingerprint):
            self.scheduler.forget_prefixes()

    def _enqueue(self, request: Request) -> None:
        self.scheduler.add(request)
        if request.is_over:
            self._news[request] = None
            self._retire(request)

    def _drain(self) -> None:
        launched, self._launched = self._launched, None
        if launched and self.requests:
            self._read(launched)

    def _read(self, launched: _Launched) -> None:
        for chunk, (token, logprob) in zip(launched.step.chunks, launched.wait(), strict=True):
            request = chunk.sequence.request
            if chunk.samples and request in self.requests:
                chunk.sequence.pending -= 1
                if not request.is_over:
                    request.accept(int(token), logprob)
                self._news[request] = None
                if request.is_over:
                    self._retire(request)

    def _retire(self, request: Request) -> None:
        self.requests.pop(request, None)
        if self._runner:
            self.scheduler.remove(request)

    def _take_news(self) -> list[Request]:
        news, self._news = list(self._news), {}
        return news
