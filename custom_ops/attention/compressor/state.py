"""The rows that the compressor keeps between calls: a token's values, and then its gates with their bias."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.compressor.spans import span_of
from opweld.custom_ops.attention.sparse.tokens import locate_token
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float

_BLOCK_PAGES = tl.constexpr(128)


@triton.jit
def page_of(
    table: tl.tuple,
    seq: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    num_pages: tl.tensor,
    capacity: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A position's page, and whether it is `wanted` and that page exists."""
    page = seq
    if table is not None:
        page = tl.load(address_2d(table, seq, position % capacity // PAGE_SIZE), wanted, 0)
        wanted &= (page > 0) & (page < num_pages)
    return page, wanted


@triton.jit(do_not_specialize=["num_seqs", "extent", "num_pages", "capacity"])
def update_state(
    state: tl.tuple,
    table: tl.tuple,
    values: tl.tensor,
    gates: tl.tensor,
    ape: tl.tuple,
    lengths: tl.tuple,
    num_seqs: tl.tensor,
    extent: tl.tensor,
    num_pages: tl.tensor,
    capacity: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes one of the last `capacity` tokens of a batched sequence, or any token of a varlen call."""
    token = tl.program_id(0)
    if lengths[0] is None:
        seq = token // tl.minimum(extent, capacity)
        first_token, start, end = span_of(seq, lengths, extent)
        position = end - 1 - token % tl.minimum(extent, capacity)
        token = first_token + (position - start)
    else:
        seq = locate_token(token, lengths[0], None, num_seqs, extent, extent)[0]
        first_token, start, end = span_of(seq, lengths, extent)
        position = start + (token - first_token)
    is_recent = (position >= tl.maximum(start, end - capacity)) & (position < end)
    page, is_written = page_of(table, seq, position, is_recent, num_pages, capacity, PAGE_SIZE)
    if table is not None:
        # A table may name a page again. The later token then has the row, or the two would race.
        repeats = tl.where(is_written, (end - 1 - position) // PAGE_SIZE, 0)
        for first in range(0, repeats, _BLOCK_PAGES):
            ahead = first + 1 + tl.arange(0, _BLOCK_PAGES)
            later, exists = page_of(
                table, seq, position + ahead * PAGE_SIZE, ahead <= repeats, num_pages, capacity, PAGE_SIZE
            )
            is_written &= tl.sum((exists & (later == page)).to(tl.int32)) == 0
    if is_written:
        offs_d = tl.arange(0, BLOCK_D)
        inside, source = offs_d < WIDTH, token.to(tl.int64) * WIDTH + offs_d
        value, gate = tl.load(values + source, inside), tl.load(gates + source, inside)
        gate += load_float(address_2d(ape, position % RATIO, offs_d), inside)
        tl.store(address_3d(state, page, position % PAGE_SIZE, offs_d), value, inside)
        tl.store(address_3d(state, page, position % PAGE_SIZE, WIDTH + offs_d), gate, inside)
