"""What may have been done to a model since its last call, of the things that Dynamo's guards do not notice.

They miss a module's first hook, a weight that is tied or untied, and new `.data` in a parameter.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from opweld.hf.module_internals import SEEING_CHANGES, global_hooks, hooks_of, inventory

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
    outline, wrapped, tensors = inventory(model)
    is_observed, traced, untraceable = False, [], set()
    for place, module in wrapped.items():
        homes = list(map(_home, hooks_of(module)))
        is_observed |= not all(home.startswith("transformers.") for home in homes)
        if module is not model:  # The model's own hooks run around its `forward`, and so outside what is compiled.
            is_observed |= "forward" in vars(module) and not _is_our_stand_in(module)
            traced += [place] * len(homes)
            if not all(home.startswith(_TRACEABLE) for home in homes):
                untraceable.add(id(module))
    obstacle = "a hook is registered for all modules" if global_hooks() else None
    if untraceable and not obstacle:
        obstacle = next(f"{name} has a hook" for name, module in model.named_modules() if id(module) in untraceable)
    first_uses = map(dict[int, int]().setdefault, map(id, tensors), itertools.count())
    layouts = [(tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) for tensor in tensors]
    key = hash((tuple(outline), tuple(traced), tuple(first_uses), tuple(layouts)))
    return Survey(key, obstacle, is_observed or obstacle is not None)


def _is_our_stand_in(module: nn.Module) -> bool:
    """With no one else's `forward` beneath it."""
    forward = vars(module)["forward"]
    return _home(forward).startswith("opweld.") and getattr(getattr(forward, "__self__", None), "replaced", 0) is None


def _home(hook: Callable[..., Any]) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""
