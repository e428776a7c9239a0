"""From projected tokens to entries: a softmax over each channel's slots, the RMS norm and RoPE."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.compressor.spans import owner_of, span_of
from opweld.custom_ops.attention.compressor.state import page_of
from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float


@triton.jit(do_not_specialize=["num_seqs", "extent", "num_pages", "capacity"])
def pool(
    out: tl.tensor,
    state: tl.tuple,
    table: tl.tuple,
    values: tl.tensor,
    gates: tl.tensor,
    ape: tl.tuple,
    norm_weight: tl.tensor,
    sin: tl.tuple,
    cos: tl.tuple,
    lengths: tl.tuple,
    num_seqs: tl.tensor,
    extent: tl.tensor,
    num_pages: tl.tensor,
    capacity: tl.tensor,
    eps: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOWS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # Backwards, since the last rows of the projections are the ones still in L2.
    row = tl.num_programs(0) - 1 - tl.program_id(0)
    seq, index = owner_of(row, lengths, num_seqs, extent, RATIO)
    first_token, start, end = span_of(seq, lengths, extent)
    offs_d = tl.arange(0, BLOCK_D)
    entry = tl.zeros((BLOCK_D,), tl.float32)
    if index < end // RATIO - start // RATIO:
        row_max, row_sum = tl.full((BLOCK_D,), -INFINITY, tl.float32), tl.zeros((BLOCK_D,), tl.float32)
        for first_slot in range(0, WINDOWS * RATIO, BLOCK_N):
            slots = first_slot + tl.arange(0, BLOCK_N)[:, None]
            positions = (start // RATIO + index + 1 - WINDOWS) * RATIO + slots
            columns, inside = slots // RATIO * SIZE + offs_d[None, :], offs_d[None, :] < SIZE
            is_slot = (slots < WINDOWS * RATIO) & (positions >= 0)
            value = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
            gate = tl.where(inside, -INFINITY, value)
            if state is not None:
                pages, is_kept = page_of(
                    table, seq, positions, is_slot & (positions < start), num_pages, capacity, PAGE_SIZE
                )
                kept, rows = is_kept & inside, positions % PAGE_SIZE
                value = tl.load(address_3d(state, pages, rows, columns), kept, value)
                gate = tl.load(address_3d(state, pages, rows, WINDOWS * SIZE + columns), kept, gate)
            is_new = is_slot & (positions >= start) & inside
            source = (first_token + (positions - start)).to(tl.int64) * (WINDOWS * SIZE) + columns
            value, gate = tl.load(values + source, is_new, value), tl.load(gates + source, is_new, gate)
            gate += load_float(address_2d(ape, slots % RATIO, columns), is_new)

            p, alpha, row_max, row_sum = online_softmax(gate, None, row_max, row_sum, LOG2_E, AXIS=0)
            entry = entry * alpha + tl.sum(p * value, 0)
        entry = tl.where(offs_d < SIZE, tl.div_rn(entry, row_sum), 0.0)
        entry *= tl.rsqrt(tl.sum(entry * entry) / SIZE + eps) * load_float(norm_weight + offs_d, offs_d < SIZE)
        if ROTARY_DIM > 0:
            entry = _rope(entry, sin, cos, row, SIZE, ROTARY_DIM)
    tl.store(out + row.to(tl.int64) * SIZE + offs_d, entry, offs_d < SIZE)


@triton.jit
def _rope(
    entry: tl.tensor, sin: tl.tuple, cos: tl.tuple, row: tl.tensor, SIZE: tl.constexpr, ROTARY_DIM: tl.constexpr
) -> tl.tensor:
    angles = tl.arange(0, entry.shape[0]) - (SIZE - ROTARY_DIM)
    is_rotary = (angles >= 0) & (angles < ROTARY_DIM)
    even, odd = entry.reshape(entry.shape[0] // 2, 2).split()
    turned = tl.join(-odd, even).reshape(entry.shape) * load_float(address_2d(sin, row, angles), is_rotary)
    return tl.where(is_rotary, entry * load_float(address_2d(cos, row, angles), is_rotary) + turned, entry)
