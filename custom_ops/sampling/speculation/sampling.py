"""Rejection sampling: a draft is accepted with probability p / q, and the next token is drawn from max(p - q, 0).

One launch sums each split of that residual. The next draws a split, and then a token in it. Both verify the drafts for
themselves, which saves a launch. They are one compiled kernel, so that they round alike and cannot disagree.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.sampling.speculation.splits import FLOAT32_MAX, load_logits, load_stats
from opweld.custom_ops.sampling.speculation.verdict import first_rejected, load_drafts, of_row, store_verdict


@triton.jit
def _softmax_stats(
    stats: tl.tuple,
    seq_idx: tl.tensor,
    num_rows: tl.tensor,
    num_splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's maximum, and its sum of exp(logit - maximum). Rows past the last get finite ones too."""
    split_max, split_sum = load_stats(stats, seq_idx, num_rows, num_splits, BLOCK_M, BLOCK_SPLITS)
    row_max = tl.maximum(tl.max(split_max, 1), -FLOAT32_MAX)
    return row_max, tl.maximum(tl.sum(split_sum * tl.exp(split_max - row_max[:, None]), 1), 1.0)


@triton.jit
def _probs(
    logits: tl.tuple,
    seq_idx: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> tl.tensor:
    return tl.exp(load_logits(logits, seq_idx, row, ids, mask) - row_max) / row_sum


@triton.jit
def _inverse_cdf(weights: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The first index where the running sum passes `threshold`. Rounding never picks one without weight."""
    offs, possible = tl.arange(0, weights.shape[0]), weights > 0
    last = tl.max(tl.where(possible, offs, 0), 0)
    return tl.min(tl.where(possible & (tl.cumsum(weights, 0) > threshold), offs, last), 0)


@triton.jit(do_not_specialize=["sums_masses"])
def rejection_sample_random(
    tokens: tl.tensor,
    accepted: tl.tensor,
    masses: tl.tensor,
    stats: tl.tuple,
    draft_stats: tl.tuple,
    logits: tl.tuple,
    draft_logits: tl.tuple,
    drafts: tl.tuple,
    uniforms: tl.tuple,
    num_rows: tl.tensor,
    vocab_size: tl.tensor,
    sums_masses: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`masses` is [batch, 2, BLOCK_SPLITS]: each split's sum of the residual, and of p for when that is all zero."""
    num_splits = tl.cdiv(vocab_size, BLOCK_V)
    seq_idx = tl.program_id(0) // tl.where(sums_masses != 0, num_splits, 1)
    masses += seq_idx.to(tl.int64) * 2 * BLOCK_SPLITS
    offs_m, offs_split = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_SPLITS)
    gdc_wait_and_launch(USE_GDC)

    draft_ids = load_drafts(drafts, seq_idx, num_rows, BLOCK_M)
    in_vocab = (draft_ids >= 0) & (draft_ids < vocab_size)
    u = tl.load(address_2d(uniforms, seq_idx, offs_m), offs_m < num_rows, 0.0)
    row_max, row_sum = _softmax_stats(stats, seq_idx, num_rows, num_splits, BLOCK_M, BLOCK_SPLITS)
    needed = u
    if draft_logits is not None:
        draft_max, draft_sum = _softmax_stats(draft_stats, seq_idx, num_rows - 1, num_splits, BLOCK_M, BLOCK_SPLITS)
        needed *= _probs(draft_logits, seq_idx, offs_m, draft_ids, in_vocab, draft_max, draft_sum)
    # The next token comes from this row, whose index is also the number of accepted drafts.
    row = first_rejected(in_vocab & (needed < _probs(logits, seq_idx, offs_m, draft_ids, in_vocab, row_max, row_sum)))

    split, threshold, has_residual = tl.program_id(0) % num_splits, 0.0, sums_masses != 0
    if sums_masses == 0:
        weights = tl.load(masses + offs_split, offs_split < num_splits, 0.0)
        has_residual = tl.max(weights, 0) > 0
        p_masses = tl.load(masses + BLOCK_SPLITS + offs_split, offs_split < num_splits, 0.0)
        weights = tl.where(has_residual, weights, p_masses)
        threshold = of_row(u, num_rows - 1) * tl.sum(weights, 0)
        split = _inverse_cdf(weights, threshold)
        threshold -= tl.sum(tl.where(offs_split < split, weights, 0.0), 0)

    ids = split * BLOCK_V + tl.arange(0, BLOCK_V)
    p = _probs(logits, seq_idx, row, ids, ids < vocab_size, of_row(row_max, row), of_row(row_sum, row))
    if draft_logits is None:
        q = (ids == of_row(draft_ids, row)).to(tl.float32)
    else:
        drafted = (ids < vocab_size) & (row < num_rows - 1)
        q = _probs(draft_logits, seq_idx, row, ids, drafted, of_row(draft_max, row), of_row(draft_sum, row))
    residual = tl.maximum(p - q, 0.0)

    if sums_masses != 0:
        tl.store(masses + split, tl.sum(residual, 0))
        tl.store(masses + BLOCK_SPLITS + split, tl.sum(p, 0))
    else:
        next_token = split * BLOCK_V + _inverse_cdf(tl.where(has_residual, residual, p), threshold)
        store_verdict(tokens, accepted, seq_idx, num_rows, draft_ids, row, next_token)
