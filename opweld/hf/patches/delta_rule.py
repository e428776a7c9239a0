"""Stands in for transformers' gated delta rule, so that the backend gets one op and not a loop over chunks.

Eager calls and other backends run transformers' own function.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.backends import mkldnn

from opweld.custom_ops.runtime.features import Untested
from opweld.fake_impls.delta import MAX_KEY_CHANNELS
from opweld.graph_passes import capture
from opweld.hf import delta_nets

_TOKENS = ("query", "key", "value", "g", "beta")
_SETTINGS = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
_PARAMETERS = {
    "torch_chunk_gated_delta_rule": (*_TOKENS, "chunk_size", *_SETTINGS),
    "torch_recurrent_gated_delta_rule": (*_TOKENS, *_SETTINGS),
}
_CONVOLUTION = "causal_conv1d_fn"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_CHUNK = 64


@dataclass(frozen=True)
class _Original:
    """transformers' decorator chooses between `torch_code` and flash-linear-attention, which gives `function`."""

    function: Callable[..., Any]
    torch_code: Callable[..., Any]
    runs_fla: bool
    parameters: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], parameters: tuple[str, ...]) -> "_Original":
        choice = _enclosed(function)
        torch_code, runs_fla = choice.get("torch_function", function), choice.get("is_new_implementation", False)
        # The stand-in would misread a parameter that is renamed or moved, and pass over a new one.
        code = torch_code.forward if isinstance(torch_code, torch.nn.Module) else torch_code
        every = inspect.signature(code).parameters.values()
        names = tuple(each.name for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        if names != parameters[: len(names)]:
            raise Untested(f"the gated delta rule there takes {', '.join(names)}, which opweld does not know")
        return cls(function, torch_code, runs_fla, parameters)


_originals: dict[str, _Original] = {}


def stand_in(module: ModuleType) -> None:
    """Replaces the rule's functions in a modeling module that has them. If it raises, none is replaced."""
    found = {name: function for name in _PARAMETERS if callable(function := vars(module).get(name))}
    originals = {name: _Original.of(_unwrapped(function), _PARAMETERS[name]) for name, function in found.items()}
    for name in found:
        path, parameters = f"{module.__name__}.{name}", _PARAMETERS[name]
        _originals[path] = originals[name]
        delta_nets.MODULES.add(module.__name__)
        _replace(module, name, functools.partial(_stand_in_for, path), parameters)
    if found and _CONVOLUTION in vars(module):
        _replace(module, _CONVOLUTION, _convolution_stand_in, ("hidden_states",))


def _replace(module: ModuleType, name: str, stand_in_for: Callable[..., Any], parameters: tuple[str, ...]) -> None:
    function = vars(module)[name]
    if isinstance(function, torch.nn.Module):
        # The `kernels` package gives the function a class of its own, which unpickling finds by this name.
        type(function).forward = stand_in_for(type(function).forward, ("self", *parameters))
    else:
        setattr(module, name, stand_in_for(function, parameters))


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(function, torch.nn.Module):
        return function
    return _enclosed(type(function).forward).get("func", function)


def _enclosed(function: object) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def _stand_in_for(path: str, function: Callable[..., Any], parameters: tuple[str, ...]) -> Callable[..., Any]:
    @functools.wraps(function)
    def rule(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        tokens = [given[name] for name in _TOKENS]
        state, wants_state = given.get("initial_state"), given.get("output_final_state", False)
        normalizes, cu_seqlens = given.get("use_qk_l2norm_in_kernel", False), given.get("cu_seqlens")
        if state is not None and not isinstance(state, Tensor):  # a cache that runs the rule itself
            return state.attend(*tokens, normalizes)
        packed = cu_seqlens is not None or given.get("seq_idx") is not None
        if not torch.compiler.is_dynamo_compiling() or not _captures(path, tokens[0].device, _misfit(*tokens), packed):
            return function(*args, **kwargs)
        out, state = torch.ops.opweld.chunk_gated_delta_rule(
            *tokens, None, state, wants_state, normalizes, cu_seqlens if _packs(path, tokens[0].device) else None
        )
        return out, state if wants_state else None

    return rule


def _convolution_stand_in(function: Callable[..., Any], parameters: tuple[str, ...]) -> Callable[..., Any]:
    place = len(parameters) - 1

    @functools.wraps(function)
    def convolution(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place and not isinstance(args[place], Tensor):  # from a cache that runs it itself
            return args[place](*args[place + 1 :], **kwargs)
        return function(*args, **kwargs)

    return convolution


def _misfit(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> str | None:
    if any(type(operand) not in (Tensor, torch.nn.Parameter) for operand in (query, key, value, g, beta)):
        return "it works on a tensor subclass"
    if not query.dtype == key.dtype == value.dtype:
        return "its query, key and value differ in dtype"
    if query.dtype not in _DTYPES:
        return f"there is no {query.dtype} kernel"
    return "its keys have too many channels for the kernel" if key.shape[-1] > MAX_KEY_CHANNELS else None


@torch.compiler.assume_constant_result
def _packs(path: str, device: torch.device) -> bool:
    """Only flash-linear-attention keeps packed sequences apart, and it does not run on a CPU."""
    return _originals[path].runs_fla and device.type != "cpu"


@torch.compiler.assume_constant_result
def _captures(path: str, device: torch.device, misfit: str | None, packed: bool) -> bool:
    original = _originals[path]

    def obstacle() -> str | None:
        if not _computes_the_rule(original.torch_code, original.parameters):
            return "the model's function does not compute the gated delta rule"
        # Without flash-linear-attention, older releases run packed sequences together and newer ones raise.
        if packed and not _packs(path, device) and not _computes_the_rule(original.function, original.parameters, True):
            return "the model's function does not take packed sequences"
        return misfit

    return capture.captures("gated_delta", capture.source_of(original.torch_code), device, obstacle)


@functools.cache
def _computes_the_rule(function: Callable[..., Any], parameters: tuple[str, ...], packed: bool = False) -> bool:
    """Tries the function on two chunks. With `packed`, it is also given boundaries, which it must ignore."""
    length, generator = _CHUNK + 3, torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    query, key, value = (draw(1, length, 2, channels) - 0.5 for channels in (4, 4, 6))
    tokens = (query, key, value, draw(1, length, 2) * -0.2, draw(1, length, 2))
    boundaries = {"cu_seqlens": torch.tensor([0, 5, length], device="cpu")} if packed else {}
    for settings in ((None, True, False), (draw(1, 2, 4, 6), True, True)):
        arguments = dict(zip(_TOKENS + _SETTINGS, tokens + settings, strict=True), chunk_size=_CHUNK)
        # oneDNN may multiply in 16 bits, after `torch.set_float32_matmul_precision`.
        with torch.no_grad(), torch.autocast("cpu", enabled=False), mkldnn.flags(enabled=False, allow_tf32=None):
            expected = torch.ops.opweld.recurrent_gated_delta_rule(*tokens, None, *settings)
            try:
                torch.testing.assert_close(
                    function(*(arguments[name] for name in parameters), **boundaries), expected, rtol=1e-4, atol=1e-4
                )
            except (AssertionError, RuntimeError, TypeError, ValueError):
                return False
    return True
