"""Finds out whether a model can skip its padding, by running it both ways on a small batch."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opweld.hf.encoder.attention import MaskRequest, Unfit
from opweld.hf.encoder.finding import TOKEN_MIXERS, layers_of, parameters_of
from opweld.hf.encoder.layers import PackedCall, run_layer
from opweld.hf.encoder.packing import Packing
from opweld.hf.encoder.twin_internals import TWINS, for_probing, is_recorder, with_attention
from opweld.hf.module_internals import hooks_of

# A full row, padding on the right and on the left, and holes. No count here is a usual width of a model.
_ROWS = ("1111111111111", "1111100000000", "0000111111111", "1101100111000", "1110000000000", "1111111111100")
_STANDARD_ATTENTION = ("eager", "sdpa", "opweld", "flex_attention", "flash_attention")
# Relative to an output's norm.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_LONGEST_RULE = 1024


@dataclass(frozen=True)
class Plan:
    layers: list[str]
    calls: int
    """Of layers, in one call of the model."""
    width: int
    pools: bool
    """Whether it has an output for each sequence, which may be read from the first position, padded or not."""
    tags: bool
    """Whether it has logits for each token."""
    infers_mask: bool
    """Whether, given no mask, it makes one from the padding token."""


def plan_for(model: Any) -> Plan | str:
    """Or why there is none. The model sees nothing of this, and neither do its hooks."""
    implementation = model.config._attn_implementation or "eager"
    if not TWINS.is_on:
        return str(TWINS.reason)
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    if not implementation.startswith(_STANDARD_ATTENTION):
        return f"its attn_implementation is {implementation!r}"
    if reason := _unfit_part(model):
        return reason
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it lies on several devices"
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            return _probe(model)
    except torch.OutOfMemoryError:
        raise
    except Unfit as reason:
        return str(reason)
    except Exception as error:  # The model's own code, given what it does not expect
        return f"a trial on packed tokens raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _unfit_part(model: Any) -> str | None:
    """What a trial within the layers could miss."""
    layers = tuple(f"{layer}." for layer in layers_of(model))
    for name, module in model.named_modules():
        if not f"{name}.".startswith(layers):
            continue
        if isinstance(module, TOKEN_MIXERS):  # An adapter starts from zeros, and mixes nothing until it is trained.
            return f"{name} is a {type(module).__name__}"
        if not all(map(is_recorder, hooks_of(module))):  # Those of FSDP, for one, know the module and not its twin.
            return f"{name} has a hook"
    return None


def _probe(model: Any) -> Plan:
    real = torch.tensor([[digit == "1" for digit in row] for row in _ROWS], device=model.device)
    vocabulary = min(model.config.vocab_size, 1000)
    tokens = (torch.arange(real.numel(), device=real.device) * 37 % vocabulary).view_as(real)
    if (padding := getattr(model.config, "pad_token_id", None)) is not None and padding >= 0:
        tokens = tokens.where(real, padding)
    # transformers' heads for multiple choice want the choices in a dimension of their own.
    shape = (2, -1, real.shape[1]) if type(model).__name__.endswith("MultipleChoice") else real.shape
    inputs: dict[str, Any] = {"input_ids": tokens.view(shape), "attention_mask": real.long().view(shape)}
    if "return_dict" in parameters_of(model) or not getattr(model.config, "return_dict", True):
        inputs["return_dict"] = True

    twin = for_probing(model, with_attention("sdpa" if model._supports_sdpa else "eager"))
    precision: Any = _InFloat64()
    try:
        with precision:
            twin.forward(**inputs)
    except (RuntimeError, TypeError, ValueError):  # Packed weights, or a device with no float64
        precision = contextlib.nullcontext()
    with precision:
        return _compare(twin, inputs, real)


def _compare(model: Any, inputs: dict[str, Any], real: Tensor) -> Plan:
    layers, with_states = layers_of(model), inputs | {"output_hidden_states": True}
    expected = dict(_tensors(model.forward(**with_states)))
    by_token = {name for name, tensor in expected.items() if tensor.shape[:2] == real.shape}
    pools = by_token != set(expected)
    packing = Packing(real, first_positions(real) if pools else None)

    def check(output: Any) -> None:
        for name, tensor in _tensors(output):
            if not _agree(tensor, expected[name], real if name in by_token else None):
                raise Unfit(f"its {name} would change, as when a layer or a head mixes tokens outside attention")

    widths = []

    def run(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        widths.append(args[0].shape[-1])
        return run_layer(layer, args, kwargs)

    call = PackedCall(packing, run, by_kernel=False)
    check(call(model, layers, with_states))
    if not call.masks:
        raise Unfit("it has no list of layers that take transformers' padding mask")
    for request in call.masks:
        _check_rule(request, real.device)
    check(PackedCall(packing, run_layer, by_kernel=False, packed_for=call.calls)(model, layers, inputs))

    masks = (None, torch.ones_like(inputs["attention_mask"]))
    unmasked, all_real = (model.forward(**inputs | {"attention_mask": mask})[0] for mask in masks)
    tags = any(name.endswith("logits") for name in by_token)
    return Plan(layers, call.calls, max(widths), pools, tags, infers_mask=not _agree(unmasked, all_real, None))


def first_positions(real: Tensor) -> Tensor:
    return torch.arange(real.shape[1], device=real.device) == 0


def _tensors(output: Any) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(output, Mapping):
        raise Unfit(f"it returns a {type(output).__name__}, and not a ModelOutput")
    for name, value in output.items():
        parts = {f"{name}[{i}]": part for i, part in enumerate(value)} if isinstance(value, tuple) else {name: value}
        yield from ((key, part) for key, part in parts.items() if isinstance(part, Tensor))


def _agree(actual: Tensor, expected: Tensor, where: Tensor | None) -> bool:
    if actual.shape != expected.shape:
        return False
    if where is not None:
        actual, expected = actual[where], expected[where]
    tolerance = _TOLERANCES.get(expected.dtype, 0.0)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _check_rule(request: MaskRequest, device: torch.device) -> None:
    """The batch is shorter than most windows, so the mask's own rule is asked about distant tokens."""
    positions = torch.arange(max(2 * (request.window or 0), _LONGEST_RULE), device=device)
    queries, keys = positions[:, None][:: len(positions) // 16], positions
    near = (queries - keys).abs() <= (len(positions) if request.window is None else request.window)
    if not (request.rule(positions[0], positions[0], queries, keys) == near).all():
        raise Unfit("its mask is neither full nor a window about each token")


class _InFloat64(TorchFunctionMode):
    """The rounding of 16 bits would hide a small leak between tokens. Each weight is widened only while it is used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "embedding"):
            result = func(*args, **(kwargs or {}))
        else:
            result = func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    if isinstance(value, torch.dtype):
        return torch.float64 if value in _NARROW else value
    return value.double() if type(value) in (Tensor, torch.nn.Parameter) and value.dtype in _NARROW else value
