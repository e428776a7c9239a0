"""Captures the work of a function in a CUDA graph, while other threads go on using the device.

Before 2.13, torch's capture takes hold of the device's random generator, so that a draw in any other thread raises.
There the driver is asked directly, which serves every function that draws nothing.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from opweld.custom_ops.runtime.devices import bind_context
from opweld.custom_ops.runtime.driver import call_driver
from opweld.custom_ops.runtime.torch_internals import current_stream_handle
from opweld.graph_passes.compat.cuda_graph_internals import Pool, allocating_from, own_cublas_workspace, release_pool

TORCH_HOLDS_THE_GENERATOR = torch.__version__ < "2.13"

_STREAM_NON_BLOCKING, _CAPTURE_MODE_THREAD_LOCAL = 1, 1
_ONE_CAPTURE_AT_A_TIME = threading.Lock()


class CudaGraph(Protocol):
    def replay(self) -> None: ...

    def pool(self) -> Pool: ...


Capture = Callable[[Callable[[], Any], torch.device, Pool], tuple[CudaGraph, Any]]
"""Gives the graph, and the function's result, which each replay fills. Raises RuntimeError if the capture is spoilt."""


def by_torch(function: Callable[[], Any], device: torch.device, pool: Pool) -> tuple[CudaGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    with _on_own_stream(device) as stream, torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        return graph, function()


def by_driver(function: Callable[[], Any], device: torch.device, pool: Pool) -> tuple[CudaGraph, Any]:
    captured = ctypes.c_void_p()
    with _on_own_stream(device) as stream, allocating_from(pool, device.index):
        graph, handle = _DriverGraph(device, pool), ctypes.c_void_p(stream.cuda_stream)
        call_driver("cuStreamBeginCapture_v2", handle, _CAPTURE_MODE_THREAD_LOCAL)
        try:
            result = function()
        finally:
            call_driver("cuStreamEndCapture", handle, ctypes.byref(captured))
            try:
                call_driver("cuGraphInstantiateWithFlags", ctypes.byref(graph.executable), captured, ctypes.c_uint64(0))
            finally:
                call_driver("cuGraphDestroy", captured)
    return graph, result


class _DriverGraph:
    def __init__(self, device: torch.device, pool: Pool) -> None:
        self.executable, self._device, self._pool = ctypes.c_void_p(), device, pool
        weakref.finalize(self, _destroy, self.executable, pool, device.index).atexit = False

    def replay(self) -> None:
        bind_context(self._device)
        with torch.cuda.device(self._device.index):
            call_driver("cuGraphLaunch", self.executable, ctypes.c_void_p(current_stream_handle(self._device.index)))

    def pool(self) -> Pool:
        return self._pool


def _destroy(executable: ctypes.c_void_p, pool: Pool, device_index: int) -> None:
    if executable:
        call_driver("cuGraphExecDestroy", executable)
    release_pool(pool, device_index)


@contextmanager
def _on_own_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    bind_context(device)
    with _ONE_CAPTURE_AT_A_TIME, torch.cuda.device(device), own_cublas_workspace():
        stream = _own_stream(device)
        with torch.cuda.stream(stream):
            yield stream


@functools.cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals its streams out in turn, so another thread may be at work on any of those."""
    handle = ctypes.c_void_p()
    call_driver("cuStreamCreate", ctypes.byref(handle), _STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)
