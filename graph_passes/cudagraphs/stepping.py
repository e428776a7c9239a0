"""A decode step is replayed from a CUDA graph of our own, directly under Dynamo.

torch's CUDA graphs track which outputs of which graphs are alive, so that training and graph breaks can share memory.
That and AOTAutograd's wrappers keep the host busy for longer than a small model keeps the GPU. A step that updates a
cache has few and small inputs and outputs. Copying those in and out costs less, and leaves nothing to track. Dynamo's
guards are checked before each replay, so a changed model is noticed as it is in any compiled call. Only a caller that
knows the model to be unchanged may `repeat` a replay without them.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from opweld.custom_ops.runtime.torch_internals import current_stream_handle
from opweld.graph_passes.compat.cuda_graph_internals import OWN_GRAPHS, keeps_its_address, recording_left_to_us
from opweld.graph_passes.compat.torch_internals import Compiler, is_collective, is_plain, is_sharded, symbols
from opweld.graph_passes.cudagraphs import stream_capture
from opweld.graph_passes.cudagraphs.recordings import Recording, Recordings, captures_to_try
from opweld.graph_passes.matching.effects import Effects, is_opaque
from opweld.graph_passes.matching.values import dtype, elements, hint, is_tensor, tensor, value

DEVICES = ("cuda",)
MOST_COPIED_BYTES = 64 << 20

_UNRECORDED = (
    "a step launches each kernel by itself, since it cannot be recorded: the model breaks its graph, keeps a result, or"
    " holds a tensor subclass or a tensor on another device"
)

_steps_only: ContextVar[Callable[[str], None] | None] = ContextVar("steps_only", default=None)
_replays: ContextVar[bool] = ContextVar("replays", default=True)
_noted: ContextVar[list["Replay"] | None] = ContextVar("noted", default=None)
_done: ContextVar[stream_capture.CudaGraph | None] = ContextVar("done", default=None)


class Replay(NamedTuple):
    graph: stream_capture.CudaGraph
    resident: Sequence[Tensor]
    copied: Sequence[Tensor]
    outputs: Sequence[Tensor]
    repeat: Callable[..., Sequence[Tensor]]
    """From new values for `copied` to the graph's own outputs, which its next replay overwrites.

    It checks no guard, so the caller must know that nothing has changed but the contents of the tensors.
    """


@dataclass(frozen=True)
class Step:
    """The positions of a graph's inputs, by what a replay does about them."""

    device: torch.device
    resident: list[int]
    """Read in place. Each set of their addresses has its own recording."""
    written: list[int]
    copied: list[int]
    sizes: list[int]
    """Integers. Each set of their values has its own recording too."""


