"""Which blocks a program visits.

A program owns one block of queries (or of keys) and loops over the other side's blocks. Its full blocks are one run
that is wholly visible, and take no masking at all. Its mask blocks are masked element by element. Hidden blocks are
neither. They are found by arithmetic on the local window, or read from a block list in the mask's summary.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_3d
from opweld.fake_impls import flash as layout

SUMMARY_BLOCK = tl.constexpr(layout.SUMMARY_BLOCK)
LIST_HEADER = tl.constexpr(layout.LIST_HEADER)


@triton.jit
def summary_offsets(q_len: tl.tensor, k_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the block lists of a summary's columns begin, and where its shifts do."""
    q_blocks, k_blocks = tl.cdiv(q_len, SUMMARY_BLOCK).to(tl.int64), tl.cdiv(k_len, SUMMARY_BLOCK).to(tl.int64)
    column_lists = q_blocks * (LIST_HEADER + k_blocks)
    return column_lists, column_lists + k_blocks * (LIST_HEADER + q_blocks)


@triton.jit
def load_shifts(summary: tl.tuple, batch: tl.tensor, head: tl.tensor, offs_m: tl.tensor, extent: tl.tuple) -> tl.tensor:
    if summary is None:
        shifts = (offs_m * 0).to(tl.float32)  # In the rows' layout, which Gluon needs.
    else:
        _, first = summary_offsets(extent[0], extent[1])
        bits = tl.load(address_3d(summary, batch, head, first + offs_m), offs_m < extent[0], 0)
        shifts = bits.to(tl.float32, bitcast=True)
    return shifts


@triton.jit
def find_blocks(
    summary: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    extent: tl.tuple,
    OWN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For the OWN_BLOCK positions from `start`: the numbers of full blocks and of mask blocks, and where they are."""
    q_len, k_len, min_diag, max_diag = extent
    if OWNS_KEYS:
        own_length, length, min_diag, max_diag = k_len, q_len, -max_diag, -min_diag
    else:
        own_length, length = q_len, k_len

    if summary is None:
        last = tl.minimum(start + OWN_BLOCK, own_length) - 1
        begin = tl.maximum(start + min_diag, 0) // BLOCK
        end = tl.maximum(tl.cdiv(_clip(last + max_diag + 1, 0, length), BLOCK), begin)
        full_begin = _clip(tl.cdiv(last + min_diag, BLOCK), begin, end)
        full_end = _clip(tl.minimum(start + max_diag + 1, length) // BLOCK, full_begin, end)
        mask_count = (full_begin - begin) + (end - full_end)
        blocks = (full_end - full_begin, mask_count, full_begin, begin, full_end)
    else:
        # A summary is an argument like any other, so nothing read from it may lead outside a tensor.
        SPLIT: tl.constexpr = SUMMARY_BLOCK // BLOCK
        num_blocks = tl.cdiv(length, SUMMARY_BLOCK)
        offset = (start // SUMMARY_BLOCK).to(tl.int64) * (LIST_HEADER + num_blocks)
        if OWNS_KEYS:
            offset += summary_offsets(q_len, k_len)[0]
        block_list = address_3d(summary, batch, head, offset)
        full_begin = _clip(tl.load(block_list), 0, num_blocks) * SPLIT
        full_end = _clip(tl.load(block_list + 1), 0, num_blocks) * SPLIT
        mask_count = _clip(tl.load(block_list + 2), 0, num_blocks) * SPLIT
        blocks = (full_end - full_begin, mask_count, full_begin, block_list + LIST_HEADER, num_blocks)
    return blocks


@triton.jit
def block_start(blocks: tl.tuple, step: tl.tensor, BLOCK: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """The first position of the `step`th full block or mask block."""
    step = tl.cast(step, tl.int32)
    if not MASKED:
        index = blocks[2] + step
    elif blocks[3].dtype.is_ptr():
        SPLIT: tl.constexpr = SUMMARY_BLOCK // BLOCK
        block = tl.load(blocks[3] + step // SPLIT, step < blocks[1], 0)
        index = _clip(block, 0, blocks[4] - 1) * SPLIT + step % SPLIT
    else:
        index = blocks[3] + step
        index = tl.where(index < blocks[2], index, index - blocks[2] + blocks[4])
    return index * BLOCK


@triton.jit
def _clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)
