"""The kernels that summarise a dense mask. `fake_impls.attention` gives the summary's layout."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash import reference
from opweld.custom_ops.attention.flash.scores import in_band, load_mask
from opweld.custom_ops.attention.flash.tile_walk import PLAN_HEADER, SUMMARY_BLOCK, load_shifts, summary_offsets
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_3d

HIDING_GAP = tl.constexpr(reference.HIDING_GAP)
HIDDEN, EDGE, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_RUN_TIME_SIZES = ["q_len", "k_len", "lowest", "highest", "heads"]


@triton.jit
def _mask_values(
    mask: tl.tuple,
    mask_fill: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    extent: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the mask as additive values, and where it leaves the scores untouched."""
    entries = load_mask(mask, batch, head, rows, columns, extent[0])
    if entries.dtype.is_floating():
        values = entries.to(tl.float32)
        untouched = values == 0
    else:
        untouched = entries != 0
        values = tl.where(untouched, 0.0, -INFINITY if mask_fill is None else mask_fill)
    visible = in_band(rows, columns, extent)
    return tl.where(visible, values, -INFINITY), untouched & visible


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def find_shifts(
    summary: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(q_len, ROWS)
    batch, head = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    best = tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
    # A plain boolean mask holds nothing but 0 and -inf, so it need not be read.
    if mask_fill is not None or mask[0].dtype.element_ty.is_floating():
        for start in range(0, k_len, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            values, _ = _mask_values(mask, mask_fill, batch, head, rows, columns, (q_len, k_len, lowest, highest))
            best = tl.maximum(best, values)
    row_best = tl.max(best, 1, keep_dims=True)
    shifts = tl.where((row_best < 0) & (row_best > -INFINITY), row_best, 0.0)
    _, first = summary_offsets(q_len, k_len)
    tl.store(address_3d(summary, batch, head, first + rows), shifts.to(tl.int32, bitcast=True), rows < q_len)


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def classify_blocks(
    kinds: tl.tensor,
    summary: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    q_blocks, k_blocks = tl.cdiv(q_len, SUMMARY_BLOCK), tl.cdiv(k_len, SUMMARY_BLOCK)
    block_row = tl.program_id(0) // k_blocks
    batch, head = block_row // q_blocks // heads, block_row // q_blocks % heads
    columns = tl.program_id(0) % k_blocks * SUMMARY_BLOCK + tl.arange(0, SUMMARY_BLOCK)[None, :]
    extent = (q_len, k_len, lowest, highest)
    least, most = tl.full((ROWS,), FULL, tl.int32), tl.full((ROWS,), HIDDEN, tl.int32)
    first_row = block_row % q_blocks * SUMMARY_BLOCK
    for first in range(first_row, tl.minimum(first_row + SUMMARY_BLOCK, q_len), ROWS):
        # Rows past the end repeat the last one, which changes neither extreme.
        rows = tl.minimum(first + tl.arange(0, ROWS)[:, None], q_len - 1)
        values, untouched = _mask_values(mask, mask_fill, batch, head, rows, columns, extent)
        # Written so that a NaN counts as needed, and reaches the output as it would in eager mode.
        hidden = values - load_shifts(summary, batch, head, rows, extent) < -HIDING_GAP
        entries = tl.where(untouched, FULL, tl.where(hidden, HIDDEN, EDGE))
        least, most = tl.minimum(least, tl.min(entries, 1)), tl.maximum(most, tl.max(entries, 1))
    tl.store(kinds + tl.program_id(0), tl.where(tl.min(least) == tl.max(most), tl.max(most), EDGE))


@triton.jit(do_not_specialize=["q_len", "k_len", "heads"])
def plan_lines(
    summary: tl.tuple, kinds: tl.tensor, q_len: tl.tensor, k_len: tl.tensor, heads: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """One program for each row of blocks, then one for each column."""
    q_blocks, k_blocks = tl.cdiv(q_len, SUMMARY_BLOCK), tl.cdiv(k_len, SUMMARY_BLOCK)
    flat_head, line = tl.program_id(0) // (q_blocks + k_blocks), tl.program_id(0) % (q_blocks + k_blocks)
    is_row = line < q_blocks
    line = tl.where(is_row, line, line - q_blocks).to(tl.int64)
    blocks, stride = tl.where(is_row, k_blocks, q_blocks), tl.where(is_row, 1, k_blocks)
    kinds += flat_head.to(tl.int64) * q_blocks * k_blocks + tl.where(is_row, line * k_blocks, line)
    offset = tl.where(is_row, 0, summary_offsets(q_len, k_len)[0]) + line * (PLAN_HEADER + blocks)
    plan = address_3d(summary, flat_head // heads, flat_head % heads, offset)

    lanes = tl.arange(0, BLOCKS)
    longest, run_end, last_gap = 0, 0, -1
    for first in range(0, blocks, BLOCKS):
        index = first + lanes
        gaps = tl.where(tl.load(kinds + index * stride, index < blocks, HIDDEN) == FULL, last_gap, index)
        latest_gaps = tl.max(tl.where(lanes[None, :] <= lanes[:, None], gaps[None, :], last_gap), 1)
        run, end = tl.max(index - latest_gaps, 0, return_indices=True)
        run_end = tl.where(run > longest, first + end + 1, run_end)
        longest, last_gap = tl.maximum(longest, run), tl.max(latest_gaps)

    count = 0
    for first in range(0, blocks, BLOCKS):
        index = first + lanes
        needed = tl.load(kinds + index * stride, index < blocks, HIDDEN) != HIDDEN
        listed = (needed & ((index < run_end - longest) | (index >= run_end))).to(tl.int32)
        before = count + tl.cumsum(listed, 0) - listed
        tl.store(
            plan + PLAN_HEADER + tl.where(listed == 1, before, blocks - 1 - (index - before)), index, index < blocks
        )
        count += tl.sum(listed)
    tl.store(plan, run_end - longest)
    tl.store(plan + 1, run_end)
    tl.store(plan + 2, count)
