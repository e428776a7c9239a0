"""From a sequence's positions to places in a cache. Nothing read from a tensor can lead outside one."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_2d


@triton.jit
def load_bound(
    vector: tl.tuple, seq: tl.tensor, default: tl.tensor, limit: tl.tensor, VOLATILE: tl.constexpr = False
) -> tl.tensor:
    """A sequence's entry in an optional vector of lengths, clipped to between 0 and `limit`."""
    bound = tl.cast(default, tl.int32)
    if vector is not None:
        entry = tl.load(vector[0] + tl.cast(seq, tl.int64) * vector[1], volatile=VOLATILE)
        bound = tl.minimum(tl.maximum(entry, 0), limit).to(tl.int32)
    return bound


@triton.jit
def pages_of(
    table: tl.tuple, seq: tl.tensor, positions: tl.tensor, inside: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """The table's entries as they are, for `locate`. `inside` must exclude positions past the table's end."""
    pages = seq
    if table is not None:
        pages = tl.load(address_2d(table, seq, positions // PAGE_SIZE), inside, -1)
    return pages


@triton.jit
def locate(
    pages: tl.tensor, positions: tl.tensor, inside: tl.tensor, num_pages: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each position's slot in its page, and whether it is `inside` and on a page that exists."""
    slots = positions
    if PAGE_SIZE is not None:
        slots = positions % PAGE_SIZE
        inside &= (pages >= 0) & (pages < num_pages)
    return slots, inside
