"""A gather of rows, and its gradient without atomics.

Scattering gradients with atomic adds would sum each row in a different order on every run. Instead the indices are
sorted stably, so that the uses of a row are a run of places in `order`, and each row of the table gathers its own. It
is written once, in its own dtype, and rows that nobody used need no separate zeroing.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.matrices import locate_tile
from opweld.custom_ops.common.tiles import address_2d, load_float


@triton.jit
def look_up(
    out: tl.tensor,
    indices: tl.tuple,
    table: tl.tuple,
    sizes: tl.tuple,
    table_rows: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _, rows, columns, inside = locate_tile(sizes, ROWS, COLUMNS)
    named = tl.load(indices[0] + rows * indices[1], rows < sizes[0], -1)
    values = tl.load(address_2d(table, named, columns), inside & (named >= 0) & (named < table_rows), 0)
    tl.store(out + rows * sizes[1] + columns, values, inside)


@triton.jit
def _add_runs(
    totals: tl.tensor,
    source: tl.tuple,
    order: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Adds to each row of the tile the rows `order[begin:end]` of `source`, or without an order `begin:end`."""
    for step in range(tl.max(end - begin)):
        places = begin + step
        rows = places if order is None else tl.load(order + places, places < end, 0)
        totals += load_float(address_2d(source, rows, columns), (places < end) & (columns < width))
    return totals


@triton.jit
def sum_blocks(
    block_sums: tl.tuple,
    grad: tl.tuple,
    keys: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the blocks of places that lie within one run. No other block's sum is written or read."""
    _, blocks, columns, inside = locate_tile(sizes, ROWS, COLUMNS)
    begin, exists = blocks * BLOCK, blocks < sizes[0]
    is_one_run = tl.load(keys + begin, exists, 0) == tl.load(keys + begin + BLOCK - 1, exists, 1)
    end = tl.where(is_one_run, begin + BLOCK, begin)
    totals = _add_runs(tl.zeros((ROWS, COLUMNS), tl.float32), grad, order, begin, end, columns, sizes[1])
    tl.store(address_2d(block_sums, blocks, columns), totals, inside & is_one_run)


@triton.jit(do_not_specialize=["padding_row"])
def sum_uses(
    grad_table: tl.tensor,
    block_sums: tl.tuple,
    grad: tl.tuple,
    starts: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    padding_row: tl.tensor,
    AVERAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's run is a head, any whole blocks, and a tail."""
    _, rows, columns, inside = locate_tile(sizes, ROWS, COLUMNS)
    learns = (rows < sizes[0]) & (rows != padding_row)
    begin, end = tl.load(starts + rows, learns, 0), tl.load(starts + rows + 1, learns, 0)
    head_end = tl.minimum(tl.cdiv(begin, BLOCK) * BLOCK, end)
    tail_begin = tl.maximum(end // BLOCK * BLOCK, head_end)

    totals = _add_runs(tl.zeros((ROWS, COLUMNS), tl.float32), grad, order, begin, head_end, columns, sizes[1])
    totals = _add_runs(totals, block_sums, None, head_end // BLOCK, tail_begin // BLOCK, columns, sizes[1])
    totals = _add_runs(totals, grad, order, tail_begin, end, columns, sizes[1])
    if AVERAGE:
        totals /= tl.maximum(end - begin, 1).to(tl.float32)
    tl.store(grad_table + rows * sizes[1] + columns, totals, inside)
