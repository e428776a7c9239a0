"""A decode step is replayed from a CUDA graph of our own, directly under Dynamo.

torch's CUDA graphs track which outputs of which graphs are alive, so that training and graph breaks can share memory.
That and AOTAutograd's wrappers keep the host busy for longer than a small model keeps the GPU. A step that updates a
cache has few and small inputs and outputs. Copying those in and out costs less, and leaves nothing to track.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from opweld.custom_ops.runtime.torch_internals import current_stream_handle
from opweld.graph_passes.compat.cuda_graph_internals import OWN_GRAPHS, keeps_its_address, recording_left_to_us
from opweld.graph_passes.compat.torch_internals import Compiler, Symbolic, is_collective, is_plain, is_sharded, symbols
from opweld.graph_passes.cudagraphs import stream_capture
from opweld.graph_passes.cudagraphs.recordings import Recordings, captures_to_try
from opweld.graph_passes.matching.effects import Effects, is_opaque
from opweld.graph_passes.matching.values import is_tensor, tensor, value

DEVICES = ("cuda",)
MOST_COPIED_BYTES = 64 << 20

_steps_only: ContextVar[bool] = ContextVar("steps_only", default=False)


@dataclass(frozen=True)
class Step:
    """The positions of a graph's inputs, by what a replay does about them."""

    device: torch.device
    resident: list[int]
    """Read in place. Each set of their addresses has its own recording."""
    written: list[int]
    copied: list[int]


def compile_as_step(
    compiler: Compiler, divide: Callable[..., Callable[..., Any]], module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Any other graph is left to torch's CUDA graphs.

    `divide(compiler, module, inputs)` may compile the graph in pieces, which torch would record one by one.
    """
    step = step_of(module.graph)
    if step is None or step.device.type not in DEVICES or not OWN_GRAPHS.is_on:
        is_on_cpu = all(tensor(node).is_cpu for node in module.graph.nodes if is_tensor(node))
        return divide(compiler, module, inputs) if is_on_cpu or _steps_only.get() else compiler(module, inputs)
    approvals = []

    def compile_unrecorded(piece: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        with recording_left_to_us() as approved:
            compiled = compiler(piece, examples)
        approvals.append(bool(approved))
        return compiled

    compiled = divide(compile_unrecorded, module, inputs)
    return _Stepper(compiled, step, captures_to_try(may_draw=not _steps_only.get())).run if all(approvals) else compiled


@contextmanager
def steps_only(graph: Graph) -> Iterator[None]:
    """If the graph is compiled in this block and is no step, it is not recorded.

    torch's next replay would overwrite its results, and a model may have kept one, as dynamic RoPE does its
    frequencies. Only work on several ranks is left to torch, which keeps their recordings in step.
    """
    if not OWN_GRAPHS.is_on or any(is_collective(node.target) or is_sharded(value(node)) for node in graph.nodes):
        yield
        return
    token = _steps_only.set(True)
    try:
        with recording_left_to_us():
            yield
    finally:
        _steps_only.reset(token)


def step_of(graph: Graph) -> Step | None:
    """None unless the graph updates resident tensors alone, and copies can stand for its other inputs and outputs."""
    inputs, (output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
    results = output.args[0]
    if not isinstance(results, tuple | list) or not all(map(is_tensor, (*inputs, *results))):
        return None
    devices = {tensor(node).device for node in graph.nodes if is_tensor(node)}
    if len(devices) != 1 or not all(map(_is_fixed, graph.nodes)):
        return None
    # Ranks must all record a collective or all run it, and here each would go by its own addresses.
    if any(is_collective(node.target) for node in graph.nodes):
        return None
    effects = Effects(graph, frozenset())
    resident = [index for index, node in enumerate(inputs) if keeps_its_address(node)]
    written = [index for index, node in enumerate(inputs) if effects.writers(node)]
    copied = [index for index, node in enumerate(inputs) if index not in resident and node.users]
    moved = [*(inputs[index] for index in copied), *results]
    shared = itertools.chain(itertools.product(results, inputs), itertools.combinations(results, 2))
    if not written or not set(written) <= set(resident) or any(effects.overlap(*pair) for pair in shared):
        return None
    if not all(map(_can_be_copied, moved)):
        return None
    if sum(tensor(node).nbytes for node in moved) > MOST_COPIED_BYTES and not _steps_only.get():
        return None
    return Step(devices.pop(), resident, written, copied)


def _is_fixed(node: Node) -> bool:
    """Whether the node launches the same work in every call, and the graph shows all that it writes."""
    if is_opaque(node) or isinstance(value(node), Symbolic):
        return False
    if not is_tensor(node):
        return True
    example = tensor(node)
    records_gradients = example.requires_grad and example.grad_fn is not None
    return is_plain(example) and not records_gradients and not any(map(symbols, (*example.shape, *example.stride())))


def _can_be_copied(node: Node) -> bool:
    example = tensor(node)
    is_broadcast = any(size > 1 and stride == 0 for size, stride in zip(example.shape, example.stride(), strict=True))
    return not is_broadcast and not example.requires_grad


class _Stepper:
    """The recordings share their input buffers and their memory, so calls take turns, on the host and on the GPU."""

    def __init__(self, compiled: Callable[..., Any], step: Step, captures: list[stream_capture.Capture]) -> None:
        self._compiled, self._step = compiled, step
        self._turn = threading.Lock()
        self._stream = torch.cuda.current_stream(step.device)
        self._resident, self._written = _getter(step.resident), _getter(step.written)
        self._buffers: dict[int, Tensor] = {}
        self._recordings = Recordings(step.device, captures)

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        step = self._step
        addresses = tuple(map(Tensor.data_ptr, self._resident(inputs)))
        with self._turn:
            if current_stream_handle(step.device.index) != self._stream.cuda_stream:
                earlier, self._stream = self._stream, torch.cuda.current_stream(step.device)
                self._stream.wait_stream(earlier)
            if not self._buffers:
                with torch.inference_mode(False):
                    self._buffers = {index: _twin_of(inputs[index]) for index in step.copied}
            for index, buffer in self._buffers.items():
                buffer.copy_(inputs[index])
            recording = self._recordings.get(addresses, lambda: self._call(inputs))
            if recording is None:
                return self._call(inputs)
            recording.graph.replay()
            torch.autograd.graph.increment_version(self._written(inputs))
            return list(map(_copy_of, recording.outputs))

    def _call(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._compiled(*(self._buffers.get(index, given) for index, given in enumerate(inputs)))


def _twin_of(original: Tensor) -> Tensor:
    return original.new_empty_strided(original.shape, original.stride())


def _copy_of(output: Tensor) -> Tensor:
    """`clone` is one call fewer, but closes the gaps between rows."""
    return output.clone() if output.is_contiguous() else _twin_of(output).copy_(output)


def _getter(positions: Sequence[int]) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    first, *others = positions
    return operator.itemgetter(first, *others) if others else operator.itemgetter(slice(first, first + 1))