def compile_as_step(
    compiler: Compiler, divide: Callable[..., Callable[..., Any]], module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Any other graph is left to torch's CUDA graphs.

    `divide(compiler, module, inputs)` may compile the graph in pieces, which torch would record one by one.
    """
    step, report = step_of(module.graph), _steps_only.get()
    if step is None or step.device.type not in DEVICES or not OWN_GRAPHS.is_on:
        is_on_cpu = all(tensor(node).is_cpu for node in module.graph.nodes if is_tensor(node))
        if report and not is_on_cpu:
            report(_UNRECORDED)
        return divide(compiler, module, inputs) if is_on_cpu or report else compiler(module, inputs)
    approvals = []

    def compile_unrecorded(piece: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        with recording_left_to_us() as approved:
            compiled = compiler(piece, examples)
        approvals.append(bool(approved))
        return compiled

    compiled = divide(compile_unrecorded, module, inputs)
    if all(approvals):
        return _Stepper(compiled, step, captures_to_try(may_draw=not report)).run
    if report:
        report(_UNRECORDED)
    return compiled


@contextmanager
def steps_only(graph: Graph, report: Callable[[str], None]) -> Iterator[None]:
    """If the graph is compiled in this block, its sizes may be dynamic, since the caller keeps to a few values.

    If it is no step, that is reported, and it is not recorded. torch's next replay would overwrite its results, and a
    model may have kept one, as dynamic RoPE does its frequencies. Only work on several ranks is left to torch, which
    keeps their recordings in step.
    """
    if not OWN_GRAPHS.is_on or any(is_collective(node.target) or is_sharded(value(node)) for node in graph.nodes):
        yield
        return
    token = _steps_only.set(report)
    try:
        with recording_left_to_us():
            yield
    finally:
        _steps_only.reset(token)


@contextmanager
def unrecorded() -> Iterator[None]:
    """The steps in this block launch their kernels one by one."""
    token = _replays.set(False)
    try:
        yield
    finally:
        _replays.reset(token)


@contextmanager
def noting_replays(done: stream_capture.CudaGraph | None = None) -> Iterator[list[Replay]]:
    """Lists those in this block. One of the graph `done` is not launched, since the caller has just repeated that."""
    noting, skipping = _noted.set(noted := list[Replay]()), _done.set(done)
    try:
        yield noted
    finally:
        _noted.reset(noting)
        _done.reset(skipping)


def step_of(graph: Graph) -> Step | None:
    """None unless the graph updates resident tensors alone, and copies can stand for its other inputs and outputs."""
    inputs, (output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
    results, tensors = output.args[0], {index: node for index, node in enumerate(inputs) if is_tensor(node)}
    sizes = [index for index, node in enumerate(inputs) if isinstance(value(node), torch.SymInt)]
    if not isinstance(results, tuple | list) or not all(map(is_tensor, results)):
        return None
    if len(tensors) + len(sizes) < len(inputs):
        return None
    resident = [index for index, node in tensors.items() if keeps_its_address(node)]
    known = {symbol for index in sizes for symbol in symbols(value(inputs[index]))}
    if not _steps_only.get():  # A resident tensor's sizes change with its address, and others might in every call.
        known &= {symbol for index in resident for size in tensor(inputs[index]).shape for symbol in symbols(size)}
    devices = {tensor(node).device for node in graph.nodes if is_tensor(node)}
    if len(devices) != 1 or not all(_is_fixed(node, known) for node in graph.nodes):
        return None
    # Ranks must all record a collective or all run it, and here each would go by its own addresses.
    if any(is_collective(node.target) for node in graph.nodes):
        return None
    effects = Effects(graph, frozenset())
    written = [index for index, node in tensors.items() if effects.writers(node)]
    copied = [index for index, node in tensors.items() if index not in resident and node.users]
    moved = [*(inputs[index] for index in copied), *results]
    shared = itertools.chain(itertools.product(results, tensors.values()), itertools.combinations(results, 2))
    if not written or not set(written) <= set(resident) or any(effects.overlap(*pair) for pair in shared):
        return None
    if not all(map(_can_be_copied, moved)):
        return None
    if not _steps_only.get() and sum(elements(node) * dtype(node).itemsize for node in moved) > MOST_COPIED_BYTES:
        return None
    return Step(devices.pop(), resident, written, copied, sizes)


def _is_fixed(node: Node, known: set[Any]) -> bool:
    """Whether the node launches the same work whenever those symbols are the same, and shows all that it writes."""
    if is_opaque(node) or not symbols(value(node)) <= known:
        return False
    if not is_tensor(node):
        return True
    example = tensor(node)
    records_gradients = example.requires_grad and example.grad_fn is not None
    if not is_plain(example) or records_gradients:
        return False
    return all(symbols(size) <= known for size in (*example.shape, *example.stride()))


def _can_be_copied(node: Node) -> bool:
    example = tensor(node)
    steps = zip(example.shape, example.stride(), strict=True)
    return not any(hint(size) > 1 and hint(stride) == 0 for size, stride in steps) and not example.requires_grad


class _Stepper:
    """The recordings share their input buffers and their memory, so calls take turns, on the host and on the GPU."""

    def __init__(self, compiled: Callable[..., Any], step: Step, captures: list[stream_capture.Capture]) -> None:
        self._compiled, self._step = compiled, step
        self._turn = threading.Lock()
        self._stream = torch.cuda.current_stream(step.device)
        self._resident, self._written, self._sizes = map(_getter, (step.resident, step.written, step.sizes))
        self._buffers: dict[int, Tensor] = {}
        self._latest_sizes: Sequence[int] | None = None
        self._recordings = Recordings(step.device, captures)

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        if not _replays.get():
            return self._compiled(*inputs)
        sizes, resident, written = self._sizes(inputs), self._resident(inputs), self._written(inputs)
        with self._turn:
            self._follow_the_last_call()
            if sizes != self._latest_sizes:
                self._resize(inputs)
                self._latest_sizes = sizes
            for index, buffer in self._buffers.items():
                buffer.copy_(inputs[index])
            addresses = map(Tensor.data_ptr, (*resident, *self._buffers.values()))
            recording = self._recordings.get((*sizes, *addresses), lambda: self._call(inputs))
            if recording is None:
                return self._call(inputs)
            if recording.graph is not _done.get():
                recording.graph.replay()
            torch.autograd.graph.increment_version(written)
            outputs = list(map(_copy_of, recording.outputs))
            if (noted := _noted.get()) is not None:
                repeat = functools.partial(self._repeat, recording, list(self._buffers.values()), written)
                noted.append(Replay(recording.graph, resident, [inputs[at] for at in self._buffers], outputs, repeat))
            return outputs

    def _repeat(
        self, recording: Recording, buffers: Sequence[Tensor], written: Sequence[Tensor], *values: Tensor
    ) -> Sequence[Tensor]:
        with self._turn:
            self._follow_the_last_call()
            for buffer, given in zip(buffers, values, strict=True):
                buffer.copy_(given)
            recording.graph.replay()
        torch.autograd.graph.increment_version(written)
        return recording.outputs

    def _follow_the_last_call(self) -> None:
        if current_stream_handle(self._step.device.index) != self._stream.cuda_stream:
            earlier, self._stream = self._stream, torch.cuda.current_stream(self._step.device)
            self._stream.wait_stream(earlier)

    def _resize(self, inputs: Sequence[Any]) -> None:
        self._recordings.free_outputs()
        with torch.inference_mode(False):
            for index in self._step.copied:
                old, given = self._buffers.get(index), inputs[index]
                if old is None or (old.shape, old.stride()) != (given.shape, given.stride()):
                    self._buffers[index] = _twin_of(given)

    def _call(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._compiled(*(self._buffers.get(index, given) for index, given in enumerate(inputs)))


def _twin_of(original: Tensor) -> Tensor:
    return original.new_empty_strided(original.shape, original.stride())


def _copy_of(output: Tensor) -> Tensor:
    """`clone` is one call fewer, but closes the gaps between rows."""
    return output.clone() if output.is_contiguous() else _twin_of(output).copy_(output)


def _getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: [inputs[position] for position in positions]
