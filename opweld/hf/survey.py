"""What may have been done to a model since its last call, of the things that Dynamo's guards do not notice.

They miss a module's first hook, a weight that is tied or untied, and new `.data` in a parameter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from opweld.hf.module_internals import SEEING_CHANGES, global_hooks, hooks_of, tensors_of

# These hooks are part of how a model runs, and are written to be compiled.
_TRACEABLE = ("transformers.", "torch.distributed.")


class Survey(NamedTuple):
    key: int
    """Code that was compiled under one key serves no other."""
    obstacle: str | None
    """Why nothing should be compiled."""
    is_observed: bool
    """Whether someone else's code runs in each call of the model, and so would see one call too many."""


def survey(model: nn.Module) -> Survey:
    """A user's hook is not compiled: one that keeps what it sees, or is added anew, would be compiled at each step."""
    if not SEEING_CHANGES.is_on:
        return Survey(0, SEEING_CHANGES.reason, True)
    obstacle = "a hook is registered for all modules" if global_hooks() else None
    is_observed, facts = False, list[Any]()
    first_use: dict[int, int] = {}
    for name, module in model.named_modules():
        if hooks := hooks_of(module):
            is_observed |= not all(_home(hook).startswith("transformers.") for hook in hooks)
            # The model's own hooks run around its `forward`, and so outside what is compiled.
            if name and not all(_home(hook).startswith(_TRACEABLE) for hook in hooks):
                obstacle = obstacle or f"{name} has a hook"
        is_observed |= bool(name) and "forward" in vars(module)
        facts += type(module), len(hooks) * bool(name), module.training
        facts.append(vars(module).get("gradient_checkpointing"))
        for tensor in tensors_of(module):
            facts += first_use.setdefault(id(tensor), len(first_use)), tensor.shape, tensor.dtype, tensor.device
            facts.append(tensor.is_contiguous())
    return Survey(hash(tuple(facts)), obstacle, is_observed or obstacle is not None)


def _home(hook: Callable[..., Any]) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""
