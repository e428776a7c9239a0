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

    The first call compiles, and decode steps are then replayed from one CUDA graph. The loop stays transformers' own,
    so sampling, beam search, left padding, streamers and stopping criteria work as before. Calling the model itself is
    unchanged, unless `loss_only` is set.

    Args:
        model: A decoder that transformers can compile with a static cache, or a module that wraps one, such as PEFT's.
            It is changed in place, until `restore`. Each layer must be full or sliding-window attention or a gated
            delta net, and the attention "sdpa", "eager" or "opweld". DeepSeek-V4 is taken too.
        cache: The KV cache's format: "16-bit", "int8-group64", "fp8" or "rk8v4". A quantised one needs causal attention
            through transformers' attention interface, with heads of 64, 128 or 256, and sets
            `attn_implementation="opweld"`. DeepSeek-V4 takes only "16-bit".
        options: Those of `torch.compile(backend="opweld")`. `{"triton.cudagraphs": False}` decodes without a CUDA
            graph.
        loss_only: Also compiles the calls that pass `labels=` by keyword. One that needs a gradient leaves `logits` out
            of its output, so that the output layer can be fused with the loss.

    Raises:
        ValueError: For any other model, which is left as it was.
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
