"""The partial results of tiles whose keys are split, and the kernel that combines them.

A token of such a tile has a run of `num_splits` partial rows, each with room for all heads. Within the run, results and
statistics are laid out as in `common/split_kv.py`, but the maxima are in base 2.

Each program that may leave partial results has a record, which names some tokens to combine: their first row of the
output, their count, their first partial row and `num_splits`. The groups of heads are all split alike, so share it.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LN_2
from opweld.custom_ops.common.online_softmax import normalize, update_max
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import load_stats

RECORD_WORDS = tl.constexpr(4)


@triton.jit
def write_record(records: tl.tensor, index: tl.tensor, words: tl.tuple, mask: tl.tensor) -> None:
    for WORD in tl.static_range(RECORD_WORDS):
        tl.store(records + index * RECORD_WORDS + WORD, words[WORD], mask)


@triton.jit
def combine_tokens(
    out: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    records: tl.tensor,
    sinks: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes one head of a record's tokens."""
    gdc_wait_and_launch(USE_GDC)
    record, head = records + tl.program_id(0) // NUM_HEADS * RECORD_WORDS, tl.program_id(0) % NUM_HEADS
    row, count, first_partial, num_splits = (
        tl.load(record),
        tl.load(record + 1),
        tl.load(record + 2),
        tl.load(record + 3),
    )
    offs_d = tl.arange(0, SIZE_PADDED)
    for token in range(count):
        first = ((first_partial + token * num_splits) * NUM_HEADS + head * num_splits).to(tl.int64)
        row_max, row_sum, acc = tl.full((), -INFINITY, tl.float32), 0.0, tl.zeros((SIZE_PADDED,), tl.float32)
        for start in range(0, num_splits, BLOCK_SPLITS):
            splits = start + tl.arange(0, BLOCK_SPLITS)[:, None]
            maxes, sums = load_stats(partial_stats + 2 * first, 0, splits, num_splits)
            parts = tl.load(
                partial_out + (first + splits) * SIZE + offs_d, (splits < num_splits) & (offs_d < SIZE), 0.0
            )
            alphas, alpha, row_max = update_max(maxes, row_max, 1.0, None)
            row_sum, acc = row_sum * alpha + tl.sum(sums * alphas), acc * alpha + tl.sum(parts * alphas, 0)
        factor = normalize(row_max * LN_2, row_sum, sinks, head)[0]
        tl.store(out + ((row.to(tl.int64) + token) * NUM_HEADS + head) * SIZE + offs_d, acc * factor, offs_d < SIZE)
