"""Reading a step's sequences, and finding one by the work that comes before it.

Both searches take a function `weigh(sequences, context)`, which gives each sequence's work as an int64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from opweld.custom_ops.runtime.interpreter_internals import interpreted_as
from opweld.fake_impls.flash import MAX_LENGTH

_MAX_LENGTH = tl.constexpr(MAX_LENGTH)


class Step(NamedTuple):
    cu_seqlens_q: tl.tensor
    lengths: tl.tensor
    pages: tl.tensor
    page_offsets: tl.tensor
    num_seqs: tl.tensor
    num_tokens: tl.tensor
    num_listed: tl.tensor
    window_left: tl.tensor
    longest_decode: tl.tensor
    """The most queries of a sequence that the decode kernel takes. The prefill kernel takes the others."""


class Sequence(NamedTuple):
    """One sequence, or a vector of them. Positions count from its first listed page, which changes no distance."""

    start: tl.tensor
    """Its first row of q."""
    count: tl.tensor
    length: tl.tensor
    page_offset: tl.tensor
    end_key: tl.tensor
    """`length`, unless the list of pages ends sooner."""
    first_block: tl.tensor
    num_blocks: tl.tensor
    """Of the keys that any of its queries sees. At least 1, since its output must be written."""
    num_tiles: tl.tensor
    decodes: tl.tensor


# A kernel takes the fields one by one, since Triton would specialise it on the numbers in a tuple.
RUN_TIME_SIZES = [*Step._fields, "num_pages", "num_workers"]


@triton.jit
def clip(x: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, lowest), highest)


@triton.jit
def read_sequence(step: Step, seq: tl.tensor, row: tl.tensor, TILING: tl.constexpr) -> Sequence:
    """`seq` is one index or consecutive ones, and `row` is where the sequence before them ended."""
    present = seq < step.num_seqs
    start = clip(tl.load(step.cu_seqlens_q + seq, present, 0), row, step.num_tokens).to(tl.int32)
    stop = tl.load(step.cu_seqlens_q + seq + 1, present, 0)
    length = clip(tl.load(step.lengths + seq, present, 0), 0, _MAX_LENGTH)
    offset = clip(tl.load(step.page_offsets + seq, present, 0), -_MAX_LENGTH, step.num_listed).to(tl.int64)
    if len(seq.shape) > 0:
        start = _running_max(start)
    count = clip(stop, start, step.num_tokens).to(tl.int32) - start

    length = tl.maximum(length + tl.minimum(offset, 0) * TILING.page_size, 0).to(tl.int32)
    offset = tl.maximum(offset, 0)
    end_key = tl.minimum(length, (step.num_listed - offset) * TILING.page_size).to(tl.int32)
    first_block = tl.maximum(length - count - step.window_left, 0) // TILING.block_n
    num_blocks = tl.maximum(tl.cdiv(end_key, TILING.block_n) - first_block, 1)
    num_tiles, decodes = tl.cdiv(count, TILING.tokens), count <= step.longest_decode
    return Sequence(start, count, length, offset, end_key, first_block, num_blocks, num_tiles, decodes)


@triton.jit
def first_row(step: Step) -> tl.tensor:
    return clip(tl.load(step.cu_seqlens_q), 0, step.num_tokens).to(tl.int32)


@triton.jit
def total_work(step: Step, weigh: tl.constexpr, context: tl.tuple, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The work of all sequences, and the row at which the last one ends."""
    BLOCK_S: tl.constexpr = TILING.block_s
    work, row = tl.zeros((BLOCK_S,), tl.int64), tl.zeros((), tl.int32)
    for first in range(0, step.num_seqs, BLOCK_S):
        sequences = read_sequence(step, first + tl.arange(0, BLOCK_S), row, TILING)
        work += weigh(sequences, context)
        row = tl.max(sequences.start + sequences.count)
    return tl.sum(work), row


@triton.jit
def find_sequence(
    step: Step, position: tl.tensor, weigh: tl.constexpr, context: tl.tuple, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence whose work holds `position`, the work before it, and its `row`. Past the end, it is `num_seqs`."""
    seq, before, row = tl.zeros((), tl.int32), tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    first = seq
    while (seq == first) & (first < step.num_seqs):
        seqs = first + tl.arange(0, TILING.block_s)
        sequences = read_sequence(step, seqs, row, TILING)
        ends = before + tl.cumsum(weigh(sequences, context))
        passed = (ends <= position) & (seqs < step.num_seqs)
        seq += tl.sum(passed.to(tl.int32))
        before = tl.max(tl.where(passed, ends, before))
        row = tl.max(tl.where(passed, sequences.start + sequences.count, row))
        first += TILING.block_s
    return seq, before, row


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _running_max_at_once(x: tl.tensor) -> tl.tensor:
    """The interpreter would scan in Python, an element at a time."""
    lanes = tl.arange(0, x.shape[0])
    return tl.max(tl.where(lanes[None, :] <= lanes[:, None], x[None, :], x[:, None]), 1)


@interpreted_as(_running_max_at_once)
@triton.jit
def _running_max(x: tl.tensor) -> tl.tensor:
    return tl.associative_scan(x, 0, _larger)
