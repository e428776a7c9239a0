"""The loop over the inputs that every quantised product runs.

The weights are the left operand, which the tensor cores take from registers. With few rows each warp has a slice of the
inputs, so that narrow tiles still fill the GPU. With many, there is one slice.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.pdl import prefetch
from opweld.custom_ops.common.tensor_cores import accumulate, awaited, sum_slices
from opweld.custom_ops.gemm.quantized.fields import middle
from opweld.custom_ops.gemm.quantized.weights import (
    address,
    in_output_order,
    joined,
    load_channel_scales,
    load_codes,
    load_tile,
    scaled,
    span,
)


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
    USE_GDC: tl.constexpr,
) -> None:
    if TILES:
        tiles = tl.minimum(first_input // 16 + tl.arange(0, TILES)[None, None, :, None], (F.inputs - 1) // 16)
        sectors = tl.arange(0, 4)[None, None, None, :] * 64
        prefetch(address(weight[0], F, "codes", expert, strips, tiles, tl.int8) + sectors, USE_GDC)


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
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    KEEPS_INFINITY: tl.constexpr = False,
) -> tl.tensor:
    """[outputs, ROWS] in float32, summed over INPUTS inputs.

    If `x` is a descriptor, `rows` is the batch and the first row. If it is the pointers of the rows, `rows` is which of
    them are there and the stride along one. Unless it KEEPS_INFINITY, an infinite input may give NaN.
    """
    WHOLE: tl.constexpr = F.inputs % INPUTS == 0 and INPUTS % (SLICES * DEPTH) == 0
    channel_scales = load_channel_scales(weight, F, expert, strips)
    if SLICES > 1:
        sums = _multiply_slices(
            weight, F, expert, strips, x, rows, first_input, INPUTS, SLICES, DEPTH, STAGES, WHOLE, KEEPS_INFINITY
        )
    else:
        sums = tl.zeros((strips.shape[1] * F.strip, ROWS), tl.float32)
        for step in range(0, INPUTS, DEPTH):
            if isinstance(x, tl.tensor_descriptor):
                values = x.load([0, rows[0], rows[1], first_input + step]).reshape(ROWS, DEPTH)
            else:
                channels = tl.arange(0, DEPTH)[None, :]
                values = _load_rows(x[:, None], rows[0][:, None], rows[1], first_input + step, channels, F, WHOLE)
            weights = load_tile(weight, F, expert, strips, first_input + step, values.dtype, DEPTH, WHOLE)
            sums = awaited(accumulate(weights, values.T, PRECISION, sums))
        sums = in_output_order(sums, F)
    return sums * channel_scales


@triton.jit
def _multiply_slices(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    x: tl.tensor,
    rows: tl.tuple,
    first_input: tl.tensor,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    WHOLE: tl.constexpr,
    KEEPS_INFINITY: tl.constexpr,
) -> tl.tensor:
    """Instructions bound this, not memory. So each plane is a product of its own, which spares reordering registers.

    Where a slice of int4 codes lies in one group, they are multiplied as they are decoded, and the zero point and the
    scale are applied to the few sums: sum((code - zero) * x) is sum(code * x) - zero * sum(x).
    """
    KIND: tl.constexpr = F.kind
    IN_WORD: tl.constexpr = F.in_word
    HEIGHT: tl.constexpr = strips.shape[1] * 8
    LATE: tl.constexpr = KIND == "int4" and span(F, DEPTH) == DEPTH and not KEEPS_INFINITY
    sums = (tl.zeros((SLICES, HEIGHT, x.shape[0]), tl.float32),) * IN_WORD
    # Unless it is told the stages here, Triton pipelines only the loads of a product's operands.
    for step in tl.range(0, INPUTS, SLICES * DEPTH, num_stages=STAGES):
        first = first_input + step
        channels = tl.arange(0, SLICES)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        values = _load_rows(x[None, :, None], rows[0][None, :, None], rows[1], first, channels, F, WHOLE)
        values = values.permute(0, 2, 1)
        planes, scales, zeros = load_codes(weight, F, expert, strips, first, values.dtype, SLICES, DEPTH, WHOLE)
        if LATE:
            totals = tl.dot(tl.full((SLICES, HEIGHT, DEPTH), 1, values.dtype), values)
        else:
            planes = scaled(planes, scales, zeros, F)
        earlier, sums = sums, ()
        for INDEX in tl.static_range(IN_WORD):
            plane = planes[INDEX].permute(0, 1, 4, 2, 3, 5).reshape(SLICES, HEIGHT, DEPTH)
            if LATE:
                zero = middle(KIND, values.dtype != tl.float16) if F.zeros is None else _column(zeros[INDEX])
                scale = 1.0 if F.scales is None else _column(scales[INDEX])
                sums += (earlier[INDEX] + (tl.dot(plane, values) - zero * totals) * scale,)
            else:
                sums += (tl.dot(plane, values, earlier[INDEX]),)
    by_output = joined(sums).reshape(SLICES, HEIGHT, x.shape[0], 2, IN_WORD // 2).permute(0, 1, 4, 3, 2)
    return sum_slices(by_output.reshape(SLICES, HEIGHT * IN_WORD, x.shape[0]))


@triton.jit
def _column(factors: tl.tensor) -> tl.tensor:
    return factors.reshape(factors.shape[0], factors.shape[1] * 8, 1).to(tl.float32)


@triton.jit
def _load_rows(
    starts: tl.tensor,
    present: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    channels: tl.tensor,
    F: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    pointers = starts + channels.to(tl.int64) * stride + tl.cast(first, tl.int64) * stride
    return tl.load(pointers, present if WHOLE else present & (first + channels < F.inputs), 0.0)


@triton.jit
def gate_halves(
    product: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """The gated activation of a tile whose first outputs are the gate's."""
    gate, up = product.reshape(2, product.shape[0] // 2, product.shape[1]).permute(1, 2, 0).split()
    return gated(gate, up, alpha, limit, up_offset, ACTIVATION)
