"""opweld inside transformers. What `import opweld` reaches here imports without it; the rest needs it."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model")

log = logging.getLogger("opweld")


def accelerate(
    model: Model, cache: str = "16-bit", options: Mapping[str, Any] | None = None, *, loss_only: bool = False
) -> Model:
    """Make `generate()` of a transformers decoder run its prefill and its decode steps fused. Returns the model.

    model: the decoder, or a module that wraps one, such as PEFT's. It is changed in place, until `restore`.
    cache: the format of the KV cache: "16-bit", "int8-group64", "fp8" or "rk8v4".
    options: those of `torch.compile(backend="opweld")`.
    loss_only: compile the calls that pass `labels=` too. Those that train return no logits, so the loss can be fused.
    """
    from opweld.hf.generation import Generation
    from opweld.hf.loss import LossOnly

    decoder = _decoder_in(model)
    generation = Generation(decoder, cache, options or {})
    generation.try_the_cache()
    if (earlier := vars(decoder).get("_opweld_generation")) and generation.implementation:
        generation.implementation, earlier.implementation = earlier.implementation or generation.implementation, None
    _uninstall(decoder)
    generation.install()
    if loss_only:
        LossOnly(decoder, options or {}).install()
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and free the cache that the model kept for its next call. Returns the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"opweld.restore needs a module, got {type(model).__name__}")
    if not [module for module in model.modules() if _uninstall(module)]:
        log.warning("opweld.restore: this %s is not accelerated, and stays as it is", type(model).__name__)
    return model


def _uninstall(module: nn.Module) -> bool:
    installed = [vars(module)[name] for name in ("_opweld_loss", "_opweld_generation") if name in vars(module)]
    for stand_in in installed:
        stand_in.uninstall()
    return bool(installed)


def _decoder_in(model: Any) -> Any:
    """A wrapper passes `generate()` on to the model within it, whose methods are the ones to stand in for."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"opweld.accelerate needs a transformers model, got {type(model).__name__}")
    found = _generating(model)
    if len(found) > 1:
        raise ValueError(f"opweld.accelerate: {type(model).__name__} holds {len(found)} models: accelerate each one")
    return found.pop() if found else model


def _generating(module: nn.Module) -> set[nn.Module]:
    from transformers import GenerationMixin

    return {module} if isinstance(module, GenerationMixin) else set().union(*map(_generating, module.children()))
