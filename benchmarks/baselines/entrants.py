"""The form in which a contender enters an op's benchmark."""

import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opweld.custom_ops.runtime.case import Arguments

Function = Callable[..., Any]
"""Takes the op's keywords and returns its outputs, or only the leading ones."""

Entrant = Callable[[Arguments], Function]
"""Given one set of arguments, does the set-up that a user would do only once, untimed."""

Lineup = dict[str, Entrant]
"""Entrants by name. One named `OURS` replaces the plain call of the op."""

OURS = "opweld"


@dataclass(frozen=True)
class OnOwnInputs:
    """An entrant that takes the same data in another form. Every set of arguments is converted beforehand, untimed."""

    convert: Callable[[Arguments], Arguments]
    entrant: Entrant

    def __call__(self, arguments: Arguments) -> Function:
        return self.entrant(arguments)


def as_is(function: Function) -> Entrant:
    return lambda _: function


def under_inductor(function: Function) -> Entrant:
    """Compiled for exactly the workload's shapes."""
    return lambda _: torch.compile(function, dynamic=False)


def first_output(function: Function) -> Function:
    return lambda **arguments: function(**arguments)[0]


def if_installed(name: str, path: str) -> Lineup:
    """Another library's function, as "module:name", that takes the op's keywords. Empty without that library."""
    return {name: lambda _: pkgutil.resolve_name(path)} if importlib.util.find_spec(path.partition(".")[0]) else {}
