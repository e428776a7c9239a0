"""The form in which a contender enters an op's benchmark."""

from collections.abc import Callable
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


def as_is(function: Function) -> Entrant:
    return lambda _: function


def under_inductor(function: Function) -> Entrant:
    """Compiled for exactly the workload's shapes."""
    return lambda _: torch.compile(function, dynamic=False)
