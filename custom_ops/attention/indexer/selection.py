"""The exact best `count` of a row of scores, in two passes over it.

The first pass keeps the highest score of each of LANES interleaved subsets. At least `count` scores reach the
`count`-th highest of those, and seldom many more. The second pass lists them, and the choice is made in that list, a
bit of the threshold at a time. Ties and unlucky orders only make the list longer.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.indexer.scores import RUN_TIME
from opweld.custom_ops.attention.indexer.visible import visible_to
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_2d

_NO_RANK = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=RUN_TIME)
def select(
    out: tl.tensor,
    scores: tl.tuple,
    candidates: tl.tuple,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    counts: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    whole: tl.tensor,
    ratio: tl.tensor,
    count: tl.tensor,
    PACKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    placing = (query_lengths, key_lengths, counts, sequences, q_len, capacity, whole, ratio)
    visible = visible_to(first_token + row, *placing, PACKED, CAUSAL)[1]
    out += (first_token + row).to(tl.int64) * count
    if visible <= count:
        tl.store(out + lanes, tl.where(lanes < visible, lanes, -1), lanes < count)
        return
    row_scores, listed = address_2d(scores, row, 0), address_2d(candidates, row, 0)

    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in range(0, visible, BLOCK):
        block = _load_block(row_scores, first, visible, BLOCK)
        peaks = tl.where(block > peaks, block, peaks)
    peak_ranks = _rank_of(tl.max(peaks.reshape(BLOCK // LANES, LANES), 0))
    bound = _score_of(_threshold(peak_ranks, row_scores, listed, 0, count, count // 8))

    length = 0
    for first in range(0, visible, BLOCK):
        entries = first + tl.arange(0, BLOCK)
        reaches = ~(_load_block(row_scores, first, visible, BLOCK) < bound) & (entries < visible)
        tl.store(listed + (length - 1 + tl.cumsum(reaches.to(tl.int32))), entries, reaches)
        length += tl.sum(reaches.to(tl.int32))
    tl.debug_barrier()

    ranks = _load_listed(row_scores, listed, lanes, length)[1]
    threshold = _threshold(ranks, row_scores, listed, length, count, 0)
    ties_left, written = count - _count_from(threshold + 1, ranks, row_scores, listed, length), 0
    for first in range(0, length, LANES):
        chosen, chosen_ranks = _load_listed(row_scores, listed, first + lanes, length)
        is_tie = chosen_ranks == threshold
        is_kept = (chosen_ranks > threshold) | (is_tie & (tl.cumsum(is_tie.to(tl.int32)) <= ties_left))
        tl.store(out + (written - 1 + tl.cumsum(is_kept.to(tl.int32))), chosen, is_kept)
        ties_left -= tl.sum(is_tie.to(tl.int32))
        written += tl.sum(is_kept.to(tl.int32))


@triton.jit
def _load_block(row_scores: tl.tensor, first: tl.tensor, visible: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Rows are padded to multiples of 16, so a mask that is as coarse lets the load be in vectors."""
    entries = first + tl.arange(0, BLOCK)
    block = tl.load(row_scores + entries, entries < tl.cdiv(visible, 16) * 16)
    return tl.where(entries < visible, block, -INFINITY)


@triton.jit
def _load_listed(
    row_scores: tl.tensor, listed: tl.tensor, places: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The entries at these places of the list, and their ranks."""
    entries = tl.load(listed + places, places < length, 0)
    return entries, tl.where(places < length, _rank_of(tl.load(row_scores + entries)), _NO_RANK)


@triton.jit
def _threshold(
    ranks: tl.tensor, row_scores: tl.tensor, listed: tl.tensor, length: tl.tensor, count: tl.tensor, slack: tl.tensor
) -> tl.tensor:
    """A rank that from `count` to `count + slack` reach, or else the highest that `count` do."""
    threshold, bit = tl.full((), _NO_RANK, tl.int32), tl.full((), 31, tl.int32)
    while bit >= 0:
        trial = threshold ^ (1 << bit)
        reached = _count_from(trial, ranks, row_scores, listed, length)
        threshold = tl.where(reached >= count, trial, threshold)
        bit = tl.where((reached >= count) & (reached <= count + slack), -1, bit - 1)
    return threshold


@triton.jit
def _count_from(
    lowest: tl.tensor, ranks: tl.tensor, row_scores: tl.tensor, listed: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """How many reach `lowest`, among `ranks` and the part of the list that lies beyond them."""
    LANES: tl.constexpr = ranks.shape[0]
    reached = (ranks >= lowest).to(tl.int32)
    for first in range(LANES, length, LANES):
        reached += (_load_listed(row_scores, listed, first + tl.arange(0, LANES), length)[1] >= lowest).to(tl.int32)
    return tl.sum(reached)


@triton.jit
def _rank_of(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. Both zeros have one rank, and NaN has that of minus infinity."""
    bits = tl.where(scores == scores, scores, -INFINITY).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    """Any rank below that of minus infinity gives minus infinity."""
    magnitude = tl.abs(tl.maximum(rank, -0x7F800000)).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
