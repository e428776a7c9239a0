"""Joining softmaxes that were taken over separate sets of keys.

A split's state is its largest score and its sum of exponentials. They are kept apart, since in a row masked by a
dtype's minimum their log-sum-exp would absorb the sum.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_float, load_tile, store_tile


@triton.jit
def shifted_exp(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    """`exp(scores - top)`, which is 0 and not NaN in a row that has seen no key."""
    return tl.exp2((scores - tl.where(top == -INFINITY, 0.0, top)) * LOG2_E)


@triton.jit
def normalize(top: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns a weighted sum into the output, and the log-sum-exp."""
    decay, saw_nothing = 1.0, total == 0
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32)
        new_top = tl.maximum(top, sink)
        decay = shifted_exp(top, new_top)
        top, total = new_top, total * decay + shifted_exp(sink, new_top)
    total = tl.where(total == 0, 1.0, total)
    return tl.where(saw_nothing, 0.0, decay / total), top + tl.log(total)


@triton.jit(do_not_specialize=["q_len", "splits"])
def merge_splits(
    out: tl.tuple,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
    sinks: tl.tensor,
    q_len: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes some channels of one row, from all splits at once."""
    gdc_wait_and_launch(USE_GDC)
    TILES: tl.constexpr = (VALUE_SIZE + CHANNELS - 1) // CHANNELS
    row = (tl.program_id(0) // TILES).to(tl.int64)
    channels, parts = tl.program_id(0) % TILES * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, SPLITS)[:, None]
    tops = tl.load(partial_states + 2 * row * splits + parts, parts < splits, -INFINITY)
    totals = tl.load(partial_states + (2 * row + 1) * splits + parts, parts < splits, 0.0)
    inside = (parts < splits) & (channels < VALUE_SIZE)[None, :]
    sums = tl.load(partial_sums + (row * splits + parts) * VALUE_SIZE + channels[None, :], inside, 0.0)

    top, head = tl.max(tops), row // q_len % HEADS
    weights = shifted_exp(tops, top)
    factor, log_total = normalize(top, tl.sum(totals * weights), sinks, head)
    result = tl.sum(sums * weights, 0) * factor
    tl.store(address_4d(out, row // q_len // HEADS, head, row % q_len, channels), result, channels < VALUE_SIZE)
    tl.store(lse + row, log_total, tl.program_id(0) % TILES == 0)


@triton.jit(do_not_specialize=["heads", "q_len"])
def merge_pair(
    out: tl.tuple,
    lse: tl.tuple,
    out_a: tl.tuple,
    lse_a: tl.tuple,
    out_b: tl.tuple,
    lse_b: tl.tuple,
    heads: tl.tensor,
    q_len: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(q_len, ROWS)
    sequence, head = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads
    first = tl.program_id(0) % tiles * ROWS
    rows = first + tl.arange(0, ROWS)[:, None]
    log_a = load_float(address_3d(lse_a, sequence, head, rows), rows < q_len)
    log_b = load_float(address_3d(lse_b, sequence, head, rows), rows < q_len)
    a = load_tile(out_a, sequence, head, first, 0, q_len, SIZE, ROWS, PADDED).to(tl.float32)
    b = load_tile(out_b, sequence, head, first, 0, q_len, SIZE, ROWS, PADDED).to(tl.float32)

    top = tl.maximum(log_a, log_b)
    is_infinite = (top == INFINITY) & (log_a == log_a) & (log_b == log_b)
    weight_a, weight_b = shifted_exp(log_a, top), shifted_exp(log_b, top)
    factor, log_total = normalize(top, weight_a + weight_b, None, head)
    # Other libraries leave the output of a row without keys unwritten.
    weighted = tl.where(log_a == -INFINITY, 0.0, a * weight_a) + tl.where(log_b == -INFINITY, 0.0, b * weight_b)
    store_tile(out, sequence, head, first, q_len, SIZE, weighted * factor)
    # An infinite part makes its weight NaN, but the sum is known.
    tl.store(address_3d(lse, sequence, head, rows), tl.where(is_infinite, INFINITY, log_total), rows < q_len)
