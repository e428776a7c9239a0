"""The one place where kernels are launched, and the forms in which tensors are handed to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.runtime.triton_internals import interpret, interpreting


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]


_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def launch(kernel: Any, programs: int, device: torch.device, /, **arguments: Any) -> None:
    """Run `kernel` on `device`'s current stream. Grids are flat, since CUDA's other two axes stop at 65,535."""
    if programs == 0:
        return
    if (recording := _recording.get()) is not None:
        recording.append(Launch(kernel, arguments))
    elif interpreting():
        interpret(kernel, programs, arguments)
    else:
        with torch.cuda.device(device.index):
            kernel[(programs,)](**arguments)


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Collect launches instead of running them, to compile them offline."""
    launches: list[Launch] = []
    token = _recording.set(launches)
    try:
        yield launches
    finally:
        _recording.reset(token)


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as one kernel argument: its pointer, then its strides.

    The stride of a dimension of size 1 becomes 0. That broadcasts it, and spares Triton a compilation for each of the
    arbitrary values that such a stride takes.
    """
    if tensor is None:
        return None
    return (tensor, *(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))


def strided_rows(tensor: Tensor | None, width: int) -> tuple[Any, ...] | None:
    """A tensor as a strided matrix of `width` columns. It is copied only if no such view exists."""
    return None if tensor is None else strided(tensor.reshape(-1, width))


def packed(tensor: Tensor | None) -> Tensor | None:
    """A small tensor that the kernel indexes without strides."""
    return None if tensor is None else tensor.contiguous()


def ceil_div(dividend: int, divisor: int) -> int:
    """Like `triton.cdiv`, without the microseconds that its wrapper costs on every call."""
    return -(-dividend // divisor)


def power_of_two_above(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`, and is no less than `least`."""
    return 1 << (max(size, least) - 1).bit_length()
