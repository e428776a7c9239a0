"""The grouped GEMM by warpgroups, and its epilogues, which run while the next tile is multiplied."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_buffers,
    consumer_release,
    consumer_wait,
    invalidate_barriers,
)
from opweld.custom_ops.common.hopper.wgmma import WGMMA_M, coalesced_layout, positions_in
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.moe.experts.hopper.mainloop import (
    BLOCK_N,
    CONSUMERS,
    STAGES,
    Tile,
    consume,
    count_tiles,
    first_row,
    locate,
    tiles_across,
)

# The rows of each of an epilogue's steps. That is 32 sums for a thread. A gate's derivative takes a quarter.
_ROWS = gl.constexpr(16)
# The steps of a derivative whose operands are on their way at once.
_AHEAD = gl.constexpr(3)


@gluon.jit
def grouped_by_warpgroups(
    out: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    bias: tl.tensor,
    table: tl.tensor,
    scatter: tl.tensor,
    projection: tl.tensor,
    row_weights: tl.tensor,
    hidden: tl.tensor,
    dots: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A gated product writes `projection`, and the derivative reads it."""
    rows, weights = allocate_buffers(left, STAGES), allocate_buffers(right, STAGES)
    operands = Pipeline(rows, weights, rows, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, CONSUMERS))
    sums = gl.allocate_shared_memory(left.dtype, [1, WGMMA_M, BLOCK_N], gl.NVMMASharedLayout(128, 16))
    results = Pipeline(sums, sums, sums, allocate_barriers(CONSUMERS, 1), allocate_barriers(CONSUMERS, 1))
    gdc_wait_and_launch(USE_GDC)

    num_tiles = count_tiles(table, T)
    if gl.program_id(0) < num_tiles:
        gl.warp_specialize(
            [
                (consume, (operands, results, table, num_tiles, left, right, bias, T, 0)),
                (consume, (operands, results, table, num_tiles, left, right, bias, T, 1)),
                (_finish, (results, table, num_tiles, out, scatter, projection, row_weights, hidden, dots, alpha, limit,
                           up_offset, ACTIVATION, T)),
            ],
            [4, 4],
            [184, 136],
        )  # fmt: skip
    invalidate_barriers(operands)
    invalidate_barriers(results)


@gluon.jit
def _finish(
    results: Pipeline,
    table: tl.tensor,
    num_tiles: tl.tensor,
    out: tl.tensor,
    scatter: tl.tensor,
    projection: tl.tensor,
    row_weights: tl.tensor,
    hidden: tl.tensor,
    dots: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
) -> None:
    count = 0
    for tile_id in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = locate(table, num_tiles, tile_id, T)
        for consumer in range(CONSUMERS):
            first = first_row(tile, consumer)
            if first >= tile.end_m:
                consumer_wait(results, count)
                consumer_release(results, count)
            elif T.form == "derivative":
                _differentiate(
                    results, count, tile, first, out, projection, row_weights, hidden, dots, alpha, limit, up_offset,
                    ACTIVATION, T,
                )  # fmt: skip
            elif ACTIVATION is not None:
                _activate(results, count, tile, first, out, projection, alpha, limit, up_offset, ACTIVATION, T)
            else:
                _store(results, count, tile, first, out, scatter, T)
            count += 1


