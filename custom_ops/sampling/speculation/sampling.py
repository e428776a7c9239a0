"""The sampling rule: a draft stands with probability p / q, and the next token is drawn from max(p - q, 0).

One launch weighs each slice of that surplus. The next draws a slice, and then a token in it. Both judge the drafts for
themselves, which saves a launch. They are one compiled kernel, so that they round alike and cannot disagree.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.sampling.speculation.slices import LARGEST, load_logits, load_summary
from opweld.custom_ops.sampling.speculation.verdict import first_refused, load_drafts, of_row, store_verdict


@triton.jit
def _softmax_terms(
    summary: tl.tuple,
    sequence: tl.tensor,
    row_count: tl.tensor,
    slice_count: tl.tensor,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's peak, and its sum of exp(logit - peak). Rows past the last get finite ones too."""
    peaks, sums = load_summary(summary, sequence, row_count, slice_count, ROWS, SLICES)
    peak = tl.maximum(tl.max(peaks, 1), -LARGEST)
    return peak, tl.maximum(tl.sum(sums * tl.exp(peaks - peak[:, None]), 1), 1.0)


@triton.jit
def _probabilities(
    logits: tl.tuple,
    sequence: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    inside: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    return tl.exp(load_logits(logits, sequence, row, ids, inside) - peak) / total


@triton.jit
def _pick(weights: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The first place where the running sum passes `threshold`. Rounding never picks one without weight."""
    places, possible = tl.arange(0, weights.shape[0]), weights > 0
    last = tl.max(tl.where(possible, places, 0), 0)
    return tl.min(tl.where(possible & (tl.cumsum(weights, 0) > threshold), places, last), 0)


@triton.jit(do_not_specialize=["weighs"])
def sample_drafts(
    tokens: tl.tensor,
    accepted: tl.tensor,
    masses: tl.tensor,
    summary: tl.tuple,
    draft_summary: tl.tuple,
    logits: tl.tuple,
    draft_logits: tl.tuple,
    drafts: tl.tuple,
    uniforms: tl.tuple,
    row_count: tl.tensor,
    vocabulary: tl.tensor,
    weighs: tl.tensor,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`masses` is [batch, 2, SLICES]: each slice's surplus, and its share of p for when there is no surplus at all."""
    slice_count = tl.cdiv(vocabulary, WIDTH)
    sequence = tl.program_id(0) // tl.where(weighs != 0, slice_count, 1)
    masses += sequence.to(tl.int64) * 2 * SLICES
    rows, slices = tl.arange(0, ROWS), tl.arange(0, SLICES)
    gdc_wait_and_launch(USE_GDC)

    proposed = load_drafts(drafts, sequence, row_count, ROWS)
    known = (proposed >= 0) & (proposed < vocabulary)
    chances = tl.load(address_2d(uniforms, sequence, rows), rows < row_count, 0.0)
    peak, total = _softmax_terms(summary, sequence, row_count, slice_count, ROWS, SLICES)
    needed = chances
    if draft_logits is not None:
        draft_peak, draft_total = _softmax_terms(draft_summary, sequence, row_count - 1, slice_count, ROWS, SLICES)
        needed *= _probabilities(draft_logits, sequence, rows, proposed, known, draft_peak, draft_total)
    count = first_refused(known & (needed < _probabilities(logits, sequence, rows, proposed, known, peak, total)))

    part, threshold, has_surplus = tl.program_id(0) % slice_count, 0.0, weighs != 0
    if weighs == 0:
        weights = tl.load(masses + slices, slices < slice_count, 0.0)
        has_surplus = tl.max(weights, 0) > 0
        weights = tl.where(has_surplus, weights, tl.load(masses + SLICES + slices, slices < slice_count, 0.0))
        threshold = of_row(chances, row_count - 1) * tl.sum(weights, 0)
        part = _pick(weights, threshold)
        threshold -= tl.sum(tl.where(slices < part, weights, 0.0), 0)

    ids = part * WIDTH + tl.arange(0, WIDTH)
    p = _probabilities(logits, sequence, count, ids, ids < vocabulary, of_row(peak, count), of_row(total, count))
    if draft_logits is None:
        q = (ids == of_row(proposed, count)).to(tl.float32)
    else:
        drafted = (ids < vocabulary) & (count < row_count - 1)
        q = _probabilities(
            draft_logits, sequence, count, ids, drafted, of_row(draft_peak, count), of_row(draft_total, count)
        )
    surplus = tl.maximum(p - q, 0.0)

    if weighs != 0:
        tl.store(masses + part, tl.sum(surplus, 0))
        tl.store(masses + SLICES + part, tl.sum(p, 0))
    else:
        extra = part * WIDTH + _pick(tl.where(has_surplus, surplus, p), threshold)
        store_verdict(tokens, accepted, sequence, row_count, proposed, count, extra)
