"""Repeating a call without working it out again.

Checks, tiles and Triton's search for the compiled kernel take longer than most of these kernels run, and all depend on
the arguments' signature alone. So one call with each signature is watched. If all it did was to allocate and to launch,
later ones repeat just that, with their own tensors in its place.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.driver import PreparedLaunch
from opweld.custom_ops.runtime.interpreter_internals import interpreting
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.custom_ops.runtime.torch_internals import DeviceGuard, allocator_for
from opweld.custom_ops.runtime.triton_internals import profiler_is_listening

Run = Callable[[Sequence[Any]], Any]
Make = Callable[[Sequence[Any]], Any]
"""Makes a kernel's argument from a call's buffers."""

_MOST_SIGNATURES = 1024
# Triton specialises a kernel on whether each pointer is a multiple of this, and TMA needs it to be.
ALIGNMENT = 16
_SCALARS = frozenset({type(None), bool, int, float, str})
_ALLOCATORS = frozenset({"empty", "empty_strided"})
_METADATA = frozenset(
    {"__get__", "size", "stride", "dim", "numel", "element_size", "data_ptr", "promote_types", "__len__"}
)
_VIEWS = frozenset(
    {"reshape", "contiguous", "expand", "flatten", "unflatten", "transpose", "view", "narrow", "select", "__getitem__"}
    | {"as_strided"}
)


class Replays:
    """Calls `run`, or a replay of an earlier call with the same signature."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # None stands for a signature that has come once. Watching is slow, and many never come again.
        self._known: dict[Hashable, Run | None] = {}

    def __call__(self, arguments: Sequence[Any]) -> Any:
        signature = _signature_of(arguments)
        if known := self._known.get(signature):
            return known(arguments)
        if signature in self._known:
            result, replay = _watch(self._run, arguments)
            self._known[signature] = replay or self._run
            return result
        if len(self._known) >= _MOST_SIGNATURES:
            self.clear()
        self._known[signature] = None
        return self._run(arguments)

    def settled(self, arguments: Sequence[Any]) -> Run | None:
        """What every later call with this signature will run, once that is known."""
        return self._known.get(_signature_of(arguments))

    def clear(self) -> None:
        self._known.clear()


def _signature_of(arguments: Sequence[Any]) -> Hashable:
    """All that a launcher may look at: its settings, and the arguments but for the tensors' contents and places."""
    first = arguments[0]
    signature: list[Hashable] = [device_info(first.device), dot_precision(first.dtype), interpreting()]
    for value in arguments:
        if type(value) in _SCALARS:  # Asked first, since `isinstance` is slow to rule a tensor out.
            signature.append(value)
        elif isinstance(value, Tensor):
            signature.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT))
        else:
            signature.append(tuple(value) if isinstance(value, list) else value)
    return tuple(signature)


class _Step(NamedTuple):
    relaunch: Callable[..., None]
    template: list[Any]
    """The kernel's arguments in order, with None for each that holds a tensor."""
    holes: list[tuple[int, Make]]
    """For each of those, its position and how it is made."""
    prepared: PreparedLaunch | None
    """The same launch, without Triton's launcher."""


class _Address(int):
    """All that a launch needs of a view, which would take microseconds to make."""

    data_ptr = int.__int__


class _Replay:
    """Buffers are numbered as the op's arguments and then those that `makers` add. A replay keeps no tensor alive."""

    def __init__(self, device: torch.device, makers: list[Make], steps: list[_Step], outputs: Sequence[int]) -> None:
        self._device_index = device.index if device.type == "cuda" else -1
        self._makers, self._steps = makers, steps
        self._outputs = operator.itemgetter(*outputs) if outputs else lambda buffers: None

    def __call__(self, arguments: Sequence[Any]) -> Any:
        with DeviceGuard(self._device_index):
            buffers = [*arguments]
            for make in self._makers:
                buffers.append(make(buffers))
            for relaunch, template, holes, prepared in self._steps:
                if prepared and not profiler_is_listening():
                    prepared(buffers)
                    continue
                values = template.copy()
                for position, make in holes:
                    values[position] = make(buffers)
                relaunch(*values)
        return self._outputs(buffers)


def _watch(run: Run, arguments: Sequence[Any]) -> tuple[Any, _Replay | None]:
    """The result of `run(arguments)`, and its replay if it has one."""
    with _Watcher(arguments) as watcher, intercepted_launches(watcher.launch):
        result = run(arguments)
    results = result if isinstance(result, tuple) else [result]
    outputs = [watcher.number_of(output) for output in results if output is not None]
    if not watcher.repeatable:
        return result, None
    return result, _Replay(arguments[0].device, watcher.makers, watcher.steps, outputs)


