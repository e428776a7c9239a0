"""The loop over the inputs that every quantised product runs.

The weights are the left operand, which the tensor cores take from registers. With few rows each warp has a slice of the
inputs, so that narrow tiles still fill the card. With many, there is one slice.
"""

import triton
import triton.language as tl

from opweld.custom_ops.glu.gating import gated
from opweld.custom_ops.quantized.weights import address, in_output_order, load_channel_scales, load_weights
from opweld.custom_ops.runtime.chain import prefetch
from opweld.custom_ops.runtime.tensor_cores import awaited, sum_slices


@triton.jit
def strips_of(
    tile: tl.tensor, outputs: tl.tensor, F: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's strips, and which are of the up layer. Those past the last repeat it, so that no load needs a mask."""
    STRIPS: tl.constexpr = OUTPUTS // F.strip
    EACH: tl.constexpr = STRIPS // 2 if GATED else STRIPS
    places = tl.arange(0, STRIPS)[None, :, None, None]
    return tl.minimum(tile * EACH + places % EACH, (outputs - 1) // F.strip), places >= EACH


@triton.jit
def prefetch_codes(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    first_input: tl.tensor,
    TILES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if TILES:
        tiles = tl.minimum(first_input // 16 + tl.arange(0, TILES)[None, None, :, None], (F.inputs - 1) // 16)
        sectors = tl.arange(0, 4)[None, None, None, :] * 64
        prefetch(address(weight[0], F, "codes", expert, strips, tiles, tl.int8) + sectors, CHAINED)


@triton.jit
def multiply(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    x: tl.tensor,
    rows: tl.tuple,
    first_input: tl.tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[outputs, ROWS] in float32, summed over INPUTS inputs.

    If `x` is a descriptor, `rows` is the batch and the first row. If it is the pointers of the rows, `rows` is which of
    them are there and the stride along one.
    """
    OUTPUTS: tl.constexpr = strips.shape[1] * F.strip
    WHOLE: tl.constexpr = F.inputs % (SLICES * DEPTH * PARTS) == 0
    channel_scales = load_channel_scales(weight, F, expert, strips)
    sums = tl.zeros((OUTPUTS, ROWS) if SLICES == 1 else (SLICES, OUTPUTS, ROWS), tl.float32)
    early_sums = sums
    for step in range(0, INPUTS, SLICES * DEPTH * PARTS):
        for PART in tl.static_range(PARTS):
            first = first_input + step + PART * SLICES * DEPTH
            values = _load_rows(x, rows, first, F.inputs, WHOLE, ROWS, SLICES, DEPTH)
            weights = load_weights(weight, F, expert, strips, first, values.dtype, SLICES, DEPTH, WHOLE)
            if SLICES > 1:
                sums = tl.dot(weights, values, sums, PRECISION)
            elif PART < PARTS - 1:
                # Triton lets a product run on while the next is decoded only if it has sums of its own.
                early_sums = tl.dot(weights.reshape(OUTPUTS, DEPTH), values, early_sums, PRECISION)
            else:
                sums = awaited(tl.dot(weights.reshape(OUTPUTS, DEPTH), values, sums, PRECISION))
    if PARTS > 1:
        sums += early_sums
    return in_output_order(sums if SLICES == 1 else sum_slices(sums), F) * channel_scales


@triton.jit
def _load_rows(
    x: tl.tensor,
    rows: tl.tuple,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, ROWS], or that for each slice."""
    if isinstance(x, tl.tensor_descriptor):
        values = x.load([0, rows[0], rows[1], first]).reshape(ROWS, DEPTH).T
    elif SLICES == 1:
        channels = first + tl.arange(0, DEPTH)[None, :]
        inside = rows[0][:, None] if WHOLE else rows[0][:, None] & (channels < INPUTS)
        values = tl.load(x[:, None] + channels.to(tl.int64) * rows[1], inside, 0.0).T
    else:
        channels = first + tl.arange(0, SLICES)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        inside = rows[0][None, :, None] if WHOLE else rows[0][None, :, None] & (channels < INPUTS)
        values = tl.load(x[None, :, None] + channels.to(tl.int64) * rows[1], inside, 0.0).permute(0, 2, 1)
    return values


@triton.jit
def gate_halves(
    product: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """The gated activation of a tile whose first outputs are the gate's."""
    gate, up = product.reshape(2, product.shape[0] // 2, product.shape[1]).permute(1, 2, 0).split()
    return gated(gate, up, alpha, limit, up_offset, ACTIVATION)
