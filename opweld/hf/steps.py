"""How the steps of `accelerate` and `speculate` are compiled, and how their callers take turns."""

import contextlib
import functools
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from opweld.graph_passes.backend import backend
from opweld.graph_passes.compat.cuda_graph_internals import OWN_GRAPHS, cuda_graphs_in_this_thread, options_of_mode
from opweld.graph_passes.compat.inductor_internals import start_hashing_libraries
from opweld.graph_passes.compat.thread_internals import prepare_for_other_threads
from opweld.graph_passes.compat.torch_internals import without_recompile_limit
from opweld.graph_passes.cudagraphs.stepping import steps_only
from opweld.graph_passes.repeats.tracing import equal_layers_traced_once
from opweld.graph_passes.source_hash import source_hash

log = logging.getLogger("opweld")

_ONE_AT_A_TIME = threading.RLock()


def prefill_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Never with a CUDA graph, which would be recorded again for each length."""
    return {**options, "triton.cudagraphs": False}


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """A device's CUDA graphs share their memory, so one call at a time may replay them."""
    with _ONE_AT_A_TIME, without_recompile_limit(), equal_layers_traced_once():
        cuda_graphs_in_this_thread()
        yield


class Compiled:
    """A function that calls a model, with code of its own for each `Survey.key`."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        *,
        dynamic: bool | None = None,
        fullgraph: bool = False,
        report: Callable[[str], None] | None = None,
    ) -> None:
        """With `report`, it is a step."""
        prepare_for_other_threads()
        settings = {"options": dict(options), "dynamic": dynamic, "fullgraph": fullgraph}
        self._compile = functools.partial(torch.compile, function, **settings)
        self._report = report
        self._by_key: dict[int, Callable[..., Any]] = {}

    def under(self, key: int) -> Callable[..., Any]:
        if key not in self._by_key:
            start_hashing_libraries(source_hash)
            compiled = self._compile(backend=_KeyedBackend(backend, key, self._report))
            self._by_key[key] = _FirstWithoutCollector(compiled)
        return self._by_key[key]


class _FirstWithoutCollector:
    """Tracing makes millions of objects that last, and the garbage collector would go through them again and again."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled, self._has_run = compiled, False

    def __call__(self, *args: Any) -> Any:
        if self._has_run or not gc.isenabled():
            return self._compiled(*args)
        self._has_run = True
        gc.disable()
        try:
            return self._compiled(*args)
        finally:
            gc.enable()


def compiled_step(
    function: Callable[..., Any], options: Mapping[str, Any], report: Callable[[str], None] = log.info
) -> Compiled:
    """For a function that updates a cache. It is replayed from a CUDA graph for each value of its marked sizes."""
    options = {**options_of_mode("reduce-overhead"), **options} if OWN_GRAPHS.is_on else prefill_options(options)
    return Compiled(function, options, dynamic=False, report=report)


@dataclass(frozen=True)
class _KeyedBackend:
    """Dynamo reuses a frame's code only for an equal backend, after a graph break too."""

    backend: Any
    key: int
    report: Callable[[str], None] | None = field(compare=False)

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        with steps_only(module.graph, self.report) if self.report else contextlib.nullcontext():
            return self.backend(module, inputs, **settings)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("backend"), name)


class Notices:
    """Logs each distinct reason once."""

    def __init__(self, subject: str) -> None:
        self._subject, self._given = subject, set[str]()

    def give(self, reason: str) -> None:
        if reason not in self._given:
            self._given.add(reason)
            log.warning("%s: %s", self._subject, reason)
