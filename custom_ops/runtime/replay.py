"""Repeating a call without working it out again.

Checks, tiles and Triton's search for the compiled kernel take longer than most of these kernels run, and all depend on
the arguments' signature alone. So one call with each signature is watched. If all it did was to allocate and to launch,
later ones repeat just that, with their own tensors in its place.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.tools.tensor_descriptor import TensorDescriptor

from opweld.custom_ops.runtime.card import card_of
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.custom_ops.runtime.numerics import dot_precision
from opweld.custom_ops.runtime.triton_internals import interpreting

Run = Callable[[Sequence[Any]], Any]

_MOST_SIGNATURES = 1024
# Triton specialises a kernel on whether each pointer is a multiple of this, and TMA needs it to be.
_ALIGNMENT = 16
_ALLOCATORS = frozenset({"empty", "empty_strided"})
_METADATA = frozenset({"__get__", "size", "stride", "dim", "numel", "element_size", "data_ptr", "promote_types"})
_VIEWS = frozenset({"reshape", "contiguous", "unflatten", "__getitem__"})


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

    def clear(self) -> None:
        self._known.clear()


def _signature_of(arguments: Sequence[Any]) -> Hashable:
    """All that a launcher may look at: its settings, and the arguments but for the tensors' contents and places."""
    signature: list[Hashable] = [card_of(arguments[0].device), dot_precision(torch.float32), interpreting()]
    for value in arguments:
        if isinstance(value, Tensor):
            signature.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % _ALIGNMENT))
        else:
            signature.append(tuple(value) if isinstance(value, list) else value)
    return tuple(signature)


class _Step(NamedTuple):
    relaunch: Callable[..., None]
    template: list[Any]
    """The kernel's arguments in order, with None where each tensor was."""
    tensors: list[tuple[int, int]]
    """For each tensor, its position in the template and the buffer that it starts at."""


@dataclass(frozen=True)
class _Replay:
    """Buffers are numbered as the op's arguments and then the allocations. A replay keeps no tensor alive."""

    device: torch.device
    allocations: list[tuple[Sequence[int], Sequence[int], torch.dtype]]
    steps: list[_Step]
    outputs: int | tuple[int, ...]

    def __call__(self, arguments: Sequence[Any]) -> Any:
        buffers = [*arguments]
        for shape, strides, dtype in self.allocations:
            buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=self.device))
        for relaunch, template, tensors in self.steps:
            values = template.copy()
            for position, buffer in tensors:
                values[position] = _with_tensor(values[position], buffers[buffer])
            relaunch(*values)
        return buffers[self.outputs] if isinstance(self.outputs, int) else tuple([buffers[i] for i in self.outputs])


def _watch(run: Run, arguments: Sequence[Any]) -> tuple[Any, _Replay | None]:
    """The result of `run(arguments)`, and its replay if it has one."""
    with _Watcher(arguments) as watcher, intercepted_launches(watcher.launch):
        result = run(arguments)
    outputs = tuple(map(watcher.number_of, result)) if isinstance(result, tuple) else watcher.number_of(result)
    allocations = [(made.shape, made.stride(), made.dtype) for made in watcher.buffers[len(arguments) :]]
    return result, _Replay(arguments[0].device, allocations, watcher.steps, outputs) if watcher.repeatable else None


class _Watcher(TorchFunctionMode):
    """Sees every torch call, and takes any that it does not know to have done work that a replay would leave out."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.buffers = [*arguments]
        self.steps: list[_Step] = []
        self.repeatable = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if name in _ALLOCATORS:
            self.buffers.append(result)
        elif name in _VIEWS:
            self.repeatable &= result.data_ptr() == args[0].data_ptr()
        elif name not in _METADATA:
            self.repeatable = False
        return result

    def launch(self, launch: Launch) -> None:
        # What Triton does on the way, such as the interpreter's arithmetic, is part of the launch.
        repeatable, known = self.repeatable, len(self.buffers)
        relaunch = launch.run()
        self.repeatable = repeatable
        del self.buffers[known:]

        template, tensors = [launch.arguments[name] for name in launch.kernel.arg_names], []
        for position, value in enumerate(template):
            if (tensor := _tensor_in(value)) is not None:
                template[position] = _with_tensor(value, None)
                tensors.append((position, self._buffer_at(tensor)))
        self.steps.append(_Step(relaunch, template, tensors))

    def number_of(self, output: Tensor) -> int:
        return self._only([number for number, buffer in enumerate(self.buffers) if buffer is output])

    def _buffer_at(self, view: Tensor) -> int:
        address = view.data_ptr()
        tensors = ((number, buffer) for number, buffer in enumerate(self.buffers) if isinstance(buffer, Tensor))
        return self._only([number for number, buffer in tensors if buffer.data_ptr() == address])

    def _only(self, numbers: list[int]) -> int:
        """Arguments that are one tensor in this call need not be in the next, so there must be no doubt."""
        self.repeatable &= len(numbers) == 1
        return numbers[0] if numbers else 0


def _tensor_in(argument: Any) -> Tensor | None:
    """A kernel takes a tensor bare, at the head of a tuple of strides, or in a descriptor."""
    if isinstance(argument, TensorDescriptor):
        return argument.base
    head = argument[0] if isinstance(argument, tuple) else argument
    return head if isinstance(head, Tensor) else None


def _with_tensor(argument: Any, tensor: Tensor | None) -> Any:
    if isinstance(argument, TensorDescriptor):
        argument = copy.copy(argument)
        argument.base = tensor
        return argument
    return (tensor, *argument[1:]) if isinstance(argument, tuple) else tensor
