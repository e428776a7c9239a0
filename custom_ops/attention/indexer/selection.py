"""The exact top-k of a row of scores, in two passes over it.

The first pass keeps the highest score of each of LANES interleaved subsets. At least `top_k` scores reach the
`top_k`-th highest of those, and seldom many more. The second pass lists them, and the choice is made in that list, a
bit of the threshold at a time. Ties and unlucky orders only make the list longer.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.indexer import config
from opweld.custom_ops.attention.indexer.scores import RUN_TIME_SIZES
from opweld.custom_ops.attention.indexer.visible import start_of, visible_to
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_2d

_NO_RANK, _RANK_OF_MINUS_INFINITY, _ABOVE_INFINITY = map(tl.constexpr, (-(2**31), -0x7F800000, 0x7F800001))
_ALIGNMENT = tl.constexpr(config.ROW_ALIGNMENT)


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def select_top_k(
    out: tl.tensor,
    best: tl.tensor,
    scores: tl.tuple,
    candidates: tl.tuple,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    num_seqs: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    default_length: tl.tensor,
    ratio: tl.tensor,
    top_k: tl.tensor,
    VARLEN: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """With `best`, which takes the chosen scores, hidden entries make up for too few visible ones. Else -1 does.

    With it NaN ranks first, as in torch, and else last.
    """
    NAN_RANK: tl.constexpr = _RANK_OF_MINUS_INFINITY if best is None else _ABOVE_INFINITY
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    placing = (query_lengths, key_lengths, counts, num_seqs, q_len, capacity, default_length, ratio)
    visible = visible_to(first_token + row, *placing, VARLEN, CAUSAL)[1]
    out += (first_token + row).to(tl.int64) * top_k
    row_scores, listed, origin = address_2d(scores, row, 0), address_2d(candidates, row, 0), 0
    if best is not None:
        best += (first_token + row).to(tl.int64) * top_k
        origin, visible = _widen(row_scores, lanes, start_of(starts, first_token + row), visible, top_k)
        row_scores += origin
    if visible <= top_k:
        tl.store(out + lanes, tl.where(lanes < visible, origin + lanes, -1), lanes < top_k)
        if best is not None:
            tl.store(best + lanes, tl.load(row_scores + lanes, lanes < top_k), lanes < top_k)
        return

    lane_max = tl.full((BLOCK_N,), -INFINITY, tl.float32)
    for first in range(0, visible, BLOCK_N):
        block = _load_block(row_scores, first, visible, BLOCK_N)
        lane_max = tl.where(block > lane_max, block, lane_max)
    max_ranks = _rank_of(tl.max(lane_max.reshape(BLOCK_N // LANES, LANES), 0), NAN_RANK)
    bound = _score_of(_threshold(max_ranks, row_scores, listed, 0, top_k, top_k // 8, NAN_RANK))

    length = 0
    for first in range(0, visible, BLOCK_N):
        entries = first + tl.arange(0, BLOCK_N)
        reaches = ~(_load_block(row_scores, first, visible, BLOCK_N) < bound) & (entries < visible)
        tl.store(listed + (length - 1 + tl.cumsum(reaches.to(tl.int32))), entries, reaches)
        length += tl.sum(reaches.to(tl.int32))
    tl.debug_barrier()

    ranks = _load_listed(row_scores, listed, lanes, length, NAN_RANK)[1]
    threshold = _threshold(ranks, row_scores, listed, length, top_k, 0, NAN_RANK)
    ties_left, written = top_k - _count_from(threshold + 1, ranks, row_scores, listed, length, NAN_RANK), 0
    for first in range(0, length, LANES):
        chosen, chosen_ranks = _load_listed(row_scores, listed, first + lanes, length, NAN_RANK)
        is_tie = chosen_ranks == threshold
        is_kept = (chosen_ranks > threshold) | (is_tie & (tl.cumsum(is_tie.to(tl.int32)) <= ties_left))
        places = written - 1 + tl.cumsum(is_kept.to(tl.int32))
        tl.store(out + places, origin + chosen, is_kept)
        if best is not None:
            tl.store(best + places, _score_of(chosen_ranks), is_kept)
        ties_left -= tl.sum(is_tie.to(tl.int32))
        written += tl.sum(is_kept.to(tl.int32))


@triton.jit
def _widen(
    row_scores: tl.tensor, lanes: tl.tensor, start: tl.tensor, end: tl.tensor, top_k: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The origin and length of a run of `top_k` entries or more around the visible ones. It scores the others."""
    last = tl.maximum(end, top_k)
    origin = tl.minimum(start, last - top_k) // _ALIGNMENT * _ALIGNMENT
    tl.store(row_scores + origin + lanes, -INFINITY, origin + lanes < tl.minimum(start, end))
    tl.store(row_scores + end + lanes, -INFINITY, end + lanes < last)
    tl.debug_barrier()
    return origin, last - origin


@triton.jit
def _load_block(row_scores: tl.tensor, first: tl.tensor, visible: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Rows are padded to the alignment, so a mask that is as coarse lets the load be in vectors."""
    entries = first + tl.arange(0, BLOCK_N)
    block = tl.load(row_scores + entries, entries < tl.cdiv(visible, _ALIGNMENT) * _ALIGNMENT)
    return tl.where(entries < visible, block, -INFINITY)


@triton.jit
def _load_listed(
    row_scores: tl.tensor, listed: tl.tensor, places: tl.tensor, length: tl.tensor, NAN_RANK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The entries at these places of the list, and their ranks."""
    entries = tl.load(listed + places, places < length, 0)
    return entries, tl.where(places < length, _rank_of(tl.load(row_scores + entries), NAN_RANK), _NO_RANK)


@triton.jit
def _threshold(
    ranks: tl.tensor,
    row_scores: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    top_k: tl.tensor,
    slack: tl.tensor,
    NAN_RANK: tl.constexpr,
) -> tl.tensor:
    """A rank that from `top_k` to `top_k + slack` reach, or else the highest that `top_k` do."""
    threshold, bit = tl.full((), _NO_RANK, tl.int32), tl.full((), 31, tl.int32)
    while bit >= 0:
        trial = threshold ^ (1 << bit)
        reached = _count_from(trial, ranks, row_scores, listed, length, NAN_RANK)
        threshold = tl.where(reached >= top_k, trial, threshold)
        bit = tl.where((reached >= top_k) & (reached <= top_k + slack), -1, bit - 1)
    return threshold


@triton.jit
def _count_from(
    lowest: tl.tensor,
    ranks: tl.tensor,
    row_scores: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    NAN_RANK: tl.constexpr,
) -> tl.tensor:
    """How many reach `lowest`, among `ranks` and the part of the list that lies beyond them."""
    LANES: tl.constexpr = ranks.shape[0]
    reached = (ranks >= lowest).to(tl.int32)
    for first in range(LANES, length, LANES):
        later = _load_listed(row_scores, listed, first + tl.arange(0, LANES), length, NAN_RANK)[1]
        reached += (later >= lowest).to(tl.int32)
    return tl.sum(reached)


@triton.jit
def _rank_of(scores: tl.tensor, NAN_RANK: tl.constexpr) -> tl.tensor:
    """Integers in the order of the scores. Both zeros have one rank."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), NAN_RANK)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    """Any rank below that of minus infinity gives minus infinity."""
    magnitude = tl.abs(tl.maximum(rank, _RANK_OF_MINUS_INFINITY)).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
