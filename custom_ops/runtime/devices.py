"""The properties of a device that tiles are chosen from."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from opweld.custom_ops.runtime.gluon_internals import GLUON


class DeviceInfo(NamedTuple):
    arch: int
    num_sms: int
    shared_memory: int
    """Bytes that one program may use."""
    l2_bytes: int
    specializes_warps: bool = False
    """Whether attention and linear layers take their Gluon kernels, which the interpreter cannot run."""

    @property
    def has_tma(self) -> bool:
        return self.arch >= 90

    @property
    def has_fp8(self) -> bool:
        return self.arch >= 89

    @property
    def has_pdl(self) -> bool:
        return self.arch >= 90

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90


H100 = DeviceInfo(90, 132, 232_448, 50 << 20)

# The GPU that the interpreter and offline compilation choose tiles for. Tests swap it to reach the other GPUs' paths.
stand_in = H100
_previewed: ContextVar[DeviceInfo | None] = ContextVar("previewed", default=None)


def device_info(device: torch.device) -> DeviceInfo:
    return _read_info(device.index) if device.type == "cuda" else _previewed.get() or stand_in


@contextmanager
def standing_in_for(device: torch.device) -> Iterator[None]:
    """In this block and thread, tensors that are on no GPU get the tiles of this one."""
    token = _previewed.set(device_info(device))
    try:
        yield
    finally:
        _previewed.reset(token)


@functools.cache
def _read_info(index: int) -> DeviceInfo:
    properties = torch.cuda.get_device_properties(index)
    arch = 10 * properties.major + properties.minor
    if arch < 80:
        raise RuntimeError(f"opweld's kernels need sm_80 or newer, but {properties.name} is sm_{arch}")
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    by_warpgroups = arch == 90 and GLUON.is_on
    return DeviceInfo(arch, properties.multi_processor_count, shared_memory, properties.L2_cache_size, by_warpgroups)


class _BoundDevices(threading.local):
    def __init__(self) -> None:
        self.indices: set[int] = set()


_bound = _BoundDevices()


def bind_context(device: torch.device) -> None:
    """A new thread, such as autograd's, has no CUDA context until torch does GPU work in it. TMA needs one."""
    if device.type == "cuda" and device.index not in _bound.indices:
        with torch.cuda.device(device):
            torch.cuda.set_device(device)
        _bound.indices.add(device.index)
