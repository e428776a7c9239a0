"""What a function adds to its op: a signature in place of `(*args, **kwargs)`, and the casts of autocast."""

import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from opweld import custom_ops  # noqa: F401  (registers the ops)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def wrap_op(definition: Callable[Parameters, Result], name: str | None = None) -> Callable[Parameters, Result]:
    """`opweld.<name>`, with the signature and docstring of `definition`, from which the op has its schema."""
    name = name or definition.__name__
    overload = getattr(torch.ops.opweld, name).default

    def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return overload(*args, **kwargs)

    # Dynamo limits recompilations by code object, so each op needs its own.
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    function.__module__, function.__name__, function.__qualname__ = "opweld", name, name
    # Not `functools.wraps`: whatever unwrapped the function would call a fake, whose outputs are unwritten.
    function.__doc__, function.__annotations__ = definition.__doc__, definition.__annotations__
    vars(function)["__signature__"] = inspect.signature(definition)
    return function


def autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    lowered = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if lowered else tensor
