"""Both projections and their gate functions in one launch. `gates` is (g, beta, A_log, dt_bias)."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import softplus
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.layers.norm.prologue import inverse_deviation, load_gained

_G, _BETA, _A_LOG, _DT_BIAS = (tl.constexpr(position) for position in range(4))
# Channels from one prefetch to the next: 64 bytes of 16-bit weights.
_PREFETCH_STEP = tl.constexpr(32)


@triton.jit
def gates_of_few_tokens(
    gates: tl.tuple,
    normed: tl.tensor,
    x: tl.tuple,
    norm: tl.tuple,
    a_weight: tl.tuple,
    b_weight: tl.tuple,
    head_count: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARE: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program for each token and head. A token's programs each write SHARE channels of its norm."""
    row, head = (tl.program_id(0) // head_count).to(tl.int64), tl.program_id(0) % head_count
    ahead = tl.minimum(tl.arange(0, DEPTH // _PREFETCH_STEP) * _PREFETCH_STEP, INPUTS - 1)
    prefetch(address_2d(a_weight, head, ahead), USE_GDC)
    prefetch(address_2d(b_weight, head, ahead), USE_GDC)
    prefetch(gates[_A_LOG] + head, USE_GDC)
    prefetch(gates[_DT_BIAS] + head, USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    rate, shift = _load_decay(gates, head, head_count)
    if normed is not None:
        share = head * SHARE + tl.arange(0, SHARE)
        gained, _ = load_gained(x, norm, row, share, INPUTS)
    a, b, squares = tl.zeros((DEPTH,), tl.float32), tl.zeros((DEPTH,), tl.float32), tl.zeros((DEPTH,), tl.float32)
    for depth in range(0, INPUTS, DEPTH):
        channels = depth + tl.arange(0, DEPTH)
        a_row = tl.load(address_2d(a_weight, head, channels), channels < INPUTS, 0.0)
        b_row = tl.load(address_2d(b_weight, head, channels), channels < INPUTS, 0.0)
        values, new_squares = load_gained(x, norm, row, channels, INPUTS)
        a += values * a_row.to(tl.float32)
        b += values * b_row.to(tl.float32)
        squares += new_squares
    inverse = inverse_deviation(squares, norm, INPUTS)
    if normed is not None:
        tl.store(normed + row * INPUTS + share, gained * inverse, share < INPUTS)
    _store_gates(gates, tl.program_id(0), tl.sum(a) * inverse, tl.sum(b) * inverse, rate, shift, None)


@triton.jit(do_not_specialize=["row_count"])
def gates_of_many_tokens(
    gates: tl.tuple,
    x: tl.tuple,
    a_weight: tl.tuple,
    b_weight: tl.tuple,
    row_count: tl.tensor,
    head_count: tl.tensor,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The two weights' rows alternate in one left operand, which 32 heads make tall enough for Hopper's products."""
    gdc_wait_and_launch(USE_GDC)
    head_tiles = tl.cdiv(head_count, HEADS)
    first_head = tl.program_id(0) % head_tiles * HEADS
    rows = (tl.program_id(0) // head_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.arange(0, 2 * HEADS)[:, None]
    owners, is_a = first_head + outputs // 2, outputs % 2 == 0

    sums = tl.zeros((2 * HEADS, ROWS), tl.float32)
    for depth in range(0, INPUTS, DEPTH):
        channels = depth + tl.arange(0, DEPTH)[None, :]
        pointers = tl.where(is_a, address_2d(a_weight, owners, channels), address_2d(b_weight, owners, channels))
        weights = tl.load(pointers, (owners < head_count) & (channels < INPUTS), 0.0)
        values = tl.load(address_2d(x, rows, channels), (rows < row_count) & (channels < INPUTS), 0.0)
        sums = accumulate(weights, values.T, PRECISION, sums)

    a, b = sums.T.reshape(ROWS, HEADS, 2).split()
    heads = first_head + tl.arange(0, HEADS)[None, :]
    rate, shift = _load_decay(gates, heads, head_count)
    _store_gates(gates, rows * head_count + heads, a, b, rate, shift, (rows < row_count) & (heads < head_count))


@triton.jit
def _load_decay(gates: tl.tuple, heads: tl.tensor, head_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    inside = heads < head_count
    # In float32, `tl.exp` loses as many bits as its argument has before the point.
    rate = tl.exp(load_float(gates[_A_LOG] + heads, inside).to(tl.float64)).to(tl.float32)
    return rate, load_float(gates[_DT_BIAS] + heads, inside)


@triton.jit
def _store_gates(
    gates: tl.tuple,
    offsets: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    rate: tl.tensor,
    shift: tl.tensor,
    inside: tl.tensor,
) -> None:
    tl.store(gates[_G] + offsets, -rate * softplus(a + shift), inside)
    tl.store(gates[_BETA] + offsets, tl.sigmoid(b), inside)
