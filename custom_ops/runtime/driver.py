"""Launching a kernel through the CUDA driver, with its parameters packed ahead of time.

Triton's launcher parses every argument and encodes every tensor map anew, which takes the host longer than the launch.
Between two replays only addresses change, so only those are written.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from opweld.custom_ops.runtime.torch_internals import current_stream_handle

TENSOR_MAP_BYTES = 128
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class Parameter(NamedTuple):
    data: bytes
    buffer: int | None = None
    """For a pointer or a tensor map: which of a call's buffers it addresses."""


class Shape(NamedTuple):
    programs: int
    threads: int
    shared_memory: int
    uses_pdl: bool


class _Attribute(ctypes.Structure):
    """`CUlaunchAttribute`, whose value is a union of 64 bytes."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int32 * 16))


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_memory", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("num_attributes", ctypes.c_uint32),
    )


class PreparedLaunch:
    """Call it with a replay's buffers, while its device is current."""

    def __init__(self, function: int, shape: Shape, parameters: Sequence[Parameter], device_index: int) -> None:
        self._function, self._device_index = ctypes.c_void_p(function), device_index
        pdl = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
        grid, block = (shape.programs, 1, 1), (shape.threads, 1, 1)
        self._config = _Config(grid, block, shape.shared_memory, None, pdl, shape.uses_pdl)
        self._config_pointer = ctypes.byref(self._config)

        # Each parameter has a slot that is large enough, and aligned, for a tensor map.
        self._memory = ctypes.create_string_buffer((len(parameters) + 1) * TENSOR_MAP_BYTES)
        first = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % TENSOR_MAP_BYTES
        slots = range(first, first + len(parameters) * TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
        self._slots = (ctypes.c_void_p * len(slots))(*slots)
        self._pointers: list[tuple[ctypes.c_uint64, int]] = []
        self._maps: list[tuple[ctypes.c_void_p, ctypes.c_void_p, int]] = []
        for slot, (data, buffer) in zip(slots, parameters, strict=True):
            ctypes.memmove(slot, data, len(data))
            if buffer is not None and len(data) == TENSOR_MAP_BYTES:
                self._maps.append((ctypes.c_void_p(slot), ctypes.c_void_p(), buffer))
            elif buffer is not None:
                self._pointers.append((ctypes.c_uint64.from_address(slot), buffer))
        self._launch, self._replace_address = driver().cuLaunchKernelEx, driver().cuTensorMapReplaceAddress
        # The driver has copied the parameters by the time it returns. Until then no other thread may write its own.
        self._in_use = threading.Lock()

    def __call__(self, buffers: Sequence[Any]) -> None:
        with self._in_use:
            for pointer, buffer in self._pointers:
                pointer.value = buffers[buffer].data_ptr()
            for tensor_map, address, buffer in self._maps:
                address.value = buffers[buffer].data_ptr()
                if status := self._replace_address(tensor_map, address):
                    raise _failure("cuTensorMapReplaceAddress", status)
            self._config.stream = current_stream_handle(self._device_index)
            if status := self._launch(self._config_pointer, self._function, self._slots, None):
                raise _failure("cuLaunchKernelEx", status)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: Any) -> None:
    if status := getattr(driver(), name)(*arguments):
        raise _failure(name, status)


def _failure(name: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p(b"unknown error")
    driver().cuGetErrorString(status, ctypes.byref(text))
    return RuntimeError(f"[CUDA] {name} failed with status {status}: {(text.value or b'').decode()}")
