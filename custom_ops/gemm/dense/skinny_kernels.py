"""Products of a few rows with up to three weights, each read in place. A program owns some outputs of one weight.

One row is multiplied and summed. More rows go to the tensor cores, with each warp on its own slice of the inputs, so
that a narrow layer fills the GPU without a second launch.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tensor_cores import accumulate, sum_slices
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.layers.norm.prologue import inverse_deviation, load_gained

# A layer is a strided weight, and then these two. Triton 3.6 loses the constants of a tuple that stands beside a value.
_BIAS, _COUNT = tl.constexpr(3), tl.constexpr(4)


@triton.jit(do_not_specialize=["row_count", "early_programs"])
def project(
    outs: tl.tuple,
    layers: tl.tuple,
    up: tl.tuple,
    x: tl.tuple,
    norm: tl.tuple,
    residual: tl.tuple,
    row_count: tl.tensor,
    input_count: tl.tensor,
    early_programs: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    UNGATED_ACTIVATION: tl.constexpr,
    LAYERS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    PREFETCHES: tl.constexpr,
    PREFETCH_STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With an `up` layer, the one entry of `layers` is the gate. Without INPUTS, `input_count` stands for it."""
    inputs = input_count if INPUTS is None else INPUTS
    GATED: tl.constexpr = ACTIVATION is not None
    row_tiles = 1 if ROWS == 1 else tl.cdiv(row_count, ROWS)
    first_row, tile = tl.program_id(0) % row_tiles * ROWS, tl.program_id(0) // row_tiles
    for LAYER in tl.static_range(LAYERS):
        layer = layers[LAYER]
        tiles = tl.cdiv(layer[_COUNT], OUTPUTS)
        if (tile >= 0) & (tile < tiles):
            outputs = tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
            # A later program does not wait, so it would only ask for its weights twice.
            if tl.program_id(0) < early_programs:
                ahead = tl.minimum(tl.arange(0, PREFETCHES)[None, :] * PREFETCH_STEP, inputs - 1)
                prefetch(address_2d(layer, tl.minimum(outputs, layer[_COUNT] - 1), ahead), USE_GDC)
                if GATED:
                    prefetch(address_2d(up, tl.minimum(outputs, layer[_COUNT] - 1), ahead), USE_GDC)
            gdc_wait_and_launch(USE_GDC)

            rows = first_row + tl.arange(0, ROWS)[None, :]
            inside = (outputs < layer[_COUNT]) & (rows < row_count)
            if residual is not None:
                addend = load_float(address_2d(residual, rows, outputs), inside)
            if ROWS == 1:
                result, up_result = _multiply_and_sum(layer, up, x, norm, outputs, inputs, DEPTH, GATED)
            else:
                result, up_result = _multiply_slices(
                    layer, up, x, rows, row_count, outputs, inputs, DEPTH, SLICES, PRECISION, GATED
                )
            result = with_activation(_biased(result, layer, outputs), UNGATED_ACTIVATION)
            if GATED:
                result = gated(result, _biased(up_result, up, outputs), alpha, limit, up_offset, ACTIVATION)
            if residual is not None:
                result += addend
            tl.store(outs[LAYER] + rows.to(tl.int64) * layer[_COUNT] + outputs, result, inside)
        tile -= tiles


@triton.jit
def _multiply_and_sum(
    layer: tl.tuple,
    up: tl.tuple,
    x: tl.tuple,
    norm: tl.tuple,
    outputs: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # A thread holds eight neighbouring channels. Summing those at once leaves its registers to the loads in flight.
    LANES: tl.constexpr = (outputs.shape[0], DEPTH // 8)
    sums, up_sums = tl.zeros(LANES, tl.float32), tl.zeros(LANES, tl.float32)
    squares = tl.zeros((1, DEPTH), tl.float32)
    for depth in tl.range(0, inputs, DEPTH, loop_unroll_factor=2):
        channels = depth + tl.arange(0, DEPTH)[None, :]
        weights = _load_weights(layer, outputs, channels, inputs)
        if GATED:
            up_weights = _load_weights(up, outputs, channels, inputs)
        values, new_squares = load_gained(x, norm, 0, channels, inputs)
        squares += new_squares
        sums += tl.sum((weights.to(tl.float32) * values).reshape(LANES[0], LANES[1], 8), 2)
        if GATED:
            up_sums += tl.sum((up_weights.to(tl.float32) * values).reshape(LANES[0], LANES[1], 8), 2)
    inverse = inverse_deviation(squares, norm, inputs)
    return tl.sum(sums, 1, keep_dims=True) * inverse, tl.sum(up_sums, 1, keep_dims=True) * inverse


@triton.jit
def _multiply_slices(
    layer: tl.tuple,
    up: tl.tuple,
    x: tl.tuple,
    rows: tl.tensor,
    row_count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A batched product, which Triton spreads over the warps by its batch: [slices, outputs, depth] by rows."""
    SHAPE: tl.constexpr = (SLICES, outputs.shape[0], rows.shape[1])
    SLICE: tl.constexpr = DEPTH // SLICES
    sums, up_sums = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    rows, outputs = rows[:, :, None], outputs[None, :, :]
    for depth in range(0, inputs, DEPTH):
        channels = depth + tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
        values = tl.load(address_2d(x, rows, channels), (rows < row_count) & (channels < inputs), 0.0).permute(0, 2, 1)
        sums = accumulate(_load_weights(layer, outputs, channels, inputs), values, PRECISION, sums)
        if GATED:
            up_sums = accumulate(_load_weights(up, outputs, channels, inputs), values, PRECISION, up_sums)
    return sum_slices(sums), sum_slices(up_sums)


@triton.jit
def _load_weights(layer: tl.tuple, outputs: tl.tensor, channels: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    # A weight is read once, and must not push the activations out of the caches.
    inside = (outputs < layer[_COUNT]) & (channels < inputs)
    return tl.load(address_2d(layer, outputs, channels), inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _biased(result: tl.tensor, layer: tl.tuple, outputs: tl.tensor) -> tl.tensor:
    if layer[_BIAS] is not None:
        result += load_float(layer[_BIAS] + outputs, outputs < layer[_COUNT])
    return result
