"""Drawing the next token in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.tokens import BLOCK_SIZE, TEMPERATURES

_WORD = 0xFFFFFFFF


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
    logits = logits.to(accumulator_dtype(logits))
    if counts is not None and slots is not None and penalties is not None and len(counts):
        has_slot = (slots >= 0) & (slots < len(counts))
        slots = slots.long() * has_slot
        logits = penalized(logits, counts[slots] * has_slot[:, None], penalties)
    else:
        counts = None
    samples, top = temperature > 0, logits.amax(1, keepdim=True)
    scores = (logits - top) / temperature.clamp(*TEMPERATURES).where(samples, 1)[:, None]
    kept = _kept(logits, scores.exp(), top_k, top_p, min_p) | ~samples[:, None]
    scores = scores.where(kept, -torch.inf)
    tokens = _draw(scores.exp(), seeds, offsets).where(samples, logits.argmax(1))
    logprobs = scores.log_softmax(1).gather(1, tokens[:, None])[:, 0]
    is_sound = top[:, 0].isfinite()
    tokens = tokens.where(is_sound | ~samples, -1)
    if counts is not None and slots is not None:
        counts.index_put_((slots, tokens.clamp(min=0)), 2 * (has_slot & (tokens >= 0)).int(), accumulate=True)
    return tokens, logprobs.where(is_sound, torch.nan)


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
) -> tuple[Tensor, Tensor | None]:
    scores, (batch, vocabulary) = logits.to(accumulator_dtype(logits)), logits.shape
    if seen is not None:
        counted = (seen >= 0) & (seen < vocabulary)
        if first_seen is not None:
            counted &= torch.arange(seen.shape[1], device=seen.device) >= first_seen[:, None]
        is_seen = scores.new_zeros(batch, vocabulary + 1, dtype=torch.bool)
        is_seen.scatter_(1, seen.long().where(counted, vocabulary), True)
        penalized = torch.where(scores < 0, scores * repetition_penalty, scores / repetition_penalty)
        scores = penalized.where(is_seen[:, :-1], scores)
    scores = scores / temperature
    top = scores.amax(1, keepdim=True)
    k, p, least = (top.new_full((batch,), each, dtype=torch.float64) for each in (min(top_k, vocabulary), top_p, min_p))
    kept = _kept(scores, (scores - top).exp(), k, p, least, splits_ties=True)
    scores = scores.where(kept | ~top.isfinite(), -torch.inf)
    if times is None:
        return scores, None
    return ((scores - top).exp() / times).where(top.isfinite(), torch.nan), top[:, 0].isfinite()


def penalized(logits: Tensor, counts: Tensor, penalties: Tensor) -> Tensor:
    repetition, frequency, presence = penalties.T[..., None]
    times = counts >> 1
    repeated = logits * repetition.where(logits < 0, repetition.reciprocal())
    return torch.where(counts != 0, repeated - (frequency * times + presence).where(times > 0, 0), logits)


def _kept(
    logits: Tensor,
    weights: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    splits_ties: bool = False,
) -> Tensor:
    """`weights` are the probabilities over the largest one."""
    kept = torch.ones_like(logits, dtype=torch.bool)
    if top_k is not None or top_p is not None:
        ascending, order = logits.sort(dim=1, stable=True)
    if top_k is not None:
        dropped = (logits.shape[1] - top_k.long().where(top_k > 0, logits.shape[1])).clamp(min=0)
        kept = logits >= ascending.gather(1, dropped[:, None])
    if top_p is not None:
        tail = (weights * kept).gather(1, order).cumsum(1, dtype=torch.float64)
        # Rounding the target makes 0.9 of ten equal tokens just nine.
        target = top_p.to(weights.dtype)[:, None] * tail[:, -1:].to(weights.dtype)
        dropped = (tail[:, -1:] - tail[:, :-1] >= target).sum(1) * (top_p < 1)
        if splits_ties:
            kept &= order.argsort(1) >= dropped[:, None]
        else:
            kept &= logits >= ascending.gather(1, dropped[:, None])
    if min_p is not None:
        kept &= ~(weights < min_p.clamp(max=1)[:, None])
    return kept


def _draw(weights: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    """A race among the blocks of tokens, and then one within the block that has won."""
    batch, vocabulary = weights.shape
    blocks = F.pad(weights, (0, -vocabulary % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))
    rows, indices, places = (torch.arange(size, device=weights.device) for size in blocks.shape)
    block = _race(blocks.sum(2), seeds, offsets, indices.expand(batch, -1), stream=0)
    first = block * BLOCK_SIZE
    return first + _race(blocks[rows, block], seeds, offsets, first[:, None] + places, stream=1)


def _race(weights: Tensor, seeds: Tensor, offsets: Tensor, entrants: Tensor, stream: int) -> Tensor:
    """Each entrant takes an exponential time at the rate of its weight, so it is first in proportion to that."""
    offsets = offsets.long()[:, None]
    bits = philox(seeds[:, None], (offsets & _WORD, offsets >> 32 & _WORD, entrants, torch.full_like(offsets, stream)))
    times = -torch.log1p(-(bits.to(weights.dtype) + 0.5) * 2**-32)
    return (weights / times).where(weights > 0, -1).argmax(1)


def philox(seeds: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """The first word of Philox4x32-10. Words are held in int64, whose products wrap and so keep all 64 bits."""
    (c0, c1, c2, c3), k0, k1 = counter, seeds & _WORD, seeds >> 32 & _WORD
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (
            (second >> 32 ^ c1 ^ k0) & _WORD,
            second & _WORD,
            (first >> 32 ^ c3 ^ k1) & _WORD,
            first & _WORD,
        )
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0
