"""Which keys a query sees, and where they lie. Its tiles of keys are those of its window, and then those of entries.

A cache is (rows, stride of a page, stride of a row, block table or None, its two strides, pages, capacity). Both
attention kernels call these functions, with lanes in their own layouts. None of them branches on the kind of a tile.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse.tokens import clipped

_TABLE, _PAGE_COUNT, CAPACITY = tl.constexpr(3), tl.constexpr(6), tl.constexpr(7)


@triton.jit
def reach_of(
    token: tl.tensor,
    position: tl.tensor,
    lanes: tl.tensor,
    window: tl.tuple,
    entries: tl.tuple,
    indices: tl.tuple,
    counts: tl.tensor,
    reach_back: tl.tensor,
    ratio: tl.tensor,
    HAS_ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """The number of tiles, and for `rows_in` the window's bounds and tiles, the entries visible and those to read."""
    KEYS: tl.constexpr = lanes.shape[0]
    first, past = tl.maximum(position - reach_back, 0), tl.minimum(position + 1, window[CAPACITY])
    window_tiles = (tl.maximum(past - first, 0) + KEYS - 1) // KEYS
    visible, listed = position * 0, position * 0
    if HAS_ENTRIES:
        visible = (position + 1) // ratio if counts is None else clipped(tl.load(counts + token))
        visible = tl.where(position < 0, 0, tl.minimum(visible, entries[CAPACITY]))
        listed = visible if indices is None else _listed(token, lanes, indices, visible)
    return window_tiles + (listed + KEYS - 1) // KEYS, (first, past, window_tiles, visible, listed)


@triton.jit
def _listed(token: tl.tensor, lanes: tl.tensor, indices: tl.tuple, visible: tl.tensor) -> tl.tensor:
    """Early queries have mostly padding in their lists, which need not be at the end."""
    listed = visible * 0 + indices[3]
    if visible < listed:
        ends = lanes * 0
        for start in range(0, listed, lanes.shape[0]):
            found = _listed_entries(token, start + lanes, indices, listed)
            ends = tl.where((found >= 0) & (found < visible), start + lanes + 1, ends)
        listed = tl.reduce(ends, 0, _greater)
    return listed


@triton.jit
def _greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _listed_entries(token: tl.tensor, slots: tl.tensor, indices: tl.tuple, listed: tl.tensor) -> tl.tensor:
    pointers = indices[0] + token.to(tl.int64) * indices[1] + slots.to(tl.int64) * indices[2]
    return tl.load(pointers, (slots >= 0) & (slots < listed), -1)


@triton.jit
def entries_in(tile: tl.tensor, lanes: tl.tensor, query: tl.tuple, reach: tl.tuple, indices: tl.tuple) -> tl.tensor:
    """The numbers of a tile's entries, which are negative in a tile of the window."""
    found = (tile - reach[2]) * lanes.shape[0] + lanes
    if indices is not None:
        found = _listed_entries(query[0], found, indices, reach[4])
    return found


@triton.jit
def rows_in(
    tile: tl.tensor,
    lanes: tl.tensor,
    found: tl.tensor,
    query: tl.tuple,
    reach: tl.tuple,
    window: tl.tuple,
    entries: tl.tuple,
    rotary: tl.tuple,
    mask: tl.tuple,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to a tile's keys and to their rotary parts, if those lie apart, and which of the keys count.

    `query` is its token, its sequence, the first row of its unclipped window, and the tile past its last.
    """
    KEYS: tl.constexpr = lanes.shape[0]
    token, sequence, origin, past_tile = query
    first, past, window_tiles, visible, _ = reach
    rows = first + tile * KEYS + lanes
    present = (rows < past) & (tile < past_tile)
    if mask is not None:
        present &= (
            tl.load(mask[0] + token.to(tl.int64) * mask[1] + (rows - origin).to(tl.int64) * mask[2], present, 0) != 0
        )
    pages, rows, present = _locate(window, sequence, rows, present, WINDOW_PAGE)
    base, page_stride, row_stride = window[0], window[1], window[2]
    if HAS_ENTRIES:
        wanted = (found >= 0) & (found < visible) & (tile < past_tile)
        entry_pages, entry_rows, is_entry = _locate(entries, sequence, found.to(tl.int32), wanted, ENTRY_PAGE)
        # A choice between two tensors of pointers would hide their alignment from Triton 3.9.
        in_window = tile < window_tiles
        base, present = tl.where(in_window, base, entries[0]), present | is_entry
        pages, page_stride = tl.where(in_window, pages, entry_pages), tl.where(in_window, page_stride, entries[1])
        rows, row_stride = tl.where(in_window, rows, entry_rows), tl.where(in_window, row_stride, entries[2])
    pages, rows = pages.to(tl.int64), rows.to(tl.int64)
    keys = base + (pages * page_stride + rows * row_stride)
    return keys, keys if rotary is None else rotary[0] + (pages * rotary[1] + rows * rotary[2]), present


@triton.jit
def _locate(
    cache: tl.tuple, sequence: tl.tensor, rows: tl.tensor, wanted: tl.tensor, PAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    pages = sequence
    if PAGE is not None:
        places = sequence.to(tl.int64) * cache[_TABLE + 1] + (rows // PAGE).to(tl.int64) * cache[_TABLE + 2]
        pages, rows = tl.load(cache[_TABLE] + places, wanted, -1), rows % PAGE
        wanted = (pages >= 0) & (pages < cache[_PAGE_COUNT])
    return pages, rows, wanted
