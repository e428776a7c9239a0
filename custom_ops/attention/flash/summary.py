"""The kernels that summarise a dense mask. `fake_impls.flash` gives the summary's layout."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash import reference
from opweld.custom_ops.attention.flash.block_list import LIST_HEADER, SUMMARY_BLOCK, load_shifts, summary_offsets
from opweld.custom_ops.attention.flash.scores import in_window, load_mask
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_3d

HIDING_GAP = tl.constexpr(reference.HIDING_GAP)
HIDDEN, MASKED, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_RUN_TIME_SIZES = ["q_len", "k_len", "min_diag", "max_diag", "heads"]


@triton.jit
def _mask_values(
    mask: tl.tuple,
    mask_fill: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    extent: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the mask as additive values, and where it leaves the scores untouched."""
    entries = load_mask(mask, batch, head, offs_m, offs_n, extent[0])
    if entries.dtype.is_floating():
        values = entries.to(tl.float32)
        untouched = values == 0
    else:
        untouched = entries != 0
        values = tl.where(untouched, 0.0, -INFINITY if mask_fill is None else mask_fill)
    visible = in_window(offs_m, offs_n, extent)
    return tl.where(visible, values, -INFINITY), untouched & visible


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def find_shifts(
    summary: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    num_m_blocks = tl.cdiv(q_len, BLOCK_M)
    batch, head = tl.program_id(0) // num_m_blocks // heads, tl.program_id(0) // num_m_blocks % heads
    offs_m = tl.program_id(0) % num_m_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row_best, extent = tl.zeros((BLOCK_M, 1), tl.float32), (q_len, k_len, min_diag, max_diag)
    # A plain boolean mask holds nothing but 0 and -inf, so it need not be read.
    if mask_fill is not None or mask[0].dtype.element_ty.is_floating():
        firsts = _mask_values(mask, mask_fill, batch, head, offs_m, tl.arange(0, SUMMARY_BLOCK)[None, :], extent)[0]
        row_best = tl.max(firsts, 1, keep_dims=True)
        if tl.min((row_best >= 0).to(tl.int32)) == 0:  # Most rows show at once that they have no shift.
            best = tl.full((BLOCK_M, BLOCK_N), -INFINITY, tl.float32)
            for start_n in range(0, k_len, BLOCK_N):
                offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
                best = tl.maximum(best, _mask_values(mask, mask_fill, batch, head, offs_m, offs_n, extent)[0])
            row_best = tl.max(best, 1, keep_dims=True)
    shifts = tl.where((row_best < 0) & (row_best > -INFINITY), row_best, 0.0)
    _, first = summary_offsets(q_len, k_len)
    tl.store(address_3d(summary, batch, head, first + offs_m), shifts.to(tl.int32, bitcast=True), offs_m < q_len)


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def classify_blocks(
    kinds: tl.tensor,
    summary: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    q_blocks, k_blocks = tl.cdiv(q_len, SUMMARY_BLOCK), tl.cdiv(k_len, SUMMARY_BLOCK)
    block_row = tl.program_id(0) // k_blocks
    batch, head = block_row // q_blocks // heads, block_row // q_blocks % heads
    offs_n = tl.program_id(0) % k_blocks * SUMMARY_BLOCK + tl.arange(0, SUMMARY_BLOCK)[None, :]
    extent = (q_len, k_len, min_diag, max_diag)
    first_row = block_row % q_blocks * SUMMARY_BLOCK
    least = _kinds_of_entries(summary, mask, mask_fill, batch, head, first_row, offs_n, extent, BLOCK_M)
    most, kind = least, _common_kind(least, least)
    if kind != MASKED:  # Of a bias, the first rows tell.
        for start_m in range(first_row + BLOCK_M, tl.minimum(first_row + SUMMARY_BLOCK, q_len), BLOCK_M):
            entries = _kinds_of_entries(summary, mask, mask_fill, batch, head, start_m, offs_n, extent, BLOCK_M)
            least, most = tl.minimum(least, entries), tl.maximum(most, entries)
        kind = _common_kind(least, most)
    tl.store(kinds + tl.program_id(0), kind)


@triton.jit
def _kinds_of_entries(
    summary: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    start_m: tl.tensor,
    offs_n: tl.tensor,
    extent: tl.tuple,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    # Rows past the end repeat the last one, which changes neither extreme.
    offs_m = tl.minimum(start_m + tl.arange(0, BLOCK_M)[:, None], extent[0] - 1)
    values, untouched = _mask_values(mask, mask_fill, batch, head, offs_m, offs_n, extent)
    # Written so that a NaN counts as needed, and reaches the output as it would in eager mode.
    hidden = values - load_shifts(summary, batch, head, offs_m, extent) < -HIDING_GAP
    return tl.where(untouched, FULL, tl.where(hidden, HIDDEN, MASKED))


@triton.jit
def _common_kind(least: tl.tensor, most: tl.tensor) -> tl.tensor:
    highest = tl.max(most)
    return tl.where(tl.min(least) == highest, highest, MASKED)


@triton.jit(do_not_specialize=["q_len", "k_len", "heads"])
def list_blocks(
    summary: tl.tuple, kinds: tl.tensor, q_len: tl.tensor, k_len: tl.tensor, heads: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """One program for each row of blocks, then one for each column."""
    q_blocks, k_blocks = tl.cdiv(q_len, SUMMARY_BLOCK), tl.cdiv(k_len, SUMMARY_BLOCK)
    flat_head, line = tl.program_id(0) // (q_blocks + k_blocks), tl.program_id(0) % (q_blocks + k_blocks)
    is_row = line < q_blocks
    line = tl.where(is_row, line, line - q_blocks).to(tl.int64)
    blocks, stride = tl.where(is_row, k_blocks, q_blocks), tl.where(is_row, 1, k_blocks)
    kinds += flat_head.to(tl.int64) * q_blocks * k_blocks + tl.where(is_row, line * k_blocks, line)
    offset = tl.where(is_row, 0, summary_offsets(q_len, k_len)[0]) + line * (LIST_HEADER + blocks)
    block_list = address_3d(summary, flat_head // heads, flat_head % heads, offset)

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
            block_list + LIST_HEADER + tl.where(listed == 1, before, blocks - 1 - (index - before)),
            index,
            index < blocks,
        )
        count += tl.sum(listed)
    tl.store(block_list, run_end - longest)
    tl.store(block_list + 1, run_end)
    tl.store(block_list + 2, count)
