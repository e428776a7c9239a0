"""From the rows of `sabi` to block lists that the attention kernel can follow without a check.

A list is the number of keys that a block of queries sees, and then the distinct blocks that hold them, in ascending
order. So only the very last tile can be partial, and programs that run together meet a key at about the same time.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_4d


@triton.jit
def load_length(lengths: tl.tuple, sequence: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    length = capacity
    if lengths is not None:
        given = tl.load(lengths[0] + tl.cast(sequence, tl.int64) * lengths[1])
        length = tl.minimum(tl.maximum(given, 0), capacity).to(tl.int32)
    return length


@triton.jit
def locate_list(block_lists: tl.tensor, row: tl.tensor, k_len: tl.tensor, KEY_BLOCK: tl.constexpr) -> tl.tensor:
    return block_lists + row.to(tl.int64) * (1 + tl.cdiv(k_len, KEY_BLOCK))


@triton.jit(do_not_specialize=["heads", "q_blocks", "entries", "k_len"])
def list_blocks(
    block_lists: tl.tensor,
    sabi: tl.tuple,
    k_lengths: tl.tuple,
    heads: tl.tensor,
    q_blocks: tl.tensor,
    entries: tl.tensor,
    k_len: tl.tensor,
    KEY_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program collects the blocks that one row lists, STEP of them at a time."""
    gdc_wait_and_launch(USE_GDC)
    row, lanes = tl.program_id(0), tl.arange(0, STEP)
    batch, head = row // q_blocks // heads, row // q_blocks % heads
    length = load_length(k_lengths, batch, k_len)
    blocks = tl.cdiv(length, KEY_BLOCK)
    block_list = locate_list(block_lists, row, k_len, KEY_BLOCK)

    collected, keys = tl.zeros((), tl.int32), tl.zeros((STEP,), tl.int32)
    for first in range(0, blocks, STEP):
        block, kept = first + lanes, tl.zeros((STEP,), tl.int32)
        for start in range(0, entries, STEP):
            is_entry = start + lanes < entries
            listed = tl.load(address_4d(sabi, batch, head, row % q_blocks, start + lanes), is_entry, 0).to(tl.int64)
            inside = is_entry & (listed >= first) & (listed < tl.minimum(first + STEP, blocks))
            kept |= (tl.histogram((listed - first).to(tl.int32), STEP, inside) > 0).to(tl.int32)
        tl.store(block_list + collected + tl.cumsum(kept, 0), block, kept != 0)
        collected += tl.sum(kept)
        keys += kept * tl.minimum(length - block * KEY_BLOCK, KEY_BLOCK)
    tl.store(block_list, tl.sum(keys))
