"""The kernel for sequences of many queries, with a program for each tile and group of heads.

A tile with twice a worker's share of the work would hold the others up, as a short chunk after a long prefix would.
Such tiles are split. Their splits are no more than the workers, and take the first places in the grid.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.paged.config import SMALLEST_PREFILL_SPLIT
from opweld.custom_ops.attention.kv_cache.paged.sequences import (
    RUN_TIME_SIZES,
    Sequence,
    Step,
    clip,
    find_sequence,
    read_sequence,
    total_work,
)
from opweld.custom_ops.attention.kv_cache.paged.splits import write_record
from opweld.custom_ops.attention.kv_cache.paged.tile import attend_tile, tile_tokens
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import split_blocks

_SMALLEST_SPLIT = tl.constexpr(SMALLEST_PREFILL_SPLIT)


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "first_record", "first_partial"])
def paged_prefill(
    results: tl.tuple,
    records: tl.tensor,
    q: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    sinks: tl.tensor,
    cu_seqlens_q: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    page_offsets: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    num_listed: tl.tensor,
    window_left: tl.tensor,
    longest_decode: tl.tensor,
    num_pages: tl.tensor,
    num_workers: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    whole_keys: tl.tuple,
    whole_values: tl.tuple,
    first_record: tl.tensor,
    first_partial: tl.tensor,
    CACHE: tl.constexpr,
    TILING: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Its records and partial rows follow those of the decode kernel."""
    gdc_wait_and_launch(USE_GDC)
    step = Step(
        cu_seqlens_q, lengths, pages, page_offsets, num_seqs, num_tokens, num_listed, window_left, longest_decode
    )
    place, group = tl.program_id(0) // TILING.num_groups, tl.program_id(0) % TILING.num_groups
    takes_split = place < num_workers
    write_record(records, first_record + place, (0, 0, 0, 0), takes_split & (group == 0))

    total = total_work(step, _blocks, None, TILING)[0]
    # No sequence has as many blocks as the limit, which makes the divisions 32-bit.
    share = clip(tl.cdiv(total, num_workers), _SMALLEST_SPLIT, 1 << 30).to(tl.int32)
    item = tl.where(takes_split, place, place - num_workers)
    seq, before, row = find_sequence(step, item, _items, (share, takes_split), TILING)
    if seq == num_seqs:
        return
    sequence, rank = read_sequence(step, seq, row, TILING), item - before.to(tl.int32)
    num_splits = _num_splits(sequence, share)
    # Late tiles see the most keys, so they start first.
    tile, split = sequence.num_tiles - 1 - rank // num_splits, rank % num_splits
    first_partial += (item - split) * TILING.tokens

    # Each split's record names a part of the tile's tokens, so that they are combined side by side.
    row, count = tile_tokens(sequence, tile, TILING)
    first, end = split_blocks(split, num_splits, count)
    record = row + first, end - first, first_partial + first * num_splits, num_splits
    write_record(records, first_record + place, record, takes_split & (group == 0))
    attend_tile(
        results, q, keys, values, whole_keys, whole_values, sinks, step, sequence, tile, group,
        split_blocks(split, num_splits, sequence.num_blocks), (split, num_splits, first_partial), num_pages,
        score_scale, cap_scale, CACHE, TILING, PRECISION,
    )  # fmt: skip


@triton.jit
def _blocks(sequence: Sequence, context: None) -> tl.tensor:
    return tl.where(sequence.decodes, 0, sequence.num_tiles).to(tl.int64) * sequence.num_blocks


@triton.jit
def _num_splits(sequence: Sequence, share: tl.tensor) -> tl.tensor:
    return tl.maximum(sequence.num_blocks // share, 1)


@triton.jit
def _items(sequence: Sequence, context: tl.tuple) -> tl.tensor:
    """The splits of the sequences that have them, or else the tiles of those that have none."""
    share, takes_split = context
    num_splits = _num_splits(sequence, share)
    counted = ~sequence.decodes & ((num_splits > 1) == takes_split)
    return tl.where(counted, sequence.num_tiles * num_splits, 0).to(tl.int64)
