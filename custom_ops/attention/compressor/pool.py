"""From projected tokens to entries: a softmax over each channel's slots, the norm and the rotation."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.compressor.spans import owner_of, span_of
from opweld.custom_ops.attention.compressor.state import page_of
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float


@triton.jit(do_not_specialize=["sequences", "extent", "page_count", "capacity"])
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
    sequences: tl.tensor,
    extent: tl.tensor,
    page_count: tl.tensor,
    capacity: tl.tensor,
    eps: tl.tensor,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOWS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    SLOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    # Backwards, since the last rows of the projections are the ones still in L2.
    row = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, index = owner_of(row, lengths, sequences, extent, RATIO)
    first_token, start, end = span_of(sequence, lengths, extent)
    channels = tl.arange(0, CHANNELS)
    entry = tl.zeros((CHANNELS,), tl.float32)
    if index < end // RATIO - start // RATIO:
        peak, total = tl.full((CHANNELS,), -INFINITY, tl.float32), tl.zeros((CHANNELS,), tl.float32)
        for first_slot in range(0, WINDOWS * RATIO, SLOTS):
            slots = first_slot + tl.arange(0, SLOTS)[:, None]
            positions = (start // RATIO + index + 1 - WINDOWS) * RATIO + slots
            columns, inside = slots // RATIO * SIZE + channels[None, :], channels[None, :] < SIZE
            is_slot = (slots < WINDOWS * RATIO) & (positions >= 0)
            value = tl.zeros((SLOTS, CHANNELS), tl.float32)
            gate = tl.where(inside, -INFINITY, value)
            if state is not None:
                pages, is_kept = page_of(
                    table, sequence, positions, is_slot & (positions < start), page_count, capacity, PAGE
                )
                kept, rows = is_kept & inside, positions % PAGE
                value = tl.load(address_3d(state, pages, rows, columns), kept, value)
                gate = tl.load(address_3d(state, pages, rows, WINDOWS * SIZE + columns), kept, gate)
            is_new = is_slot & (positions >= start) & inside
            source = (first_token + (positions - start)).to(tl.int64) * (WINDOWS * SIZE) + columns
            value, gate = tl.load(values + source, is_new, value), tl.load(gates + source, is_new, gate)
            gate += load_float(address_2d(ape, slots % RATIO, columns), is_new)

            new_peak = tl.maximum(peak, tl.max(gate, 0))
            shift = tl.where(new_peak == -INFINITY, 0.0, new_peak)
            shares, decay = tl.exp(gate - shift[None, :]), tl.exp(peak - shift)
            entry, total = entry * decay + tl.sum(shares * value, 0), total * decay + tl.sum(shares, 0)
            peak = new_peak
        entry = tl.where(channels < SIZE, tl.div_rn(entry, total), 0.0)
        entry *= tl.rsqrt(tl.sum(entry * entry) / SIZE + eps) * load_float(norm_weight + channels, channels < SIZE)
        if ROTARY > 0:
            entry = _rotated(entry, sin, cos, row, SIZE, ROTARY)
    tl.store(out + row.to(tl.int64) * SIZE + channels, entry, channels < SIZE)


@triton.jit
def _rotated(
    entry: tl.tensor, sin: tl.tuple, cos: tl.tuple, row: tl.tensor, SIZE: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    angles = tl.arange(0, entry.shape[0]) - (SIZE - ROTARY)
    is_rotary = (angles >= 0) & (angles < ROTARY)
    even, odd = entry.reshape(entry.shape[0] // 2, 2).split()
    turned = tl.join(-odd, even).reshape(entry.shape) * load_float(address_2d(sin, row, angles), is_rotary)
    return tl.where(is_rotary, entry * load_float(address_2d(cos, row, angles), is_rotary) + turned, entry)
