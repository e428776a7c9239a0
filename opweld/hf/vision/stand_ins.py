"""Stands in for the methods of vision-language models that read a size from a tensor's values.

Each such read breaks the graph, and what follows is compiled again for other images. Eager calls and other backends run
the methods themselves.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opweld.graph_passes import capture
from opweld.graph_passes.compat.backend_internals import tracing_compiler
from opweld.graph_passes.compat.torch_internals import assert_on_device
from opweld.hf.vision import attention
from opweld.hf.vision.attention import Unfit

Method = Callable[..., Any]

_INTERFACES, _DEEPSTACK, _MARK = "ALL_ATTENTION_FUNCTIONS", "_deepstack_process", "_opweld_stands_in"
# Those of a packed text, which the model hands down to every layer. SDPA ignores them, and here they would clash.
_TEXT_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

log = logging.getLogger("opweld")

# Dynamo passes only constants to a function whose result is constant, so a method goes by a name. Under
# `dynamic=True` a number would be symbolic.
_methods: dict[str, Method] = {}


def stand_in(module: ModuleType) -> None:
    """Wraps such methods of the layers that a modeling module defines."""
    for layer in list(vars(module).values()):
        if not (isinstance(layer, type) and issubclass(layer, nn.Module) and layer.__module__ == module.__name__):
            continue
        if _loops_unless_flash(vars(layer).get("forward")):
            vars(module)[_INTERFACES].register(attention.NAME, attention.attend)
            _replace(layer, "forward", _varlen_stand_in)
        if inspect.isfunction(vars(layer).get(_DEEPSTACK)):
            _replace(layer, _DEEPSTACK, _deepstack_stand_in)


def _replace(layer: type, name: str, stand_in_for: Callable[[Method, str], Method]) -> None:
    if not hasattr(method := vars(layer)[name], _MARK):
        _methods[path := f"{layer.__module__}.{layer.__qualname__}.{name}:{len(_methods)}"] = method
        wrapper = functools.wraps(method)(stand_in_for(method, path))
        setattr(wrapper, _MARK, True)
        setattr(layer, name, wrapper)


def _loops_unless_flash(forward: object) -> bool:
    """Whether it hands its `cu_seqlens` to a flash implementation, and calls any other once for each sequence."""
    if not inspect.isfunction(forward):
        return False
    code = forward.__code__
    takes_boundaries = "cu_seqlens" in code.co_varnames[: code.co_argcount]
    return takes_boundaries and {"is_flash_attention_requested", _INTERFACES} <= set(code.co_names)


class _Overlay:
    """An object with one attribute changed. The object itself stays as other threads and later calls expect it."""

    def __init__(self, beneath: Any, name: str, value: Any) -> None:
        self._beneath = beneath
        setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)


def _varlen_stand_in(forward: Method, path: str) -> Method:
    """The layer's own code runs, down the branch that it has for flash attention."""
    parameters = forward.__code__.co_varnames[1 : forward.__code__.co_argcount]

    def varlen_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and capture.is_for_us()):
            return forward(self, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False))
        given |= {name: value for name, value in kwargs.items() if name not in _TEXT_BOUNDARIES}
        hidden, config = given[parameters[0]], self.config
        misfit = None
        if config._attn_implementation not in attention.REPLACES:
            misfit = f"attn_implementation is {config._attn_implementation!r}"
        elif given.get("output_attentions", config.output_attentions):
            misfit = "its weights are asked for"
        if _captures(path, hidden.device, attention.working_dtype(hidden), misfit):
            given["max_seqlen"] = 0  # The op needs none, and the layer would wait for the device to find it.
            layer = _Overlay(self, "config", _Overlay(config, "_attn_implementation", attention.NAME))
            try:
                return forward(layer, **given)
            except Unfit as unfit:
                _captures(path, hidden.device, attention.working_dtype(hidden), unfit.args[0])
        return forward(self, *args, **kwargs)

    return varlen_forward


@torch.compiler.assume_constant_result
def _captures(path: str, device: torch.device, dtype: torch.dtype, misfit: str | None) -> bool:
    compiler: Any
    compiler, arguments = tracing_compiler()
    options = compiler.rewrite_options(arguments.get("mode"), arguments.get("options"))
    reason = misfit or attention.reason_against(options, device, dtype)
    return capture.captures(attention.KIND, capture.source_of(_methods[path]), device, lambda: reason)


def _deepstack_stand_in(method: Method, path: str) -> Method:
    def deepstack(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and capture.is_for_us() and len(args) == 3 and not kwargs:
            hidden, mask, rows = args
            fits = mask.dtype == torch.bool and (hidden.dim(), mask.dim(), rows.dim()) == (3, 2, 2)
            if fits and _adds_rows(path):
                return add_rows(hidden, mask, rows)
        return method(self, *args, **kwargs)

    return deepstack


def add_rows(hidden: Tensor, mask: Tensor, rows: Tensor) -> Tensor:
    """`hidden[mask] += rows` on a copy, with no tensor whose size depends on the mask's values."""
    mask, rows = mask.to(hidden.device), rows.to(hidden.device, hidden.dtype)
    assert_on_device(mask.sum() == rows.size(0), "opweld: the mask must mark one token for each row of features")
    places = mask.flatten().cumsum(0).clamp(max=rows.size(0)).view(mask.shape)
    return torch.where(mask[..., None], hidden + F.pad(rows, (0, 0, 1, 0))[places], hidden)


@torch.compiler.assume_constant_result
def _adds_rows(path: str) -> bool:
    """Tries the method with no model, so that one which reads anything of the model's fails."""
    generator = torch.Generator().manual_seed(0)
    hidden, rows = (torch.rand(shape, generator=generator, device="cpu") for shape in ((2, 3, 5), (3, 5)))
    mask, given = torch.tensor([[False, True, True], [True, False, False]], device="cpu"), hidden.clone()
    try:
        return torch.equal(_methods[path](None, given, mask, rows), add_rows(hidden, mask, rows)) and given.equal(
            hidden
        )
    except Exception:  # Any method of that name is tried, and may raise anything.
        log.debug("%s does not add rows under a mask", _methods[path].__qualname__, exc_info=True)
        return False
