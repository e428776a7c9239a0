"""opweld inside transformers. This file, `hook` and `delta_rule` import without it; the other modules need it."""

from collections.abc import Mapping
from typing import Any, TypeVar

Model = TypeVar("Model")


def accelerate(
    model: Model, cache: str = "16-bit", options: Mapping[str, Any] | None = None, *, loss_only: bool = False
) -> Model:
    """Make `generate()` of a transformers decoder run its prefill and its decode steps fused. Returns the model.

    cache: the format of the KV cache: "16-bit", "int8-group64", "fp8" or "rk8v4".
    options: those of `torch.compile(backend="opweld")`.
    loss_only: compile the calls that pass `labels=` too. They return no logits, so the loss can be fused.
    """
    from opweld.hf.generation import Generation
    from opweld.hf.loss import LossOnly

    Generation(model, cache, options or {}).install()
    if loss_only:
        LossOnly(model, options or {}).install()
    return model
