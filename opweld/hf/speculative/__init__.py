"""Speculative decoding. This file and `mtp` import without transformers; the other modules need it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opweld.hf.speculative.loop import Speculator


def speculate(
    model: Any, drafter: Any, drafts: int = 3, cache: str | None = None, options: Mapping[str, Any] | None = None
) -> "Speculator":
    """Pair a transformers decoder with a drafter, for speculative decoding.

    The output is the model's own: the same tokens when greedy, and the same distribution when sampling. Either model
    may be Qwen3.5, dense or MoE, or Qwen3-Next.

    Args:
        model: A decoder that `accelerate` takes.
        drafter: A smaller such decoder with the same tokenizer and vocabulary size, an `MTPHead`, or "ngram", which
            drafts what followed the latest tokens earlier in the prompt or the answer.
        drafts: The tokens drafted in each round, from 1 to 15.
        cache: The format of the model's KV cache, as for `accelerate`. The drafter's is always "16-bit".
        options: Those of `torch.compile(backend="opweld")`.

    Returns:
        An object whose `generate(input_ids, attention_mask=None, *, streamer=None, **settings)` continues prompts that
        are padded on the left. Its result has `sequences`, and the counts `drafted` and `accepted`.

    Raises:
        ValueError: For other hybrids, sparse attention, and models that are not causal, take no `position_ids`, or
            have "dynamic" or "longrope" RoPE.
    """
    from opweld.hf.generation import default_format
    from opweld.hf.speculative.loop import Speculator

    return Speculator(model, drafter, drafts, default_format(model) if cache is None else cache, options or {})
