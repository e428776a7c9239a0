"""A modeling module's functions, beneath the wrappers of transformers and of the `kernels` package."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

Code = Callable[..., Any]

_MARK = "_opweld_stands_in"


@dataclass(frozen=True)
class Function:
    """transformers' decorator chooses between `torch_code` and a package of kernels, which gives `chosen`."""

    module: ModuleType
    name: str
    chosen: Code
    torch_code: Code
    runs_package: bool
    parameters: tuple[str, ...]
    defaults: dict[str, Any]

    @property
    def reads_other_keywords(self) -> bool:
        """Most take `**kwargs` only to drop them."""
        code = inspect.unwrap(self.torch_code)
        others = inspect.getfullargspec(code).varkw
        used = (
            step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code)
        )
        return others is not None and any(others in names for names in used)

    def replace(self, stand_in_for: Callable[[Code, int], Code]) -> None:
        """`stand_in_for` gets the code to wrap, and the number of arguments that come before the function's own."""
        held = vars(self.module)[self.name]
        # The `kernels` package gives the function a class of its own, which unpickling finds by this name.
        is_layer = isinstance(held, torch.nn.Module)
        owner, name = (type(held), "forward") if is_layer else (self.module, self.name)
        stand_in = stand_in_for(getattr(owner, name), int(is_layer))
        setattr(stand_in, _MARK, True)
        setattr(owner, name, stand_in)


def functions_of(module: ModuleType) -> Iterator[Function]:
    """Those that name their positional parameters, and have no stand-in yet."""
    for name, held in list(vars(module).items()):
        is_layer = isinstance(held, torch.nn.Module)
        outermost = type(held).forward if is_layer else held
        if not inspect.isfunction(outermost) or hasattr(outermost, _MARK):
            continue
        chosen = _enclosed(outermost).get("func") if is_layer else outermost
        choice = _enclosed(chosen)
        torch_code = choice.get("torch_function", chosen)
        if chosen is None or not inspect.isfunction(torch_code):
            continue
        every = [each for each in inspect.signature(torch_code).parameters.values() if each.kind != each.VAR_KEYWORD]
        if all(each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in every):
            defaults = {each.name: each.default for each in every if each.default is not each.empty}
            runs_package = choice.get("is_new_implementation", False)
            yield Function(module, name, chosen, torch_code, runs_package, tuple(x.name for x in every), defaults)


def _enclosed(function: object) -> dict[str, Any]:
    found = {}
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                found[name] = cell.cell_contents
    return found