class _Watcher(TorchFunctionMode):
    """Sees every torch call, and takes any that it does not know to have done work that a replay would leave out."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.buffers = [*arguments]
        self.makers: list[Make] = []
        self.steps: list[_Step] = []
        self.repeatable = True
        self._parts: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if name in _ALLOCATORS:
            allocate, layout = allocator_for(result.device), (tuple(result.shape), result.stride(), result.dtype)
            self._add(result, lambda buffers: allocate(*layout))
        elif name in _VIEWS:
            if result.data_ptr() != args[0].data_ptr():
                self._add_part(result, args[0])
        elif name not in _METADATA:
            self.repeatable = False
        return result

    def _add(self, buffer: Tensor, make: Make) -> None:
        self.buffers.append(buffer)
        self.makers.append(make)

    def _add_part(self, part: Tensor, whole: Tensor) -> None:
        """A view that starts within a buffer is a buffer too."""
        if not part.numel() or part.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
            self.repeatable = False
            return
        if part.data_ptr() in self._parts:
            return
        self._parts.add(part.data_ptr())
        source, distance = self._buffer_at(whole), part.data_ptr() - whole.data_ptr()
        if interpreting():
            self._add(part, functools.partial(_part_of, source, distance, part.dtype, tuple(part.shape), part.stride()))
        else:
            self._add(part, lambda buffers: _Address(buffers[source].data_ptr() + distance))

    def launch(self, launch: Launch) -> None:
        # What Triton does on the way, such as the interpreter's arithmetic, is part of the launch.
        repeatable, known = self.repeatable, (len(self.buffers), len(self.makers))
        relaunch = launch.run()
        prepared = launch.prepared(self._buffer_at)
        self.repeatable = repeatable
        del self.buffers[known[0] :], self.makers[known[1] :]

        template, holes = launch.values, []
        for position, value in enumerate(template):
            if make := self._maker_of(value):
                template[position] = None
                holes.append((position, make))
        self.steps.append(_Step(relaunch, template, holes, prepared))

    def _maker_of(self, argument: Any) -> Make | None:
        """None for an argument that holds no tensor."""
        if isinstance(argument, Tensor):
            return self._pointer_to(argument)
        if hasattr(argument, "block_shape"):  # A tensor descriptor, of Triton's or of Gluon's.
            kind, buffer, fields = type(argument), self._buffer_at(argument.base), vars(argument) | {"base": None}
            return lambda buffers: _descriptor(kind, fields, buffers[buffer])
        if not isinstance(argument, tuple):
            return None
        if isinstance(argument[0], Tensor) and _SCALARS.issuperset(map(type, argument[1:])):
            pointer, strides = self._pointer_to(argument[0]), argument[1:]
            return lambda buffers: (pointer(buffers), *strides)
        makers = [self._maker_of(item) for item in argument]
        parts = [(make, None if make else item) for make, item in zip(makers, argument, strict=True)]
        return lambda buffers: tuple(make(buffers) if make else item for make, item in parts)

    def _pointer_to(self, view: Tensor) -> Make:
        """Given an address, Triton need not ask the driver about it. The interpreter needs the view, with its dtype."""
        buffer = self._buffer_at(view)
        if interpreting():
            return functools.partial(_part_of, buffer, 0, view.dtype, tuple(view.shape), view.stride())
        return lambda buffers: buffers[buffer].data_ptr()

    def number_of(self, output: Tensor) -> int:
        self.repeatable &= output.data_ptr() not in self._parts
        return self._only([number for number, buffer in enumerate(self.buffers) if buffer is output])

    def _buffer_at(self, view: Tensor) -> int:
        address = view.data_ptr()
        tensors = ((number, buffer) for number, buffer in enumerate(self.buffers) if isinstance(buffer, Tensor))
        return self._only([number for number, buffer in tensors if buffer.data_ptr() == address])

    def _only(self, numbers: list[int]) -> int:
        """Arguments that are one tensor in this call need not be in the next, so there must be no doubt."""
        self.repeatable &= len(numbers) == 1
        return numbers[0] if numbers else 0


def _part_of(
    source: int, distance: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], buffers: Sequence[Any]
) -> Tensor:
    whole = buffers[source]
    offset = (whole.storage_offset() * whole.itemsize + distance) // dtype.itemsize
    return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), offset, shape, strides)


def _descriptor(kind: type, fields: dict[str, Any], base: Tensor) -> Any:
    descriptor: Any = object.__new__(kind)  # The constructor would check the layout again.
    descriptor.__dict__.update(fields, base=base)
    return descriptor
