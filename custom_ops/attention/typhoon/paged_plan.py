"""Decides on the device in which form each query of a step meets its keys, and gathers the latents to be expanded."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.paged.sequences import (
    Sequence,
    Step,
    clip,
    find_sequence,
    first_row,
    read_sequence,
    total_work,
)
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_4d
from opweld.custom_ops.common.varlen import find_seq_idx

_BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=[*Step._fields, "num_pages", "max_expanded", "prefix_pages"])
def plan_sequence(
    spans: tl.tuple,
    bounds: tl.tuple,
    is_expanded: tl.tensor,
    lacks_prefix: tl.tensor,
    cu_seqlens_q: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    page_offsets: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    num_listed: tl.tensor,
    longest_decode: tl.tensor,
    num_pages: tl.tensor,
    max_expanded: tl.tensor,
    prefix_pages: tl.tensor,
    TILING: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program for each sequence, and one more for the rows of none.

    `spans` get what each token reads as latents: its offset into `pages`, its first key, its end and their distance.
    `bounds` get each sequence's first row among the queries and among the expanded keys, and its offset into `pages`.
    """
    gdc_wait_and_launch(USE_GDC)
    seq = tl.program_id(0)
    step = Step(cu_seqlens_q, lengths, pages, page_offsets, num_seqs, num_tokens, num_listed, seq * 0, longest_decode)
    earlier = Step(cu_seqlens_q, lengths, pages, page_offsets, seq, num_tokens, num_listed, seq * 0, longest_decode)
    keys_before, row = total_work(earlier, _keys_to_expand, None, TILING)
    sequence = read_sequence(step, seq, row, TILING)
    offset, past = sequence.page_offset, sequence.length - sequence.count

    expands, shares = seq < 0, seq < 0
    if bounds is not None:
        # Leading sequences that decode are left out. Each would cost attention a tile for every head.
        first_long_row = find_sequence(step, 0, _keys_to_expand, None, TILING)[2]
        tl.store(bounds[0] + seq, tl.maximum(sequence.start, first_long_row))
        tl.store(bounds[1] + seq, tl.minimum(keys_before, max_expanded))
        tl.store(bounds[2] + seq, offset)
        keys = _keys_to_expand(sequence, None)
        if (keys > 0) & (keys_before + keys <= max_expanded):
            expands = _same_pages(pages + offset, pages + offset, tl.cdiv(sequence.length, TILING.page_size), num_pages)
    prefix = prefix_pages * TILING.page_size
    if lacks_prefix is not None:
        is_early = sequence.start + sequence.count <= num_seqs
        if is_early & ~expands & (tl.minimum(past, sequence.end_key) >= prefix):
            shares = _same_pages(pages + offset, pages, prefix_pages, num_pages)

    first, last = tl.where(shares, prefix, 0), tl.where(expands, 0, sequence.end_key)
    forms = is_expanded, expands, lacks_prefix, ~shares
    _store_tokens(spans, sequence.start, sequence.count, (offset, first, past, last), *forms)
    if seq == num_seqs:
        nothing = (offset * 0, first * 0, past * 0, last * 0)
        _store_tokens(spans, row * 0, first_row(step), nothing, *forms)
        _store_tokens(spans, row, num_tokens - row, nothing, *forms)


@triton.jit
def _keys_to_expand(sequence: Sequence, context: None) -> tl.tensor:
    return tl.where(sequence.decodes | (sequence.end_key < sequence.length), 0, sequence.length).to(tl.int64)


@triton.jit
def _same_pages(these: tl.tensor, those: tl.tensor, count: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    """They must also be in the cache, since an expanded key cannot be hidden."""
    differ = tl.zeros((_BLOCK,), tl.int1)
    for start in range(0, count, _BLOCK):
        entries = start + tl.arange(0, _BLOCK)
        ours, theirs = tl.load(these + entries, entries < count, 0), tl.load(those + entries, entries < count, 0)
        differ |= (ours != theirs) | (ours < 0) | (ours >= num_pages)
    return tl.max(differ.to(tl.int32)) == 0


@triton.jit
def _store_tokens(
    spans: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
    keys: tl.tuple,
    is_expanded: tl.tensor,
    expands: tl.tensor,
    lacks_prefix: tl.tensor,
    lacks: tl.tensor,
) -> None:
    """`keys` is the offset into the pages, the first key, those before the first token's own, and the end of all."""
    offset, first, past, last = keys
    for start in range(0, count, _BLOCK):
        tokens = start + tl.arange(0, _BLOCK)
        rows, inside, ends = row + tokens, tokens < count, clip(past + tokens + 1, first, last)
        tl.store(spans[0] + rows, offset, inside)
        tl.store(spans[1] + rows, first, inside)
        tl.store(spans[2] + rows, ends, inside)
        tl.store(spans[3] + rows, ends - first, inside)
        if is_expanded is not None:
            tl.store(is_expanded + rows, expands, inside)
        if lacks_prefix is not None:
            tl.store(lacks_prefix + rows, lacks, inside)


@triton.jit(do_not_specialize=["num_rows", "num_seqs", "num_pages"])
def gather_keys(
    out: tl.tensor,
    cache: tl.tuple,
    pages: tl.tensor,
    bounds: tl.tuple,
    num_rows: tl.tensor,
    num_seqs: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The rows of the sequences in `bounds`, end to end, or else those of the first pages. The rest are zeros."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    positions, offsets, wanted = rows, 0, rows < num_rows
    if bounds is not None:
        seqs = find_seq_idx(bounds[1], num_seqs, rows)
        positions, offsets = rows - tl.load(bounds[1] + seqs), tl.load(bounds[2] + seqs)
        wanted &= rows < tl.load(bounds[1] + num_seqs)
    homes = tl.load(pages + offsets + positions // PAGE_SIZE, wanted, -1)
    offs_d, exists = tl.arange(0, SIZE_PADDED)[None, :], (homes >= 0) & (homes < num_pages)
    sources = address_4d(cache, homes[:, None], 0, (positions % PAGE_SIZE)[:, None], offs_d)
    values = tl.load(sources, exists[:, None] & (offs_d < SIZE), 0.0)
    tl.store(out + rows.to(tl.int64)[:, None] * SIZE + offs_d, values, (rows < num_rows)[:, None] & (offs_d < SIZE))
