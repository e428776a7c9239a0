"""Has `generate()` launch the next step before it learns whether it may stop, so that the GPU never waits for the host.

The answer is awaited right after that launch, and if it is to stop, the loop is left there. So streamers, logits
processors, stopping criteria and the random generator see what they would have seen, and in the same order.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.runtime.features import Feature, Untested
from opweld.custom_ops.runtime.overrides import overridden
from opweld.graph_passes.cudagraphs.fetching import fetch

DEVICES = ("cuda",)
"""Those that run on while the host waits."""


def _try_the_signatures() -> None:
    methods = (StopCheck.__init__, StopCheck.__call__)
    found = [name for method in methods for name in list(inspect.signature(method).parameters)[1:]]
    if found != ["streamer", "unfinished_sequences", "tokens", "length"]:
        raise Untested("transformers' StopCheck has other parameters")


LATE_STOP = Feature("stopping a step late", "generate() waits for the GPU at each token", _try_the_signatures)
StopCheck = LATE_STOP.get("transformers.generation.utils:StopCheck")


class Finished(Exception):
    """The step that has just been launched is one too many."""


class LateStop:
    """Takes over the first stop check that transformers makes after `limit` is set."""

    def __init__(self) -> None:
        self.limit: int | None = None
        """From this length on, the answer is awaited at once."""
        self.streamer: Any = None
        self._check: object = None
        self._pending: Callable[[], Tensor] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with overridden(StopCheck, "__init__", self._adopt), overridden(StopCheck, "__call__", self._ask):
            yield

    def has_finished(self) -> bool:
        """Awaits the last step's answer, and streams its tokens."""
        pending, self._pending = self._pending, None
        if pending is None:
            return False
        unfinished, tokens = pending()
        if self.streamer is not None:
            self.streamer.put(tokens.clone())
        return not unfinished.any()

    def _adopt(self, initialize: Callable[..., None], check: Any, streamer: Any = None) -> None:
        initialize(check, streamer)
        if self.limit is not None and self._check is None:
            self._check, self.streamer = check, streamer

    def _ask(self, ask: Callable[..., bool], check: Any, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        if check is not self._check or self.limit is None or length >= self.limit:
            return ask(check, unfinished, tokens, length)
        self._pending = fetch(torch.stack((unfinished, tokens)))
        return False
