"""opweld inside transformers. This file and `hook` import without it; the other modules need it."""

from collections.abc import Mapping
from typing import Any, TypeVar

Model = TypeVar("Model")


def accelerate(model: Model, cache: str = "16-bit", options: Mapping[str, Any] | None = None) -> Model:
    """Make `generate()` of a transformers decoder run its prefill and its decode steps fused. Returns the model.

    cache: the format of the KV cache: "16-bit", "int8-group64", "fp8" or "rk8v4".
    options: those of `torch.compile(backend="opweld")`.
    """
    from opweld.hf.generation import Generation

    Generation(model, cache, options or {}).install()
    return model
