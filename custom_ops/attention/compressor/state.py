"""The rows that the compressor keeps between calls: a token's values, and then its gates with their bias."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.compressor.spans import span_of
from opweld.custom_ops.attention.sparse.tokens import place_of
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float

_PAGES_A_STEP = tl.constexpr(128)


@triton.jit
def page_of(
    table: tl.tuple,
    sequence: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    page_count: tl.tensor,
    capacity: tl.tensor,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A position's page, and whether it is `wanted` and that page exists."""
    page = sequence
    if table is not None:
        page = tl.load(address_2d(table, sequence, position % capacity // PAGE), wanted, 0)
        wanted &= (page > 0) & (page < page_count)
    return page, wanted


@triton.jit(do_not_specialize=["sequences", "extent", "page_count", "capacity"])
def remember(
    state: tl.tuple,
    table: tl.tuple,
    values: tl.tensor,
    gates: tl.tensor,
    ape: tl.tuple,
    lengths: tl.tuple,
    sequences: tl.tensor,
    extent: tl.tensor,
    page_count: tl.tensor,
    capacity: tl.tensor,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes one of the last `capacity` tokens of a batched sequence, or any packed token."""
    token = tl.program_id(0)
    if lengths[0] is None:
        sequence = token // tl.minimum(extent, capacity)
        first_token, start, end = span_of(sequence, lengths, extent)
        position = end - 1 - token % tl.minimum(extent, capacity)
        token = first_token + (position - start)
    else:
        sequence = place_of(token, lengths[0], None, sequences, extent, extent)[0]
        first_token, start, end = span_of(sequence, lengths, extent)
        position = start + (token - first_token)
    is_recent = (position >= tl.maximum(start, end - capacity)) & (position < end)
    page, is_written = page_of(table, sequence, position, is_recent, page_count, capacity, PAGE)
    if table is not None:
        # A table may name a page again. The later token then has the row, or the two would race.
        repeats = tl.where(is_written, (end - 1 - position) // PAGE, 0)
        for first in range(0, repeats, _PAGES_A_STEP):
            ahead = first + 1 + tl.arange(0, _PAGES_A_STEP)
            later, exists = page_of(
                table, sequence, position + ahead * PAGE, ahead <= repeats, page_count, capacity, PAGE
            )
            is_written &= tl.sum((exists & (later == page)).to(tl.int32)) == 0
    if is_written:
        channels = tl.arange(0, CHANNELS)
        inside, source = channels < WIDTH, token.to(tl.int64) * WIDTH + channels
        value, gate = tl.load(values + source, inside), tl.load(gates + source, inside)
        gate += load_float(address_2d(ape, position % RATIO, channels), inside)
        tl.store(address_3d(state, page, position % PAGE, channels), value, inside)
        tl.store(address_3d(state, page, position % PAGE, WIDTH + channels), gate, inside)
