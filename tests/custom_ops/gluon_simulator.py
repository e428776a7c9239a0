"""Runs a Gluon kernel in Triton's interpreter, and checks how its warps hand over shared memory.

Each partition is a thread, and one runs at a time until it must wait. Each access to a buffer is an event. A partition
knows its own events once they are complete, and learns others' only through barriers. To read a buffer it must know
the last write, and to write it must know every access since. So a race shows in any order of running, and not by luck.

Layouts are ignored, and a partition is one actor, so a missing barrier among its own warps goes unseen.
"""

import contextvars
import itertools
import math
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from opweld.custom_ops.runtime.interpreter_internals import interpret

_events = itertools.count()
_running = threading.local()


class Partition:
    def __init__(self, name, known=()):
        self.name, self.known = name, set(known)
        self.wgmmas = []
        """Those that are still running, oldest first."""
        self.can_go = lambda: True


class Buffer:
    """A tile, a word or a barrier."""

    def __init__(self):
        self.value, self.parts, self.writes, self.reads = None, {}, {}, {}

    def read(self):
        is_known = self.writes and set(self.writes.values()) <= _running.partition.known
        assert is_known, f"{_running.partition.name} reads what may not have been written"
        event = next(_events)
        for reads in self.reads.values():
            reads.add(event)
        return event

    def overwrite(self, value, first_row=0):
        """The writes to different rows of a matrix are not ordered."""
        earlier = self.reads.get(first_row, set()) | {self.writes.get(first_row)} - {None}
        assert earlier <= _running.partition.known, f"{_running.partition.name} overwrites what may still be in use"
        self.writes[first_row], self.reads[first_row] = next(_events), set()
        self.parts[first_row] = value
        rows = [part.handle.data for _, part in sorted(self.parts.items())]
        self.value = _like(value, numpy.concatenate(rows))
        return self.writes[first_row]


def _like(tensor, data):
    return tl.tensor(type(tensor.handle)(data, tensor.handle.dtype), tl.block_type(tensor.dtype, list(data.shape)))


class Memory:
    def __init__(self, dtype, shape, buffers, view=lambda value: value, first_row=0):
        self.first_row = first_row
        self.dtype, self.shape, self.buffers, self.view = dtype, [int(size) for size in shape], buffers, view

    def index(self, index):
        assert 0 <= int(index) < len(self.buffers)
        return Memory(self.dtype, self.shape[1:], [self.buffers[int(index)]])

    def reshape(self, shape):
        return Memory(self.dtype, shape, self.buffers, lambda value: self.view(value).reshape(shape))

    def permute(self, order):
        shape = [self.shape[axis] for axis in order]
        return Memory(self.dtype, shape, self.buffers, lambda value: self.view(value).permute(order))

    def slice(self, start, length, dim=0):
        start, length, dim = int(start), int(length), int(dim)
        assert start + length <= self.shape[dim]

        def view(value):
            return _like(value, self.view(value).handle.data.take(range(start, start + length), dim))

        shape = [length if axis == dim else size for axis, size in enumerate(self.shape)]
        return Memory(self.dtype, shape, self.buffers, view, start)

    @property
    def buffer(self):
        (buffer,) = self.buffers
        return buffer

    def load(self, layout):
        _running.partition.known.add(self.buffer.read())
        return self.view(self.buffer.value)

    def store(self, value):
        _running.partition.known.add(self.buffer.overwrite(value))


class Barrier:
    def __init__(self, count):
        self.count = self.missing = int(count)
        self.phase, self.bytes, self.pending, self.published = 0, 0, set(), set()

    def signal(self, events, arrivals, bytes):
        self.pending |= events
        self.missing, self.bytes = self.missing - arrivals, self.bytes + int(bytes)
        assert self.missing >= 0 and self.bytes >= 0, "a phase gets more than it expects"
        if self.missing == self.bytes == 0:
            self.phase, self.missing, self.published = self.phase + 1, self.count, set(self.pending)


class Scheduler:
    def __init__(self, partitions):
        self.waiting, self.current, self.errors = list(partitions), partitions[0], []
        self.changed = threading.Condition()

    def run(self, partition, function, arguments):
        _running.partition, _running.scheduler = partition, self
        with self.changed:
            try:
                self._await_turn(partition)
                function(*arguments)
                assert not partition.wgmmas, f"{partition.name} leaves a wgmma running"
                self.waiting.remove(partition)
                self._hand_over()
            except Exception as error:
                self.errors.append(error)
                self.changed.notify_all()

    def wait_until(self, partition, condition):
        if not condition():
            partition.can_go = condition
            self._hand_over()
            self._await_turn(partition)

    def _hand_over(self):
        self.current = next((partition for partition in self.waiting if partition.can_go()), None)
        assert self.current or not self.waiting, f"deadlock among {[partition.name for partition in self.waiting]}"
        self.changed.notify_all()

    def _await_turn(self, partition):
        self.changed.wait_for(lambda: self.current is partition or self.errors)
        assert not self.errors


