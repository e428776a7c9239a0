"""RMS norm and layer norm. CENTER subtracts the mean, which is all that tells the two apart.

Nothing is saved for backward but the input: it has the row in registers anyway, so the statistics cost no traffic.
With an ACTIVATION, the result is multiplied by that function of a gate.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import value_and_slope
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float

# Of a row too wide for one tile: its mean, its inverse deviation, and backward's two means.
STATISTICS = tl.constexpr(4)


@triton.jit
def _load_input(x: tl.tuple, residual: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The tile to normalise. A sum is rounded to its own dtype, as the unfused add would leave it."""
    values = tl.load(address_2d(x, rows, columns), inside, 0.0)
    if residual is not None:
        addend = tl.load(address_2d(residual, rows, columns), inside, 0.0)
        total = values.to(tl.float32) + addend.to(tl.float32)
        values = total.to(values.dtype) if values.dtype == addend.dtype else total
    return values


@triton.jit
def _load_gate(gate: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`gate` is a strided [groups, rows of a group, width] tensor, and then the number of rows in a group."""
    return load_float(address_3d(gate, rows // gate[4], rows % gate[4], columns), inside)


@triton.jit
def _gain(weight: tl.tensor, weight_offset: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    gain = 1.0
    if weight is not None:
        gain = load_float(weight + columns, columns < width) + weight_offset
    return gain


@triton.jit
def _standardize(
    values: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised tile and each row's inverse deviation, both 0 past the last row."""
    if statistics is not None:
        values = values.to(tl.float32) - load_float(statistics + rows * STATISTICS, rows < row_count)
        inverse = load_float(statistics + rows * STATISTICS + 1, rows < row_count)
    else:
        values = _centered(values, inside, width)[0] if CENTER else values.to(tl.float32)
        inverse = tl.rsqrt(_mean(tl.sum(values * values, 1, keep_dims=True), width) + eps)
        inverse = tl.where(rows < row_count, inverse, 0.0)
    return values * inverse, inverse


@triton.jit
def _centered(values: tl.tensor, inside: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows less their means, in float32, and those means."""
    centered, means = values.to(tl.float32), 0.0
    # A sum of equal float32 values rounds. What that leaves of a constant row is small, and sums exactly.
    for _ in tl.static_range(2 if values.dtype == tl.float32 else 1):
        shifts = _mean(tl.sum(centered, -1, keep_dims=True), width)
        centered, means = tl.where(inside, centered - shifts, 0.0), means + shifts
    return centered, means


@triton.jit
def _mean(total: tl.tensor, width: tl.tensor) -> tl.tensor:
    # Rounded exactly: the mean of a constant row must cancel it, or 1 / sqrt(eps) magnifies what is left.
    return tl.div_rn(total, tl.cast(width, tl.float32))


@triton.jit(do_not_specialize=["row_count"])
def norm_forward(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_BEFORE_WEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    chunks = 1 if statistics is None else tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // chunks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % chunks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < width)

    values = _load_input(x, residual, rows, columns, inside)
    if ACTIVATION is not None:
        gates = _load_gate(gate, rows, columns, inside)
    gain = _gain(weight, weight_offset, columns, width)
    if residual is not None:
        tl.store(total + rows * width + columns, values, inside)
    normed, _ = _standardize(values, statistics, rows, row_count, inside, width, eps, CENTER)
    if ROUND_BEFORE_WEIGHT:
        normed = normed.to(values.dtype).to(tl.float32)
    normed *= gain
    if bias is not None:
        normed += load_float(bias + columns, columns < width)
    if ACTIVATION is not None:
        normed *= value_and_slope(gates, ACTIVATION)[0]
    tl.store(out + rows * width + columns, normed, inside)


@triton.jit(do_not_specialize=["row_count"])
def norm_backward(
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    grad: tl.tuple,
    grad_sum: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    weight: tl.tensor,
    statistics: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program strides over the rows, and keeps its share of the parameters' gradients in registers."""
    chunks = 1 if statistics is None else tl.cdiv(width, COLUMNS)
    lane, lanes = (tl.program_id(0) // chunks).to(tl.int64), tl.num_programs(0) // chunks
    columns = tl.program_id(0) % chunks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gain = _gain(weight, weight_offset, columns, width)
    weight_share = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_share = tl.zeros((ROWS, COLUMNS), tl.float32)

    for first_row in tl.range(lane * ROWS, row_count, lanes * ROWS, num_stages=STAGES):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        inside = (rows < row_count) & (columns < width)
        values = tl.load(address_2d(x, rows, columns), inside, 0.0)
        grad_out = load_float(address_2d(grad, rows, columns), inside)
        result = 0.0
        if grad_sum is not None:
            result = load_float(address_2d(grad_sum, rows, columns), inside)
        normed, inverse = _standardize(values, statistics, rows, row_count, inside, width, eps, CENTER)
        if ACTIVATION is not None:
            opened, slope = value_and_slope(_load_gate(gate, rows, columns, inside), ACTIVATION)
            tl.store(grad_gate + rows * width + columns, grad_out * normed * gain * slope, inside)
            grad_out *= opened
        weight_share += grad_out * normed
        bias_share += grad_out

        grad_normed = grad_out * gain
        if statistics is not None:
            along = load_float(statistics + rows * STATISTICS + 2, rows < row_count)
            grad_normed -= load_float(statistics + rows * STATISTICS + 3, rows < row_count)
        else:
            along = _mean(tl.sum(grad_normed * normed, 1, keep_dims=True), width)
            if CENTER:
                grad_normed -= _mean(tl.sum(grad_normed, 1, keep_dims=True), width)
        tl.store(grad_x + rows * width + columns, result + (grad_normed - normed * along) * inverse, inside)

    if weight_partials is not None:
        tl.store(weight_partials + lane * width + columns, tl.sum(weight_share, 0, keep_dims=True), columns < width)
    if bias_partials is not None:
        tl.store(bias_partials + lane * width + columns, tl.sum(bias_share, 0, keep_dims=True), columns < width)


@triton.jit
def chunk_moments(
    moments: tl.tensor,
    x: tl.tuple,
    residual: tl.tuple,
    grad: tl.tuple,
    gate: tl.tuple,
    weight: tl.tensor,
    width: tl.tensor,
    weight_offset: tl.tensor,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A chunk's mean, and the sums about it that are behind a wide row's statistics.

    With a program for each chunk, a few rows fill the GPU.
    """
    gdc_wait_and_launch(USE_GDC)
    chunks = tl.cdiv(width, COLUMNS)
    row, first_column = tl.program_id(0) // chunks, tl.program_id(0) % chunks * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    inside = columns < width
    values = _load_input(x, residual, row, columns, inside)
    mean, along, grad_total = 0.0, 0.0, 0.0
    if grad is not None:
        grad_normed = load_float(address_2d(grad, row, columns), inside) * _gain(weight, weight_offset, columns, width)
        if ACTIVATION is not None:
            grad_normed *= value_and_slope(_load_gate(gate, row, columns, inside), ACTIVATION)[0]
    if CENTER:
        values, means = _centered(values, inside, tl.minimum(width - first_column, COLUMNS))
        mean = tl.sum(means)
    values = values.to(tl.float32)
    if grad is not None:
        along = tl.sum(grad_normed * values)
        if CENTER:
            grad_total = tl.sum(grad_normed)

    moments += tl.program_id(0).to(tl.int64) * STATISTICS
    tl.store(moments, mean)
    tl.store(moments + 1, tl.sum(values * values))
    tl.store(moments + 2, along)
    tl.store(moments + 3, grad_total)


@triton.jit
def _columns_in(chunks: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.minimum(width - chunks.to(tl.int64) * COLUMNS, COLUMNS)


@triton.jit
def merge_moments(
    statistics: tl.tensor,
    moments: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Moves each chunk's sums from its own mean to the row's. Unlike raw sums of squares, these do not cancel."""
    gdc_wait_and_launch(USE_GDC)
    row, chunk_count = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    moments += row * chunk_count * STATISTICS
    first_mean, totals = tl.load(moments), tl.zeros((CHUNKS,), tl.float32)  # Equal means then add nothing.
    for first_chunk in range(0, chunk_count, CHUNKS):
        chunks = first_chunk + tl.arange(0, CHUNKS)
        means = tl.load(moments + chunks * STATISTICS, chunks < chunk_count, first_mean)
        totals += _columns_in(chunks, width, COLUMNS) * (means - first_mean)
    mean = first_mean + _mean(tl.sum(totals), width)

    squares = tl.zeros((CHUNKS,), tl.float32)
    along = tl.zeros((CHUNKS,), tl.float32)
    grad_totals = tl.zeros((CHUNKS,), tl.float32)
    for first_chunk in range(0, chunk_count, CHUNKS):
        chunks = first_chunk + tl.arange(0, CHUNKS)
        sums, inside = moments + chunks * STATISTICS, chunks < chunk_count
        shift = tl.load(sums, inside, mean) - mean
        grad_total = load_float(sums + 3, inside)
        squares += load_float(sums + 1, inside) + _columns_in(chunks, width, COLUMNS) * shift * shift
        along += load_float(sums + 2, inside) + shift * grad_total
        grad_totals += grad_total

    inverse = tl.rsqrt(_mean(tl.sum(squares), width) + eps)
    statistics += row * STATISTICS
    tl.store(statistics, mean)
    tl.store(statistics + 1, inverse)
    tl.store(statistics + 2, _mean(tl.sum(along), width) * inverse)
    tl.store(statistics + 3, _mean(tl.sum(grad_totals), width))


@triton.jit(do_not_specialize=["row_count"])
def sum_partials(
    out: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Column sums in a fixed order, where atomics would make a gradient differ from run to run."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, row_count, ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        totals += load_float(
            partials + rows * width + columns[None, :], (rows < row_count) & (columns[None, :] < width)
        )
    tl.store(out + columns, tl.sum(totals, 0), columns < width)
