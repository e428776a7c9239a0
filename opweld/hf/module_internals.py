"""The private attributes in which torch keeps a module's hooks, parts and tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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


@contextmanager
def gradient_hooks_set_aside(model: Any) -> Iterator[None]:
    """For calls without gradients. These hooks break a graph, and TRL adds another after every rollout."""
    hooks = vars(model.get_input_embeddings())["_forward_hooks"]
    taken = {key: hooks.pop(key) for key, hook in list(hooks.items()) if _asks_for_gradient(hook)}
    try:
        yield
    finally:
        hooks.update(taken)


def _asks_for_gradient(hook: Callable[..., Any]) -> bool:
    name, home = getattr(hook, "__name__", ""), getattr(hook, "__module__", None) or ""
    return name.startswith("make_inputs_require_grad") and home.startswith(("transformers.", "peft."))


class Inventory(NamedTuple):
    """A module or a tensor that is held twice may be listed twice."""

    outline: list[object]
    """Each module's class, its modes, and where its own tensors end."""
    wrapped: dict[int, nn.Module]
    """The modules that have a hook or a `forward` of their own, by their place in the outline."""
    tensors: list[Tensor]


def inventory(model: nn.Module) -> Inventory:
    """One loop with no Python call in it, since torch's iterators alone would take longer."""
    modules: list[nn.Module | None] = [model]
    outline, wrapped, tensors, parents = list[object](), {}, [], set()
    for module in modules:
        if module is None:
            continue
        own = module.__dict__
        if (
            own["_forward_pre_hooks"]
            or own["_forward_hooks"]
            or own["_backward_pre_hooks"]
            or own["_backward_hooks"]
            or "forward" in own
        ):
            wrapped[len(outline)] = module
        if parameters := own["_parameters"]:
            tensors += parameters.values()
        if buffers := own["_buffers"]:
            tensors += buffers.values()
        outline += type(module), module.training, own.get("gradient_checkpointing"), len(tensors)
        if (children := own["_modules"]) and id(module) not in parents:  # A module may hold its own parent.
            parents.add(id(module))
            modules += children.values()
    return Inventory(outline, wrapped, [tensor for tensor in tensors if tensor is not None])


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