@gluon.jit
def _take_sums(results: Pipeline, count: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A consumer's sums in chunks, left to right and then downwards. Its buffer is free before any of them is used."""
    consumer_wait(results, count)
    chunks: tl.tuple = ()
    for ROW in gl.static_range(0, WGMMA_M, ROWS):
        for COLUMN in gl.static_range(0, BLOCK_N, COLUMNS):
            chunk = results.buffers.index(0).slice(ROW, ROWS).slice(COLUMN, COLUMNS, 1)
            chunks += (chunk.load(coalesced_layout(COLUMNS, 4)),)
    consumer_release(results, count)
    return chunks


@gluon.jit
def _offsets(
    first: tl.tensor, pid_n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    LAYOUT: gl.constexpr = coalesced_layout(COLUMNS, 4)
    offs_m = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return offs_m, pid_n * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _store(
    results: Pipeline,
    count: tl.tensor,
    tile: Tile,
    first: tl.tensor,
    out: tl.tensor,
    scatter: tl.tensor,
    T: tl.constexpr,
) -> None:
    offs_m, offs_n = _offsets(first, tile.pid_n, _ROWS, BLOCK_N)
    targets: tl.tuple = ()
    for ROW in gl.static_range(0, WGMMA_M, _ROWS):
        targets += (offs_m + ROW if scatter is None else gl.load(scatter + offs_m + ROW, offs_m + ROW < tile.end_m, 0),)
    sums = _take_sums(results, count, _ROWS, BLOCK_N)
    if T.form == "outer":
        out += tile.expert.to(gl.int64) * T.depth * T.n
    for CHUNK in gl.static_range(WGMMA_M // _ROWS):
        result = sums[CHUNK] if T.form == "outer" else _of_an_expert(sums[CHUNK], tile, T)
        mask = (offs_m + CHUNK * _ROWS < tile.end_m) & (offs_n < T.n)
        gl.store(out + targets[CHUNK].to(gl.int64) * T.n + offs_n, result, mask)


@gluon.jit
def _of_an_expert(values: tl.tensor, tile: Tile, T: tl.constexpr) -> tl.tensor:
    return gl.where(tile.expert < T.experts, values, 0.0).to(values.dtype)


@gluon.jit
def _activate(
    results: Pipeline,
    count: tl.tensor,
    tile: Tile,
    first: tl.tensor,
    out: tl.tensor,
    projection: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
) -> None:
    PARTS: gl.constexpr = 2 if T.form == "halves" else 1
    offs_m, offs_n = _offsets(first, tile.pid_n, _ROWS, BLOCK_N // PARTS)
    sums = _take_sums(results, count, _ROWS, BLOCK_N // PARTS)
    for CHUNK in gl.static_range(WGMMA_M // _ROWS):
        if projection is not None:
            rows = offs_m + CHUNK * _ROWS
            places, mask = rows.to(gl.int64) * T.n + offs_n, (rows < tile.end_m) & (offs_n < T.n // PARTS)
            for PART in gl.static_range(PARTS):
                kept = _of_an_expert(sums[PARTS * CHUNK + PART], tile, T)
                gl.store(projection + places + PART * (T.n // 2), kept, mask)
        if T.form == "halves":
            gate, up = sums[2 * CHUNK], sums[2 * CHUNK + 1]
        else:
            gate, up = sums[CHUNK].reshape(_ROWS, BLOCK_N // 2, 2).split()
        result = gated(gate.to(gl.float32), up.to(gl.float32), alpha, limit, up_offset, ACTIVATION)
        own_rows = first + CHUNK * _ROWS + positions_in(result, 0)[:, None]
        columns = tile.pid_n * (BLOCK_N // 2) + positions_in(result, 1)[None, :]
        is_inside = (own_rows < tile.end_m) & (columns < T.n // 2)
        gl.store(out + own_rows.to(gl.int64) * (T.n // 2) + columns, result, is_inside)


@gluon.jit
def _differentiate(
    results: Pipeline,
    count: tl.tensor,
    tile: Tile,
    first: tl.tensor,
    grad_projection: tl.tensor,
    projection: tl.tensor,
    row_weights: tl.tensor,
    hidden: tl.tensor,
    dots: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """As `gate_backward`'s kernel. `dots` gets each step's part of the routing weight's gradient."""
    ROWS: gl.constexpr = _ROWS // 2
    STEPS: gl.constexpr = 2 * WGMMA_M // ROWS
    offs_m, offs_n = _offsets(first, 2 * tile.pid_n, ROWS, BLOCK_N // 2)
    # Every later address is a constant away from these, and so takes no register.
    rows, spare = offs_m.to(gl.int64), tile.end_m - offs_m
    projection, grad_projection = projection + rows * 2 * T.n + offs_n, grad_projection + rows * 2 * T.n + offs_n
    dot_rows = first + positions_in(offs_m, 0)  # A column would be stored once for every value that a thread has.
    dots += (dot_rows.to(gl.int64) * tiles_across(T) + tile.pid_n) * 2
    loaded: tl.tuple = ()
    for STEP in gl.static_range(_AHEAD):
        loaded += (_load_projection(projection, row_weights + rows, spare, offs_n, STEP, T),)
    sums = _take_sums(results, count, ROWS, BLOCK_N // 2)
    for STEP in gl.static_range(STEPS):
        row, column = _place_of(STEP)
        mask, unweighted = (spare > row) & (offs_n + column < T.n), sums[STEP].to(gl.float32)
        gate, up, weight = loaded[STEP]
        gate, up, weight = gate.to(gl.float32), up.to(gl.float32), weight.to(gl.float32)
        grad_gate, grad_up = gated_gradients(unweighted * weight, gate, up, alpha, limit, up_offset, ACTIVATION)
        gl.store(grad_projection + (row * 2 * T.n + column), grad_gate, mask)
        gl.store(grad_projection + (row * 2 * T.n + column + T.n), grad_up, mask)
        activated = gated(gate, up, alpha, limit, up_offset, ACTIVATION)
        if hidden is not None:
            gl.store(hidden + rows * T.n + offs_n + (row * T.n + column), activated * weight, mask)
        part = gl.sum(gl.where(mask, unweighted * activated, 0.0), 1)
        gl.store(dots + (row * 2 * tiles_across(T) + STEP % 2), part, dot_rows + row < tile.end_m)
        if STEP + _AHEAD < STEPS:
            loaded += (_load_projection(projection, row_weights + rows, spare, offs_n, STEP + _AHEAD, T),)


@gluon.jit
def _place_of(STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return gl.to_tensor(STEP // 2 * _ROWS // 2), gl.to_tensor(STEP % 2 * BLOCK_N // 2)


@gluon.jit
def _load_projection(
    gates: tl.tensor, weights: tl.tensor, spare: tl.tensor, offs_n: tl.tensor, STEP: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, ...]:
    row, column = _place_of(STEP)
    gates, mask = gates + (row * 2 * T.n + column), (spare > row) & (offs_n + column < T.n)
    return gl.load(gates, mask), gl.load(gates + T.n, mask), gl.load(weights + row, spare > row)
