"""Products of any number of rows with up to three quantised weights, and a weight written out dense."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float
from opweld.custom_ops.gemm.quantized.product import gate_halves, multiply, prefetch_codes, strips_of
from opweld.custom_ops.gemm.quantized.weights import in_output_order, load_channel_scales, load_tile

# Row tiles that run together against the same weights, which keeps both operands in L2.
_ROW_TILES_PER_BAND = tl.constexpr(16)


@triton.jit(do_not_specialize=["row_count"])
def quantized_project(
    outs: tl.tuple,
    out_strides: tl.tuple,
    partial_sums: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    x: tl.tuple,
    residual: tl.tuple,
    row_count: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    FINISHES: tl.constexpr,
    PREFETCHES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`L` is the launchers' `Layers`. With an activation, the two weights are the gate's and the up layer's.

    With SPLITS, a first launch writes the partial sums over a share of the inputs, and a second one FINISHES.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    COUNT: tl.constexpr = L.count
    program, split = tl.program_id(0), 0
    if not FINISHES:
        program, split = program // SPLITS, program % SPLITS
    batch, first_row, slot = _place(program, tl.cdiv(row_count, ROWS), L.tiles)
    first_row *= ROWS

    tile, layer, weight, out, outputs = slot, 0, weights[0], outs[0], L.outputs[0]
    for LAYER in tl.static_range(1, 1 if GATED else COUNT):
        later = (layer == LAYER - 1) & (tile >= tl.cdiv(L.outputs[LAYER - 1], OUTPUTS))
        tile -= tl.where(later, tl.cdiv(L.outputs[LAYER - 1], OUTPUTS), 0)
        layer, weight = layer + later.to(tl.int32), _choose(later, weights[LAYER], weight)
        out, outputs = tl.where(later, outs[LAYER], out), tl.where(later, L.outputs[LAYER], outputs)
    strips, is_up = strips_of(tile, outputs, F, OUTPUTS, GATED)
    if GATED:
        weight, strips = _choose(is_up, weights[1], weight), strips + tl.where(is_up, L.first_up_strip, 0)

    rows, places = first_row + tl.arange(0, ROWS), tl.arange(0, OUTPUTS)[:, None]
    if SPLITS > 1:
        slots = (batch.to(tl.int64) * row_count + rows[None, :]) * L.tiles + slot
        partial_sums += slots * (SPLITS * OUTPUTS) + places
    if SPLITS > 1 and FINISHES:
        gdc_wait_and_launch(USE_GDC)
        result = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for SPLIT in tl.static_range(SPLITS):
            result += tl.load(partial_sums + SPLIT * OUTPUTS, rows[None, :] < row_count, 0.0)
    else:
        prefetch_codes(weight, F, batch, strips, split * SHARE, PREFETCHES, USE_GDC)
        gdc_wait_and_launch(USE_GDC)
        if isinstance(x, tl.tensor_descriptor):
            source, where = x, (batch, first_row)
        else:
            source, where = address_4d(x, 0, batch, rows, 0), (rows < row_count, x[4])
        first = split * SHARE
        result = multiply(
            weight, F, batch, strips, source, where, first, ROWS, SHARE, SLICES, DEPTH, STAGES, PRECISION, L.clamped
        )

    if not FINISHES:
        tl.store(partial_sums + split * OUTPUTS, result, rows[None, :] < row_count)
    else:
        EACH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
        columns, owners = tile * EACH + places % EACH, places // EACH if GATED else layer
        for LAYER in tl.static_range(COUNT):
            if L.biased[LAYER]:
                result += load_float(address_2d(biases[LAYER], batch, columns), (owners == LAYER) & (columns < outputs))
        if GATED:
            result = gate_halves(result, alpha, limit, up_offset, ACTIVATION)
        rows, columns = rows[None, :], tile * EACH + tl.arange(0, EACH)[:, None]
        inside = (rows < row_count) & (columns < outputs)
        if residual is not None:
            result += load_float(address_2d(residual, rows, columns), inside)
        strides = (0, outputs, 1) if out_strides is None else out_strides
        tl.store(address_3d((out, strides[0], strides[1], strides[2]), batch, rows, columns), result, inside)


@triton.jit
def _place(program: tl.tensor, row_tiles: tl.tensor, TILES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, the tile of rows and the tile of outputs."""
    batch, program = program // (row_tiles * TILES), program % (row_tiles * TILES)
    first = program // (_ROW_TILES_PER_BAND * TILES) * _ROW_TILES_PER_BAND
    height, within = tl.minimum(row_tiles - first, _ROW_TILES_PER_BAND), program - first * TILES
    return batch, first + within % height, within // height


@triton.jit
def _choose(condition: tl.tensor, weight: tl.tuple, other: tl.tuple) -> tl.tuple:
    codes, scales = tl.where(condition, weight[0], other[0]), tl.where(condition, weight[1], other[1])
    return codes, scales, tl.where(condition, weight[2], other[2])


@triton.jit
def write_dense(
    out: tl.tensor, weight: tl.tuple, outputs: tl.tensor, F: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """Decodes in float32, so that a weight is rounded once."""
    STEPS: tl.constexpr = (F.inputs + DEPTH - 1) // DEPTH
    first, rest = tl.program_id(0) % STEPS * DEPTH, tl.program_id(0) // STEPS
    tile, expert = rest % tl.cdiv(outputs, OUTPUTS), rest // tl.cdiv(outputs, OUTPUTS)
    strips, _ = strips_of(tile, outputs, F, OUTPUTS, False)
    values = load_tile(weight, F, expert, strips, first, tl.float32, DEPTH, False)
    rows, columns = tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], first + tl.arange(0, DEPTH)[None, :]
    pointers = out + (expert.to(tl.int64) * outputs + rows) * F.inputs + columns
    values = in_output_order(values, F) * load_channel_scales(weight, F, expert, strips)
    tl.store(pointers, values, (rows < outputs) & (columns < F.inputs))
