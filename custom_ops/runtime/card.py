"""The properties of a device that tiles are chosen from."""

import functools
import threading
from typing import NamedTuple

import torch

from opweld.custom_ops.runtime.gluon_internals import GLUON


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    shared_memory: int
    """Bytes that one program may use."""
    l2_bytes: int
    attends_by_warpgroups: bool = False
    """Whether attention takes its Gluon kernels, which the interpreter cannot run."""

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def chains_launches(self) -> bool:
        return self.capability >= 90

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


A100 = Card(80, 108, 166_912, 40 << 20)
RTX_3090 = Card(86, 82, 101_376, 6 << 20)
RTX_4090 = Card(89, 128, 101_376, 72 << 20)
H100 = Card(90, 132, 232_448, 50 << 20)
B200 = Card(100, 148, 232_448, 126 << 20)
RTX_5090 = Card(120, 170, 101_376, 96 << 20)

# The card that the interpreter and offline compilation choose tiles for. Tests swap it to reach the other cards' paths.
stand_in = H100


def card_of(device: torch.device) -> Card:
    return _read_card(device.index) if device.type == "cuda" else stand_in


@functools.cache
def _read_card(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    capability = 10 * properties.major + properties.minor
    if capability < 80:
        raise RuntimeError(f"opweld's kernels need sm_80 or newer, but {properties.name} is sm_{capability}")
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    by_warpgroups = capability == 90 and GLUON.is_on
    return Card(capability, properties.multi_processor_count, shared_memory, properties.L2_cache_size, by_warpgroups)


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
