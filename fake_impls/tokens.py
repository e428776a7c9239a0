"""Drawing the next token."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, INDICES, Checks, absent, accumulator_dtype, empty

MAX_VOCABULARY = 1 << 20
BLOCK_SIZE = 128
"""A draw picks a block of this many consecutive tokens, and then one of them. Another size would draw other tokens."""
TEMPERATURES = (1e-30, 1e30)
"""A temperature beyond these counts as the nearer one, so that it and its reciprocal are finite."""

_SETTINGS = (torch.float32, torch.float64)


def sample_tokens(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    offsets: Tensor,
    counts: Tensor | None,
    slots: Tensor | None,
    penalties: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Choose a token for each row of logits, with that row's own settings and seed.

    The steps are those of transformers' processors, in their order: penalties, temperature, top-k, top-p and min-p.
    Tokens that tie with the last one kept are kept too. A draw depends only on its row's logits, settings, seed and
    offset, whatever shares the batch. A filter that is None is off for all rows, which saves launches.

    Args:
        logits: [B, V], for V up to 2^20. `-inf` rules a token out.
        temperature: float32 [B]. A row with 0 or less takes `torch.argmax` of its penalised logits, and no filter.
        top_k: integers [B]. Off where it is 0 or less, or V or more.
        top_p: float32 [B], of what top-k has left. Off where it is 1 or more.
        min_p: float32 [B]. Off where it is 0 or less.
        seeds: int64 [B].
        offsets: integers [B]: each token's index in its request.
        counts: int32 [slots, V]: twice the times that a token was generated, plus 1 if it is in the prompt. The op
            adds 2 for each token that it chooses.
        slots: integers [B]: each row's own row of `counts`, which no other may share. One that is out of range, such
            as -1, means no penalties and no write.
        penalties: float32 [B, 3]: transformers' repetition penalty, on every token with a count, and then OpenAI's
            frequency and presence penalties, on the generated ones. `(1, 0, 0)` changes nothing.

    Returns:
        `(tokens, logprobs)`, int64 and float32 [B]. A log-probability is that of the distribution which was drawn
        from, and in a greedy row that of the penalised logits. A row that samples, and has a NaN, `+inf` or no finite
        logit, gives -1 and NaN.
    """
    checks = Checks("sample_tokens", logits.device)
    batch, vocabulary = _check_logits(checks, logits)
    for name, setting in (("temperature", temperature), ("top_p", top_p), ("min_p", min_p)):
        checks.tensor(name, setting, _SETTINGS, (batch,))
    for name, integers in (("top_k", top_k), ("offsets", offsets), ("slots", slots)):
        checks.tensor(name, integers, INDICES, (batch,))
    checks.tensor("seeds", seeds, (torch.int64,), (batch,))
    checks.tensor("counts", counts, (torch.int32,), ("slots", vocabulary))
    checks.writable("counts", counts)
    checks.tensor("penalties", penalties, _SETTINGS, (batch, 3))
    for name, companion in (("slots", slots), ("penalties", penalties)):
        if (companion is None) != (counts is None):
            raise checks.refuse(name, None if companion is None else "given", "given just when counts is")
    return empty(logits, (batch,), torch.int64), empty(logits, (batch,), accumulator_dtype(logits))


def warp_logits(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seen: Tensor | None = None,
    first_seen: Tensor | None = None,
    times: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The scores that transformers' repetition penalty and its temperature, top-k, top-p and min-p warpers leave.

    Of the tokens that tie at top-p's cut, it keeps as many as it needs from the highest id down, as a stable sort does.
    A row with a NaN, `+inf` or no finite logit is not filtered. It has no gradients.

    Args:
        logits: [B, V], for V up to 2^20.
        seen: integers [B, L]: the tokens that get the penalty. Any outside [0, V) are passed over.
        first_seen: integers [B]: where each row of `seen` begins, after its padding.
        times: float32 [B, V], drawn by `exponential_()`. With them the result is `exp(scores - maximum) / times`, whose
            argmax is what `torch.multinomial` would have drawn.

    Returns:
        `(scores, is_sound)`. `scores` is float32 [B, V]. `is_sound` is empty without `times`, and otherwise bool [B]:
        whether the row has a distribution to draw from. One that has none is all NaN.
    """
    checks = Checks("warp_logits", logits.device)
    batch, vocabulary = _check_logits(checks, logits)
    for name, divisor in (("temperature", temperature), ("repetition_penalty", repetition_penalty)):
        if isinstance(divisor, int | float) and not divisor > 0:
            raise checks.refuse(name, divisor, "above 0")
    checks.not_negative("top_k", top_k)
    checks.share("top_p", top_p)
    checks.share("min_p", min_p)
    checks.tensor("seen", seen, INDICES, (batch, "tokens"))
    checks.tensor("first_seen", first_seen, INDICES, (batch,))
    checks.tensor("times", times, _SETTINGS, (batch, vocabulary))
    if seen is None and (repetition_penalty != 1 or first_seen is not None):
        raise checks.refuse("seen", None, "given with a repetition_penalty or with first_seen")
    is_sound = absent(logits, torch.bool) if times is None else empty(logits, (batch,), torch.bool)
    return empty(logits, dtype=accumulator_dtype(logits)), is_sound


def _check_logits(checks: Checks, logits: Tensor) -> tuple[int, int]:
    checks.tensor("logits", logits, FLOATS, ("batch", "vocabulary"))
    batch, vocabulary = logits.shape
    checks.between("the vocabulary", vocabulary, 1, MAX_VOCABULARY)
    return batch, vocabulary
