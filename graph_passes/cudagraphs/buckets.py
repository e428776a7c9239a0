"""A graph of dynamic sizes is replayed from a CUDA graph for each bucket of them, directly under Dynamo.

Its guards are checked before each replay, so a changed model is noticed as it is in any compiled call.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Graph

from opweld.graph_passes.compat.torch_internals import is_plain
from opweld.graph_passes.cudagraphs.recordings import Recordings, captures_to_try
from opweld.graph_passes.matching.values import is_tensor, tensor

DEVICES = ("cuda",)

log = logging.getLogger("opweld")
_replays: ContextVar[bool] = ContextVar("replays", default=False)


@contextmanager
def replaying() -> Iterator[None]:
    """The calls in this block have one of a few sizes, and take turns with those of other threads."""
    token = _replays.set(True)
    try:
        yield
    finally:
        _replays.reset(token)


def by_bucket(graph: Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A graph that only writes to its inputs does the same whenever they have the same sizes and addresses."""
    inputs, (output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
    examples = [tensor(node) for node in inputs if is_tensor(node)]
    devices = {example.device for example in examples}
    if not any(device.type in DEVICES for device in devices):
        return compiled
    if output.all_input_nodes or len(devices) > 1 or not all(map(is_plain, examples)):
        log.warning(
            "opweld cannot record the engine's steps, and launches each kernel by itself: the model breaks its graph,"
            " keeps a result, or holds a tensor subclass or a tensor on another device"
        )
        return compiled
    recordings = Recordings(devices.pop(), captures_to_try(may_draw=False))

    def run(*given: Any) -> Any:
        if _replays.get():
            key = tuple([each.data_ptr() if isinstance(each, torch.Tensor) else each for each in given])
            if recording := recordings.get(key, lambda: compiled(*given)):
                recording.graph.replay()
                return recording.outputs
        return compiled(*given)

    return run
