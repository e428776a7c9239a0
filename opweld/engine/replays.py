"""A runner's recorded steps, which it repeats without Dynamo's guards. Those can take as long as the step."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from opweld.engine.batch import Batch
from opweld.graph_passes.cudagraphs.stepping import Replay, noting_replays
from opweld.graph_passes.cudagraphs.stream_capture import CudaGraph


class _Known(NamedTuple):
    graph: CudaGraph
    repeat: Callable[[], object]
    resident: list["weakref.ref[Tensor]"]
    """Weak, so that weights which the model has let go are freed."""
    places: list[tuple[int, int] | None]


class Replays:
    def __init__(self, forward: Callable[[], None], batch: Batch) -> None:
        self._forward, self._batch = forward, batch
        self._known: dict[Hashable, _Known] = {}
        self.trusted: set[Hashable] = set()
        """The buckets whose guards have passed since the model could last change."""

    def presume(self, bucket: Hashable) -> CudaGraph | None:
        """Replays the bucket as it last was, if all that it reads is still there. It may be the wrong step by now."""
        known = self._known.get(bucket)
        if known is None or known.places != _places([tensor() for tensor in known.resident]):
            return None
        known.repeat()
        return known.graph

    def run(self, bucket: Hashable, presumed: CudaGraph | None = None) -> None:
        """If the guards lead to the graph that was `presumed`, it is not replayed again."""
        if bucket in self.trusted:
            self._known[bucket].repeat()
            return
        with noting_replays(presumed) as replays:
            self._forward()
        if len(replays) == 1 and self._is_whole_step(replay := replays[0]):
            self.trusted.add(bucket)
            if (known := self._known.get(bucket)) is None or known.graph is not replay.graph:
                resident = [weakref.ref(tensor) for tensor in replay.resident]
                self._known[bucket] = _Known(replay.graph, replay.repeat, resident, _places(replay.resident))

    def _is_whole_step(self, replay: Replay) -> bool:
        """A step reads the one tensor first and writes the other last, so no graph break lies in a graph with both."""
        has_both_ends = {id(self._batch.sampled), id(self._batch.logits)} <= set(map(id, replay.resident))
        return has_both_ends and not (replay.copied or replay.outputs)


def _places(tensors: Sequence[Tensor | None]) -> list[tuple[int, int] | None]:
    return [None if tensor is None else (tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
