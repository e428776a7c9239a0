"""From a sequence's positions to places in a cache. Nothing read from a tensor can lead outside one."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_2d


@triton.jit
def load_bound(vector: tl.tuple, sequence: tl.tensor, default: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A sequence's entry in an optional vector of lengths, clipped to between 0 and `most`."""
    bound = tl.cast(default, tl.int32)
    if vector is not None:
        entry = tl.load(vector[0] + tl.cast(sequence, tl.int64) * vector[1])
        bound = tl.minimum(tl.maximum(entry, 0), most).to(tl.int32)
    return bound


@triton.jit
def pages_of(
    table: tl.tuple, sequence: tl.tensor, positions: tl.tensor, inside: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """The table's entries as they are, for `locate`. `inside` must exclude positions past the table's end."""
    pages = sequence
    if table is not None:
        pages = tl.load(address_2d(table, sequence, positions // PAGE), inside, -1)
    return pages


@triton.jit
def locate(
    pages: tl.tensor, positions: tl.tensor, inside: tl.tensor, page_count: tl.tensor, PAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each position's slot in its page, and whether it is `inside` and on a page that exists."""
    slots = positions
    if PAGE is not None:
        slots = positions % PAGE
        inside &= (pages >= 0) & (pages < page_count)
    return slots, inside