def _warp_specialize(functions, warps, registers):
    partitions = [Partition(f"partition {index}") for index in range(len(functions))]
    scheduler = Scheduler(partitions)
    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(scheduler.run, partition, *call))
        for partition, call in zip(partitions, functions, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if scheduler.errors:
        raise scheduler.errors[0]


def _arrive(memory, pred=True):
    if pred:
        memory.buffer.value.signal(_running.partition.known, 1, 0)


def _wait(memory, parity, pred=True):
    if not pred:
        return
    barrier, parity = memory.buffer.value, int(parity)
    _running.scheduler.wait_until(_running.partition, lambda: barrier.phase % 2 != parity)
    _running.partition.known |= barrier.published


def _load_by_tma(source, coordinates, barrier, target, pred=True):
    if not pred:
        return
    assert list(source.block_shape) == target.shape
    landed = target.buffer.overwrite(source.load(coordinates), target.first_row)
    barrier.buffer.value.signal({landed}, 0, -math.prod(target.shape) * target.dtype.primitive_bitwidth // 8)


def _reinterpret(memory, dtype, shape, layout):
    """For a buffer that is written as the new kind before it is read as that."""
    other = Memory(dtype, shape, memory.buffers)
    assert len({math.prod(each.shape) * each.dtype.primitive_bitwidth for each in (memory, other)}) == 1
    return other


def _wgmma(left, right, acc, use_acc=True, is_async=False):
    assert is_async
    acc = acc.result if isinstance(acc, SimpleNamespace) else acc  # One may be queued behind another.
    reads = {operand.buffer.read() for operand in (left, right) if isinstance(operand, Memory)}
    in_registers = None if isinstance(left, Memory) else left
    left, right = (x.view(x.buffer.value) if isinstance(x, Memory) else x for x in (left, right))
    result = tl.dot(left, right, acc if use_acc else None, out_dtype=acc.dtype)
    wgmma = SimpleNamespace(reads=reads, result=result, done=False)
    wgmma.in_registers = in_registers
    _running.partition.wgmmas.append(wgmma)
    return wgmma


class _Running:
    def __getattr__(self, name):
        raise AssertionError("a wgmma is used while it runs")


def _wait_for_wgmmas(outstanding, deps):
    partition = _running.partition
    while len(partition.wgmmas) > outstanding:
        wgmma = partition.wgmmas.pop(0)
        wgmma.done = True
        is_held = wgmma.in_registers is None or any(dep is wgmma.in_registers for dep in deps)
        assert is_held, "an operand's registers are given up while its wgmma runs"
        partition.known |= wgmma.reads
    results = [(dep.result if dep.done else _Running()) if isinstance(dep, SimpleNamespace) else dep for dep in deps]
    return results[0] if len(results) == 1 else tuple(results)


class _Language:
    """Gluon's language as Triton's, without the layouts."""

    warp_specialize = staticmethod(_warp_specialize)

    def __getattr__(self, name):
        return (lambda *fields: None) if name.endswith("Layout") else getattr(tl, name)

    def allocate_shared_memory(self, dtype, shape, layout):
        return Memory(dtype, shape, [Buffer() for _ in range(shape[0])])

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def to_tensor(self, value):
        return tl.cast(value, tl.int32)

    def num_warps(self):
        return self.warps


STAND_INS = {
    "gl": _Language(),
    "hopper": SimpleNamespace(
        warpgroup_mma=_wgmma, warpgroup_mma_wait=_wait_for_wgmmas, fence_async_shared=lambda: None
    ),
    "mbarrier": SimpleNamespace(
        MBarrierLayout=lambda: None,
        init=lambda memory, count: setattr(memory.buffer, "value", Barrier(count)),
        expect=lambda memory, bytes: memory.buffer.value.signal(_running.partition.known, 1, bytes),
        arrive=_arrive,
        wait=_wait,
        invalidate=lambda memory: setattr(memory.buffer, "value", None),
    ),
    "barrier": lambda: None,
    "load_by_tma": _load_by_tma,
    "reinterpret": _reinterpret,
}


def simulate(launch):
    """An interceptor of launches. The kernel's Gluon functions must lie in its own package or the common one."""
    if not launch.kernel.is_gluon():
        launch.run()
        return
    arguments = {
        name: TensorDescriptor(x.base, x.shape, x.strides, x.block_shape) if isinstance(x, GluonDescriptor) else x
        for name, x in launch.arguments.items()
    }
    packages = (launch.kernel.fn.__module__.rpartition(".")[0] + ".", "opweld.custom_ops.common.hopper.")
    STAND_INS["gl"].warps = launch.arguments["num_warps"]
    # A kernel that does not specialise its warps is one partition, whose waits must pass at once.
    _running.partition = Partition("the program")
    _running.scheduler = Scheduler([_running.partition])
    with ExitStack() as patches:
        for module in [module for name, module in sys.modules.items() if name.startswith(packages)]:
            for name in STAND_INS.keys() & vars(module).keys():
                patches.enter_context(mock.patch.object(module, name, STAND_INS[name]))
        for kind in (tl.block_type, tl.tensor_descriptor):
            patches.enter_context(mock.patch.object(kind, "layout", None, create=True))
        interpret(launch.kernel, launch.programs, arguments)
