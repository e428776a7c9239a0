"""The CUDA graphs of one function, which share their memory."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from opweld.graph_passes.cudagraphs import stream_capture

_MOST_RECORDINGS = 512
_MOST_FAILED_CAPTURES = 3

log = logging.getLogger("opweld")


class Recording(NamedTuple):
    graph: stream_capture.CudaGraph
    outputs: Any


def captures_to_try(may_draw: bool) -> list[stream_capture.Capture]:
    if not stream_capture.TORCH_HOLDS_THE_GENERATOR:
        return [stream_capture.by_torch] * _MOST_FAILED_CAPTURES
    if may_draw:  # Only torch's capture takes a step that draws random numbers.
        return [stream_capture.by_driver, stream_capture.by_torch]
    return [stream_capture.by_driver] * _MOST_FAILED_CAPTURES


class Recordings:
    def __init__(self, device: torch.device, captures: list[stream_capture.Capture]) -> None:
        self._device, self._captures = device, captures
        self._by_key: dict[Hashable, Recording | None] = {}
        self._latest: Recording | None = None
        """It keeps the pool alive. torch would not reuse the memory of one that has been given up."""

    def get(self, key: Hashable, function: Callable[[], Any]) -> Recording | None:
        """None if the caller must run the function. So a key's first call lets the kernels compile and tune."""
        if key in self._by_key:
            return self._by_key[key] or self._record(key, function)
        if len(self._by_key) >= _MOST_RECORDINGS:
            self._by_key.clear()
        self._by_key[key] = None
        return None

    def free_outputs(self) -> None:
        """Forgets the recordings, if they hold any."""
        if self._latest and self._latest.outputs:
            self._by_key.clear()

    def _record(self, key: Hashable, function: Callable[[], Any]) -> Recording | None:
        """A capture runs nothing, so one that fails has changed nothing. Any thread's wait for the device spoils it."""
        if not self._captures:
            return None
        pool = self._latest.graph.pool() if self._latest else torch.cuda.graph_pool_handle()
        try:
            self._latest = self._by_key[key] = Recording(*self._captures[0](function, self._device, pool))
        except RuntimeError as error:
            del self._captures[0]
            if not self._captures:
                log.warning("opweld could not record a decode step, and launches each kernel by itself: %s", error)
            return None
        return self._latest
