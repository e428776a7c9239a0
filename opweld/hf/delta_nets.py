"""Which of transformers' models have the gated delta rule."""

MODULES: set[str] = set()
"""The modeling modules in which it has been found."""


def is_used_by(config: object) -> bool:
    """Whether the models of this configuration, once loaded, have the rule."""
    packages = tuple(kind.__module__.rpartition(".")[0] + ".modeling_" for kind in type(config).__mro__)
    return any(name.startswith(packages) for name in MODULES)
