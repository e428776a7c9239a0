"""A prompt with images, video or sound: the model's own code puts their features in place, and its decoder is the step.

That code reads sizes from tensors' values. Traced, it would fall into pieces that new sizes compile again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.hf.generation.call import Call
from opweld.hf.generation.inputs import TEXT, Forward, Inputs, tokens_of
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.methods import method_wrapped
from opweld.hf.steps import Notices
from opweld.hf.vision.packing import each_tensor
from opweld.hf.vision.towers import Towers, decoder_of

_HIDDEN = "last_hidden_state"


@contextlib.contextmanager
def prepared(
    model: Any, towers: Towers, call: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[None]:
    """For one `generate(*args, **kwargs)`."""
    if not (_has_media(kwargs) or kwargs.get("inputs_embeds") is not None) or decoder_of(model) is None:
        yield
        return
    config = (args[1] if len(args) > 1 else kwargs.get("generation_config")) or model.generation_config
    is_allowed = not kwargs.get("disable_compile", config.disable_compile)
    with contextlib.ExitStack() as stack:
        # Newer releases run the towers before it is settled whether the call is accelerated.
        stack.enter_context(towers.standing_in(model, lambda: call.cache is not None if call.purpose else is_allowed))
        if not call.pads_masks:
            stack.enter_context(method_wrapped(model, "create_masks_for_generate", functools.partial(_masks, call)))
        yield


def step(model: Any, call: Call, forward: Forward, inputs: Inputs, notices: Notices) -> Any:
    """`call.step(forward, inputs)`, or its like on the decoder within the model."""
    is_prompt = not model.config.is_encoder_decoder and tokens_of(inputs).shape[1] > 1
    if not is_prompt or not _has_media(inputs) or (decoder := decoder_of(model)) is None:
        return call.step(forward, inputs)
    keeps = inputs.get("logits_to_keep")
    run = functools.partial(_run_decoder, call, isinstance(keeps, int) and keeps == 1)
    with method_wrapped(decoder, "forward", run):
        outputs = forward(**inputs)
    if not call.has_stepped:
        notices.give("a prompt is not compiled, since the model does not pass its cache to its decoder by keyword")
    return outputs


def _has_media(inputs: Mapping[str, Any]) -> bool:
    """Newer releases pass the towers' outputs in a dict."""

    def holds_tensor(value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return isinstance(value, Tensor) or any(map(holds_tensor, items))

    return any(holds_tensor(value) for name, value in inputs.items() if name not in TEXT and name != "inputs")


def _masks(call: Call, create: Callable[..., Any], **arguments: Any) -> Any:
    """Leaves a prompt's masks to the model's `forward`, as a default cache does.

    Made here, they may not be told which tokens are an image's. Gemma 4's would then keep those from seeing each other.
    """
    is_prompt = call.runs_on(arguments.get(CACHE_ARGUMENT)) and arguments["inputs_embeds"].shape[1] > 1
    return arguments["attention_mask"] if is_prompt else create(**arguments)


def _run_decoder(call: Call, keeps_last_row: bool, forward: Forward, /, *args: Any, **inputs: Any) -> Any:
    if args or not call.runs_on(inputs.get(CACHE_ARGUMENT)):
        return forward(*args, **inputs)
    grid = tokens_of(inputs).shape[:2]

    def varying(tensor: Tensor) -> Tensor:
        """It has a row for each token, or else for each of the media's features."""
        tensor = tensor.contiguous().detach()
        for axis in range(2 if tensor.shape[:2] == grid else min(tensor.dim(), 1)):
            maybe_mark_dynamic(tensor, axis)
        return tensor

    # Dynamo guards their order.
    inputs = {name: inputs[name] if name in TEXT else each_tensor(inputs[name], varying) for name in sorted(inputs)}
    if not keeps_last_row:
        return call.step(forward, inputs)
    output = call.step(functools.partial(_with_last_row, forward), inputs)
    if isinstance(output, dict) and _HIDDEN in output:
        output[_HIDDEN] = output[_HIDDEN].expand(*grid, -1)
    return output


def _with_last_row(forward: Forward, **inputs: Any) -> Any:
    """The backend then spares the last layer the other rows. No head can mix rows, since a decode step shows it one."""
    output = forward(**inputs)
    if not isinstance(output, dict) or _HIDDEN not in output:
        return output
    last = output[_HIDDEN][:, -1:].clone(memory_format=torch.contiguous_format)  # A view would keep all rows alive.
    return type(output)(**dict(output.items()) | {_HIDDEN: last})
