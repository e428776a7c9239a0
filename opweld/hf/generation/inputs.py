"""A step's call of the model, with the sizes that may vary marked as dynamic."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.graph_passes.repeats.sizes import set_few_rows_apart
from opweld.hf.cache import StepInputs
from opweld.hf.generation.masks import CACHE_ARGUMENT

Forward = Callable[..., Any]
Inputs = dict[str, Any]

# Those of the batch and of the tokens.
_AXES = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids"), (0, 1)),
    "position_ids": (-2, -1),
    "attention_mask": (0, -2, -1),
}
TEXT = frozenset(_AXES)


# Two functions, since Dynamo keeps what it has learnt about shapes by function.
def prefill(forward: Forward, inputs: Inputs, is_unpadded: bool) -> Any:
    cache = inputs[CACHE_ARGUMENT]
    if is_unpadded:
        inputs = inputs | {"attention_mask": torch.ones_like(cache.step.mask)}
    elif cache.step is not None and cache.is_hybrid:
        # A delta net makes the mask's end contiguous. Where it already was, that would be a graph of its own.
        inputs = inputs | {"attention_mask": torch.stack([cache.step.mask] * 2, 2)[..., 0]}
    return forward(**inputs)


def decode(forward: Forward, inputs: Inputs) -> tuple[Any, Tensor]:
    """The empty witness is begun before the model's call and finished after it, so a graph that makes it is whole."""
    set_few_rows_apart(tokens_of(inputs).size(0))
    begun = tokens_of(inputs).new_zeros(0)
    return forward(**inputs), begun + 1


def run_prefill(compiled: Callable[[Forward, Inputs, bool], Any], forward: Forward, inputs: Inputs, pads: bool) -> Any:
    """If it `pads`, the mask is from `masks.for_step`."""
    inputs = _marked(inputs, lambda x: x.clone(memory_format=torch.contiguous_format))
    with _shown_to_the_cache(inputs, pads):
        step = inputs[CACHE_ARGUMENT].step
        # The backend then sees that the mask hides nothing. One row has its own graph anyway, and is seldom padded.
        return compiled(forward, inputs, step is not None and len(step.mask) == 1 and bool(step.mask.all()))


def run_decode(
    compiled: Callable[[Forward, Inputs], tuple[Any, Tensor]], forward: Forward, inputs: Inputs, pads: bool
) -> tuple[Inputs, Any, Tensor]:
    """What `decode` was given, and its results."""
    inputs = _marked(inputs, Tensor.detach)
    with _shown_to_the_cache(inputs, pads):
        return inputs, *compiled(forward, inputs)


def _shown_to_the_cache(inputs: Inputs, pads: bool) -> AbstractContextManager[None]:
    cache, mask = inputs[CACHE_ARGUMENT], inputs.get("attention_mask")
    if pads and isinstance(mask, Tensor) and mask.dim() == 2 and not cache.keeps_padding_mask:
        return cache.reading(StepInputs(tokens_of(inputs), mask))
    return nullcontext()


def _marked(inputs: Inputs, copy: Callable[[Tensor], Tensor]) -> Inputs:
    """The marks go on copies, since they must not stay on the caller's tensors."""

    def mark(given: Any, axes: tuple[int, ...]) -> Any:
        if isinstance(given, dict):
            return {name: mark(each, axes) for name, each in given.items()}
        if isinstance(given, Tensor):
            given = copy(given)
            for axis in axes:
                maybe_mark_dynamic(given, axis % given.dim())
        return given

    return inputs | {name: mark(inputs[name], axes) for name, axes in _AXES.items() if name in inputs}


def tokens_of(inputs: Inputs) -> Tensor:
    return inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
