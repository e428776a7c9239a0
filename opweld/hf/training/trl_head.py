"""TRL's trainers multiply by the output layer themselves. For an accelerated model, that product becomes ours."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.runtime.features import Feature, Untested
from opweld.functional.losses import row_statistics

_MODULE, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping"),
    *("logit_scale", "outputs", "support_ids", "score_ids", "vocab_size"),
)

_models: "weakref.WeakSet[Any]" = weakref.WeakSet()


def serve(model: Any) -> None:
    """From now on, if TRL has been imported."""
    if _MODULE in sys.modules:
        _models.add(model)
        _stand_in()


def forget(model: Any) -> None:
    _models.discard(model)


@functools.cache
def _stand_in() -> None:
    with Feature("the stand-in for TRL's output layer", "TRL computes its own log-probabilities").attempt():
        original = getattr(sys.modules[_MODULE], _NAME)
        if tuple(inspect.signature(original.forward).parameters) != _PARAMETERS:
            raise Untested(f"this release's {_NAME} takes other arguments")
        apply = staticmethod(functools.partial(_apply, original.apply))
        setattr(sys.modules[_MODULE], _NAME, type(_NAME, (original,), {"apply": apply}))


def _apply(original: Callable[..., Any], *arguments: Any) -> tuple[Tensor | None, ...]:
    call = dict(zip(_PARAMETERS[1:], arguments, strict=False))
    hidden, weight, outputs, temperature = (
        call["hidden"],
        call["weight"],
        call.get("outputs") or (),
        call["temperature"],
    )
    is_ours = any(getattr(model.get_output_embeddings(), "weight", None) is weight for model in _models)
    is_plain = (
        outputs and "log_sum_sq_probs" not in outputs and all(call.get(name) is None for name in _PARAMETERS[-3:])
    )
    if not (is_ours and is_plain and (hidden.dtype == weight.dtype or torch.is_autocast_enabled(hidden.device.type))):
        return original(*arguments)
    scale, softcap = call["logit_scale"] / temperature, (call["final_logit_softcapping"] or 0.0) / temperature
    log_probs, entropy, mean_logits, top = row_statistics(
        hidden, weight, call["targets"], call["bias"], None, scale, softcap
    )
    found = {
        "entropy": entropy,
        "log_sum_sq_probs": None,
        "mean_logits": mean_logits,
        "is_top1": top == call["targets"],
    }
    return log_probs, *(value if name in outputs else None for name, value in found.items()), None
