"""Speculative decoding. This file and `mtp` import without transformers; the other modules need it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opweld.hf.speculative.loop import Speculator


def speculate(
    model: Any, drafter: Any, drafts: int = 3, cache: str = "16-bit", options: Mapping[str, Any] | None = None
) -> "Speculator":
    """Pair a transformers decoder with a drafter. The result's `generate()` checks `drafts` tokens in each step.

    drafter: a smaller decoder with the same vocabulary, or an `MTPHead`.
    cache: the format of the model's KV cache, as for `accelerate`.
    options: those of `torch.compile(backend="opweld")`.
    """
    from opweld.hf.speculative.loop import Speculator

    return Speculator(model, drafter, drafts, cache, options or {})
