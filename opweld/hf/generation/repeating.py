"""Within one `generate()`, a decode step is replayed without Dynamo's guards, which can take as long as the step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput

from opweld.graph_passes.cudagraphs.stepping import Replay, noting_replays
from opweld.hf.cache import StepCache
from opweld.hf.generation.inputs import Inputs
from opweld.hf.generation.masks import CACHE_ARGUMENT

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate")


def runs_no_callers_code(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Between the steps, where it could change the model."""
    parties = (model, kwargs.get("streamer") or model)
    is_transformers = all(type(party).__module__.startswith("transformers.") for party in parties)
    return is_transformers and len(args) <= 2 and not any(kwargs.get(name) for name in _CALLBACKS)


class Repeater:
    """Takes over once two steps in a row have been one and the same CUDA graph, which shows that they keep no count."""

    def __init__(self) -> None:
        self._outline: list[object] | None = None
        self._graph: object = None
        self._repeat: Callable[[Inputs], Any] | None = None

    def step(self, inputs: Inputs, run: Callable[[], tuple[Inputs, Any, Tensor]]) -> Any:
        """`run` is `run_decode` on these inputs."""
        if (outline := _outline_of(inputs)) != self._outline or outline is None:
            self._outline, self._graph, self._repeat = outline, None, None
        if self._repeat:
            return self._repeat(inputs)
        with noting_replays() as replays:
            given, outputs, witness = run()
        earlier, self._graph = self._graph, replays[0].graph if len(replays) == 1 else None
        if earlier is not None and earlier is self._graph:
            self._repeat = _repetition(replays[0], given, outputs, witness)
        return outputs


def _outline_of(inputs: Inputs) -> list[object] | None:
    """All but the tensors' contents. A cache's tensors move only when it grows."""
    outline: list[object] = []
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            outline += name, value.shape, value.dtype, value.device
        elif isinstance(value, StepCache):
            outline += name, value.capacity
        elif isinstance(value, int | float | str | None):
            outline += name, value
        else:
            return None
    return outline


def _repetition(replay: Replay, given: Inputs, outputs: Any, witness: Tensor) -> Callable[[Inputs], Any] | None:
    """None unless the graph is the whole step: it makes the witness and the logits from the inputs alone."""
    if not isinstance(outputs, ModelOutput) or list(outputs) != ["logits", CACHE_ARGUMENT]:
        return None
    names, results = {id(value): name for name, value in given.items()}, list(map(id, replay.outputs))
    if set(results) != {id(outputs["logits"]), id(witness)} or any(id(each) not in names for each in replay.copied):
        return None
    copied, place = [names[id(each)] for each in replay.copied], results.index(id(outputs["logits"]))
    kind, repeat = type(outputs), replay.repeat

    def step(inputs: Inputs) -> Any:
        logits = repeat(*map(inputs.get, copied))[place].clone()
        return kind(logits=logits, **{CACHE_ARGUMENT: inputs[CACHE_ARGUMENT]})

    return step
