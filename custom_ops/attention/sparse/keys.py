"""Which keys a query sees, and where they lie. Its blocks of keys are those of its window, and then those of entries.

A cache is (rows, stride of a page, stride of a row, block table or None, its two strides, pages, capacity), and then
for latent attention (each token's first row, each token's sequence, the number of sequences), of which any may be None.
Both attention kernels call these functions, with `offs_n` in their own layouts. None branches on the kind of a block.

HAS_ENTRIES stands for `entries is not None`, which Triton 3.6 cannot ask of a tuple that holds a None.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse.tokens import clipped
from opweld.custom_ops.common.tiles import address_2d

_TABLE, _NUM_PAGES, CAPACITY = tl.constexpr(3), tl.constexpr(6), tl.constexpr(7)
_STARTS, _BATCH_IDX, _BATCH = tl.constexpr(8), tl.constexpr(9), tl.constexpr(10)


@triton.jit
def visible_keys(
    token: tl.tensor,
    position: tl.tensor,
    offs_n: tl.tensor,
    window: tl.tuple,
    entries: tl.tuple,
    indices: tl.tuple,
    counts: tl.tensor,
    window_left: tl.tensor,
    ratio: tl.tensor,
    HAS_ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """The number of blocks, and for `rows_in` the window's bounds and blocks, the entries visible and those to read."""
    BLOCK_N: tl.constexpr = offs_n.shape[0]
    first, end = tl.maximum(_origin(position, window_left), 0), tl.minimum(position + 1, window[CAPACITY])
    if window[_STARTS] is not None:
        first = clipped(tl.load(window[_STARTS] + token))
    window_blocks = (tl.maximum(end - first, 0) + BLOCK_N - 1) // BLOCK_N
    visible, listed = position * 0, position * 0
    if HAS_ENTRIES:
        visible = (position + 1) // ratio if counts is None else clipped(tl.load(counts + token))
        visible = tl.where(position < 0, 0, tl.minimum(visible, entries[CAPACITY]))
        listed = visible if indices is None else _listed(token, offs_n, indices, visible)
    return window_blocks + (listed + BLOCK_N - 1) // BLOCK_N, (first, end, window_blocks, visible, listed)


@triton.jit
def query_of(
    token: tl.tensor, seq: tl.tensor, position: tl.tensor, end: tl.tensor, window: tl.tuple, window_left: tl.tensor
) -> tl.tuple:
    """The `query` of `rows_in`. One that names a sequence which the cache does not have gets no block."""
    if window[_BATCH_IDX] is not None:
        seq = tl.load(window[_BATCH_IDX] + token)
        end = tl.where((seq >= 0) & (seq < window[_BATCH]), end, 0)
    return token, seq, _origin(position, window_left), end


@triton.jit
def _origin(position: tl.tensor, window_left: tl.tensor) -> tl.tensor:
    """The row that a mask starts at."""
    return position * 0 if window_left is None else position - window_left


@triton.jit
def _listed(token: tl.tensor, offs_n: tl.tensor, indices: tl.tuple, visible: tl.tensor) -> tl.tensor:
    """Early queries have mostly padding in their lists, which need not be at the end."""
    listed = visible * 0 + indices[3]
    if visible < listed:
        ends = offs_n * 0
        for start in range(0, listed, offs_n.shape[0]):
            found = _listed_entries(token, start + offs_n, indices, listed)
            ends = tl.where((found >= 0) & (found < visible), start + offs_n + 1, ends)
        listed = tl.max(ends, 0)
    return listed


@triton.jit
def _listed_entries(token: tl.tensor, places: tl.tensor, indices: tl.tuple, listed: tl.tensor) -> tl.tensor:
    pointers = indices[0] + token.to(tl.int64) * indices[1] + places.to(tl.int64) * indices[2]
    return tl.load(pointers, (places >= 0) & (places < listed), -1)


@triton.jit
def entries_in(
    n_block: tl.tensor, offs_n: tl.tensor, query: tl.tuple, bounds: tl.tuple, indices: tl.tuple
) -> tl.tensor:
    """The numbers of a block's entries, which are negative in a block of the window."""
    found = (n_block - bounds[2]) * offs_n.shape[0] + offs_n
    if indices is not None:
        found = _listed_entries(query[0], found, indices, bounds[4])
    return found


@triton.jit
def rows_in(
    n_block: tl.tensor,
    offs_n: tl.tensor,
    found: tl.tensor,
    query: tl.tuple,
    bounds: tl.tuple,
    window: tl.tuple,
    entries: tl.tuple,
    rotary: tl.tuple,
    mask: tl.tuple,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to a block's keys and to their rotary parts, if those lie apart, and which of the keys count.

    `query` is its token, its sequence, the first row of its unclipped window, and the block past its last.
    """
    BLOCK_N: tl.constexpr = offs_n.shape[0]
    token, seq, origin, end_block = query
    first, end, window_blocks, visible, _ = bounds
    rows = first + n_block * BLOCK_N + offs_n
    present = (rows < end) & (n_block < end_block)
    if mask is not None:
        present &= tl.load(address_2d(mask, token, rows - origin), present, 0) != 0
    pages, rows, present = _locate(window, seq, rows, present, WINDOW_PAGE)
    base, page_stride, row_stride = window[0], window[1], window[2]
    if HAS_ENTRIES:
        wanted = (found >= 0) & (found < visible) & (n_block < end_block)
        entry_pages, entry_rows, is_entry = _locate(entries, seq, found.to(tl.int32), wanted, ENTRY_PAGE)
        # A choice between two tensors of pointers would hide their alignment from Triton 3.9.
        in_window = n_block < window_blocks
        base, present = tl.where(in_window, base, entries[0]), present | is_entry
        pages, page_stride = tl.where(in_window, pages, entry_pages), tl.where(in_window, page_stride, entries[1])
        rows, row_stride = tl.where(in_window, rows, entry_rows), tl.where(in_window, row_stride, entries[2])
    pages, rows = pages.to(tl.int64), rows.to(tl.int64)
    keys = base + (pages * page_stride + rows * row_stride)
    return keys, keys if rotary is None else rotary[0] + (pages * rotary[1] + rows * rotary[2]), present


@triton.jit
def _locate(
    cache: tl.tuple, seq: tl.tensor, rows: tl.tensor, wanted: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    pages = seq
    if PAGE_SIZE is not None:
        places = seq.to(tl.int64) * cache[_TABLE + 1] + (rows // PAGE_SIZE).to(tl.int64) * cache[_TABLE + 2]
        pages, rows = tl.load(cache[_TABLE] + places, wanted, -1), rows % PAGE_SIZE
        wanted = (pages >= 0) & (pages < cache[_NUM_PAGES])
    return pages, rows, wanted
