"""The private attributes in which torch keeps a module's hooks, parts and tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from opweld.custom_ops.runtime.features import Feature

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PARTS = ("_modules", "_parameters", "_buffers")

SEEING_CHANGES = Feature(
    "the search for changes to a model",
    "accelerate and speculate compile nothing",
    *(f"torch.nn.modules.module:_global{name}" for name in _HOOKS),
    lambda: [vars(nn.Module())[name] for name in (*_HOOKS, *_PARTS)],
)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for name in _HOOKS for hook in vars(module)[name].values()]


def global_hooks() -> list[Callable[..., Any]]:
    return [hook for name in _HOOKS for hook in getattr(nn.modules.module, f"_global{name}").values()]


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Its own parameters and buffers, in a tenth of the time that the public iterators take."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undoes what the block assigns to the attributes and buffers of the model's modules."""
    tables = [table for module in model.modules() for table in (vars(module), vars(module).get("_buffers", {}))]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            for name in table.keys() - before.keys():
                del table[name]
            table.update({name: value for name, value in before.items() if table.get(name) is not value})
