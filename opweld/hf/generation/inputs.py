"""A step's call of the model, with the sizes that may vary marked as dynamic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.graph_passes.repeats.sizes import set_few_rows_apart
from opweld.hf.cache import Prompt
from opweld.hf.generation.masks import CACHE_ARGUMENT

Forward = Callable[..., Any]
Inputs = dict[str, Any]

# Those of the batch and of the tokens.
_AXES = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids"), (0, 1)),
    "position_ids": (-2, -1),
    "attention_mask": (0, -2, -1),
}


# Two functions, since Dynamo keeps what it has learnt about shapes by function.
def prefill(forward: Forward, inputs: Inputs, is_unpadded: bool) -> Any:
    cache = inputs[CACHE_ARGUMENT]
    if cache.prompt is not None:
        if cache.prompt.tokens.shape[1] <= cache.prompt.mask.shape[1]:  # This guard tells the backend so.
            pass
        # A delta net cuts its part from the mask's end, and a part that was the whole would get a graph of its own.
        mask = cache.prompt.mask.repeat(1, 2) if cache.is_hybrid else cache.prompt.mask
        inputs = inputs | {"attention_mask": torch.ones_like(mask) if is_unpadded else mask}
    outputs = forward(**inputs)
    cache.tie_sizes(inputs.get("attention_mask"))
    return outputs


def decode(forward: Forward, inputs: Inputs) -> Any:
    set_few_rows_apart(tokens_of(inputs).shape[0])
    outputs = forward(**inputs)
    inputs[CACHE_ARGUMENT].tie_sizes(inputs.get("attention_mask"))
    return outputs


def run_prefill(compiled: Callable[[Forward, Inputs, bool], Any], forward: Forward, inputs: Inputs, pads: bool) -> Any:
    """If it `pads`, the mask is from `masks.for_step`."""
    inputs, cache = marked(inputs, lambda x: x.clone(memory_format=torch.contiguous_format)), inputs[CACHE_ARGUMENT]
    mask = inputs.get("attention_mask")
    if not (pads and isinstance(mask, Tensor) and mask.dim() == 2) or cache.keeps_padding_mask:
        return compiled(forward, inputs, False)
    # The backend is then shown that the mask hides nothing. One row has its own graph anyway, and is seldom padded.
    is_unpadded = len(mask) == 1 and bool(mask.all())
    with cache.reading(Prompt(tokens_of(inputs), mask)):
        return compiled(forward, inputs, is_unpadded)


def marked(inputs: Inputs, copy: Callable[[Tensor], Tensor]) -> Inputs:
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
