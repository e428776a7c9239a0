"""The kernel for sequences of few queries, which memory bounds. It shares their keys out as stream-K does.

The blocks of all tiles are laid end to end, and each worker takes an equal share, whatever the lengths are. A worker is
a program for each group of heads, and all are resident at once. Only a tile that crosses the end of a share is split.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.paged.sequences import (
    RUN_TIME_SIZES,
    Sequence,
    Step,
    find_sequence,
    first_row,
    read_sequence,
    total_work,
)
from opweld.custom_ops.attention.kv_cache.paged.splits import write_record
from opweld.custom_ops.attention.kv_cache.paged.tile import attend_tile, store_out, tile_rows, tile_tokens
from opweld.custom_ops.common.pdl import gdc_wait_and_launch

# Filling and draining the pipeline is counted as this many blocks, which follow a tile's own.
_TILE_OVERHEAD = tl.constexpr(1)


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def paged_decode(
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
    CACHE: tl.constexpr,
    TILING: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """It also writes the rows of no sequence."""
    gdc_wait_and_launch(USE_GDC)
    step = Step(
        cu_seqlens_q, lengths, pages, page_offsets, num_seqs, num_tokens, num_listed, window_left, longest_decode
    )
    worker, group = tl.program_id(0) // TILING.num_groups, tl.program_id(0) % TILING.num_groups
    first_used = first_row(step)
    total, end_used = total_work(step, _work, None, TILING)
    _clear_rows(results[0], 0, first_used, worker, num_workers, group, CACHE, TILING)
    _clear_rows(results[0], end_used, num_tokens, worker, num_workers, group, CACHE, TILING)
    write_record(records, worker, (0, 0, 0, 0), group == 0)

    share = tl.maximum(tl.cdiv(total, num_workers), 1)
    seq, origin, row = find_sequence(step, worker * share, _work, None, TILING)
    # From here on, work is counted from the start of this worker's share.
    origin -= worker * share
    while (origin < tl.minimum(share, total - worker * share)) & (seq < num_seqs):
        sequence = read_sequence(step, seq, row, TILING)
        each = sequence.num_blocks + _TILE_OVERHEAD
        first_tile = (tl.maximum(_TILE_OVERHEAD - origin, 0) // each).to(tl.int32)
        end_tile = tl.minimum(tl.cdiv(share - origin, each), tl.where(sequence.decodes, sequence.num_tiles, 0))
        for index in range(end_tile.to(tl.int32) - first_tile):
            tile = first_tile + index
            start = origin + tile.to(tl.int64) * each
            blocks = tl.maximum(-start, 0).to(tl.int32), tl.minimum(share - start, sequence.num_blocks).to(tl.int32)
            split = tl.cdiv(blocks[0], share).to(tl.int32)
            num_splits = split + 1 + tl.cdiv(sequence.num_blocks - blocks[1], share).to(tl.int32)
            # A tile from worker a to worker b has the slots from 2a to a + b, and the next one's start at 2b or later.
            first_partial = 2 * (worker - split) * TILING.tokens
            tile_row, count = tile_tokens(sequence, tile, TILING)
            record = tile_row, count, first_partial, num_splits
            write_record(records, worker, record, (group == 0) & (split == 0) & (num_splits > 1))
            attend_tile(
                results, q, keys, values, None, None, sinks, step, sequence, tile, group, blocks,
                (split, num_splits, first_partial), num_pages, score_scale, cap_scale, CACHE, TILING, PRECISION,
            )  # fmt: skip
        seq, origin, row = seq + 1, origin + _work(sequence, None), sequence.start + sequence.count


@triton.jit
def _work(sequence: Sequence, context: None) -> tl.tensor:
    return tl.where(sequence.decodes, sequence.num_tiles, 0).to(tl.int64) * (sequence.num_blocks + _TILE_OVERHEAD)


@triton.jit
def _clear_rows(
    out: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    worker: tl.tensor,
    num_workers: tl.tensor,
    group: tl.tensor,
    CACHE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    first = begin + worker * TILING.tokens
    for offset in range(0, end - first, num_workers * TILING.tokens):
        row = first + offset
        store_out(out, row, tile_rows(group, tl.minimum(end - row, TILING.tokens), TILING), 0.0, CACHE, TILING)
