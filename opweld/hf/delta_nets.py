"""Which of transformers' models have a recurrence that opweld knows, such as the gated delta rule."""

from collections.abc import Callable

MODULES: dict[str, Callable[[], bool]] = {}
"""The modeling modules with a function that may be one, each with the trial that tells."""


def is_used_by(config: object) -> bool:
    """Whether the models of this configuration, once loaded, have one."""
    packages = tuple(kind.__module__.rpartition(".")[0] + ".modeling_" for kind in type(config).__mro__)
    return any(name.startswith(packages) and has_one() for name, has_one in list(MODULES.items()))
