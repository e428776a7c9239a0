"""The one place where kernels are launched, and the forms in which tensors are handed to them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.runtime.driver import PreparedLaunch
from opweld.custom_ops.runtime.interpreter_internals import interpret, interpreting
from opweld.custom_ops.runtime.torch_internals import DeviceGuard
from opweld.custom_ops.runtime.triton_internals import BufferOf, compile_for_launch, prepared_launch

compilations: dict[int, list[Future[None]]] = {}
"""Those that have been started ahead of a launch, by the `id` of the kernel."""


class Launch(NamedTuple):
    kernel: Any
    programs: int
    device: torch.device
    arguments: dict[str, Any]

    def run(self) -> Callable[..., None]:
        """Launch on the device's current stream.

        Returns a quicker way to launch again while that device is current. It takes the kernel's arguments by position,
        and does not check that they would specialise the kernel in the same way.
        """
        kernel, programs, index = self.kernel, self.programs, self.device.index
        if interpreting():
            interpret(kernel, programs, self.arguments)
            return lambda *values: interpret(kernel, programs, dict(zip(kernel.arg_names, values, strict=True)))
        if pending := compilations.pop(id(kernel), None):
            wait(pending)
        with DeviceGuard(index):
            relaunch = compile_for_launch(kernel, self.arguments)[programs, 1, 1]
            relaunch(*self.values)
        return relaunch

    def prepared(self, buffer_of: BufferOf) -> PreparedLaunch | None:
        """The quickest way to launch again, once it has run."""
        if self.device.type != "cuda" or interpreting():
            return None
        with DeviceGuard(self.device.index):
            compiled = compile_for_launch(self.kernel, self.arguments)
            return prepared_launch(compiled, self.programs, self.values, buffer_of, self.device.index)

    @property
    def values(self) -> list[Any]:
        return [self.arguments[name] for name in self.kernel.arg_names]


_interceptor: ContextVar[Callable[[Launch], object] | None] = ContextVar("interceptor", default=None)


def launch(kernel: Any, programs: int, device: torch.device, /, **arguments: Any) -> None:
    """Run `kernel`. Grids are flat, since CUDA's other two axes stop at 65,535."""
    if programs:
        (_interceptor.get() or Launch.run)(Launch(kernel, programs, device, arguments))


@contextmanager
def intercepted_launches(interceptor: Callable[[Launch], object]) -> Iterator[None]:
    """Hand launches to `interceptor` instead of running them."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def launches_are_intercepted() -> bool:
    return _interceptor.get() is not None


def strided(tensor: Tensor | None, rank: int = 0) -> tuple[Any, ...] | None:
    """A tensor as one kernel argument: its pointer, then its strides.

    The stride of a dimension of size 1 becomes 0. That broadcasts it, and spares Triton a compilation for each of the
    arbitrary values that such a stride takes. Leading dimensions up to `rank` are broadcast too.
    """
    if tensor is None:
        return None
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return (tensor, *[0] * (rank - len(strides)), *strides)


def strided_rows(tensor: Tensor | None, width: int) -> tuple[Any, ...] | None:
    """A tensor as a strided matrix of `width` columns. It is copied only if no such view exists."""
    return None if tensor is None else strided(tensor.reshape(-1, width))


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """A small tensor that the kernel indexes without strides."""
    return None if tensor is None else tensor.contiguous()


def as_bytes(codes: Tensor) -> Tensor:
    """Before sm_89, Triton takes no pointer to 8-bit floats. So a kernel casts this one."""
    return codes.view(torch.int8)


def ceil_div(dividend: int, divisor: int) -> int:
    """Like `triton.cdiv`, without the microseconds that its wrapper costs on every call."""
    return -(-dividend // divisor)


def power_of_two_above(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`, and is no less than `least`."""
    return 1 << (max(size, least) - 1).bit_length()
