"""Up to three linear layers on one input, or a gate and its up layer, with the epilogue in a warpgroup of its own.

In backward the layers are segments of K, and their weights are read transposed. Adapters go on along K in both.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    consumer_release,
    consumer_wait,
    invalidate_barriers,
    producer_acquire,
    producer_commit,
)
from opweld.custom_ops.common.hopper.wgmma import WGMMA_M, coalesced_layout, positions_in, zero_acc
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.gemm.dense.epilogue import apply_gate, load_residual
from opweld.custom_ops.runtime.gluon_internals import load_by_tma

# Of a tile's results, for each of the epilogue's steps. That is 32 for a thread. A gate's derivative takes half.
_CHUNK = gl.constexpr(4096)
_ENDS = ("end_k_0", "end_k_1", "end_k_2")


class _Grid(NamedTuple):
    """The layers' tiles stand side by side, and cover the rows from `first_row` up to M."""

    first_row: tl.tensor
    M: tl.tensor
    N_0: tl.tensor
    N_1: tl.tensor
    N_2: tl.tensor
    num_tiles: tl.tensor
    k_tiles: tl.tensor
    end_k_0: tl.tensor
    end_k_1: tl.tensor
    end_k_2: tl.tensor
    """Of each segment, in steps. The adapters' follow."""
    low_rows: tl.tensor


class _Cursor(NamedTuple):
    """What is loaded next. It runs ahead of the products by the pipeline's stages, into the next tiles."""

    step: tl.tensor
    tile_id: tl.tensor
    k: tl.tensor
    layer: tl.tensor
    start_m: tl.tensor
    start_n: tl.tensor


@gluon.jit(do_not_specialize=["first_row", "M", "num_tiles", "k_tiles", *_ENDS, "low_rows", "rows_per_gate"])
def linear_by_warpgroups(
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    x_0: tl.tensor_descriptor,
    x_1: tl.tensor_descriptor,
    x_2: tl.tensor_descriptor,
    weight_0: tl.tensor_descriptor,
    weight_1: tl.tensor_descriptor,
    weight_2: tl.tensor_descriptor,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    projections: tl.tuple,
    first_row: tl.tensor,
    M: tl.tensor,
    N_0: tl.tensor,
    N_1: tl.tensor,
    N_2: tl.tensor,
    num_tiles: tl.tensor,
    k_tiles: tl.tensor,
    end_k_0: tl.tensor,
    end_k_1: tl.tensor,
    end_k_2: tl.tensor,
    low_rows: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """T is a `config.Tiling`.

    With two parts there is one layer, the gate. Its up layer has the next weight and bias, and half of each tile.
    """
    CONSUMERS: gl.constexpr = T.block_m // WGMMA_M
    rows = gl.allocate_shared_memory(x_0.dtype, [T.stages, T.block_m, T.block_k], x_0.layout)
    if T.segments:
        weights = gl.allocate_shared_memory(x_0.dtype, [T.stages, T.block_k, T.block_n], weight_0.layout)
    else:
        weights = gl.allocate_shared_memory(x_0.dtype, [T.stages, T.parts * T.block_n, T.block_k], weight_0.layout)
    operands = Pipeline(rows, weights, rows, allocate_barriers(T.stages, 1), allocate_barriers(T.stages, CONSUMERS))
    # Each consumer has a stage of this pipeline. They take turns at one buffer, which leaves room for more operands.
    sums = gl.allocate_shared_memory(x_0.dtype, [1, WGMMA_M, T.parts * T.block_n], gl.NVMMASharedLayout(128, 16))
    results = Pipeline(sums, sums, sums, allocate_barriers(CONSUMERS, 1), allocate_barriers(CONSUMERS, 1))
    gdc_wait_and_launch(USE_GDC)

    grid = _Grid(first_row, M, N_0, N_1, N_2, num_tiles, k_tiles, end_k_0, end_k_1, end_k_2, low_rows)
    # Triton 3.6 loses the constants of a tuple that has a name, so each is spelt out where it is used.
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (operands, results, grid, T, x_0, x_1, x_2, weight_0, weight_1, weight_2, low, factors,
                            bias_0, bias_1, bias_2, 0)),
                (_finish, (results, grid, T, out_0, out_1, out_2, residual, gate, rows_per_gate, projections, alpha,
                           limit, up_offset, ACTIVATION)),
            ],
            [4],
            [232],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_consume, (operands, results, grid, T, x_0, x_1, x_2, weight_0, weight_1, weight_2, low, factors,
                            bias_0, bias_1, bias_2, 0)),
                (_consume, (operands, results, grid, T, x_0, x_1, x_2, weight_0, weight_1, weight_2, low, factors,
                            bias_0, bias_1, bias_2, 1)),
                (_finish, (results, grid, T, out_0, out_1, out_2, residual, gate, rows_per_gate, projections, alpha,
                           limit, up_offset, ACTIVATION)),
            ],
            [4, 4],
            [184, 136],
        )  # fmt: skip
    invalidate_barriers(operands)
    invalidate_barriers(results)


@gluon.jit
def _locate(grid: _Grid, T: tl.constexpr, tile_id: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's layer, that layer's N, and the tile's first row and column there."""
    num_pid_m = gl.cdiv(grid.M - grid.first_row, T.block_m)
    pid_m, pid_n = grouped_tile(tile_id, num_pid_m, grid.num_tiles // num_pid_m, T.group_m)
    layer, N = 0, grid.N_0
    for LAYER in gl.static_range(1, gl.constexpr(T.layers)):
        num_pid_n = gl.cdiv(N, T.block_n)
        if pid_n >= num_pid_n:
            layer, N, pid_n = layer + 1, grid.N_1 if LAYER == 1 else grid.N_2, pid_n - num_pid_n
    # TMA takes over twice as long for a row that is out of bounds, so the last tile overlaps the one before it.
    start_m = grid.first_row + gl.minimum(pid_m * T.block_m, gl.maximum(grid.M - grid.first_row - T.block_m, 0))
    return layer, N, start_m, pid_n * T.block_n


@gluon.jit
def _cursor_at(grid: _Grid, T: tl.constexpr, step: tl.tensor, tile_id: tl.tensor) -> _Cursor:
    layer, _, start_m, start_n = _locate(grid, T, tile_id)
    return _Cursor(step, tile_id, gl.to_tensor(0), layer, start_m, start_n)


@gluon.jit
def _load_next(
    cursor: _Cursor,
    operands: Pipeline,
    grid: _Grid,
    T: tl.constexpr,
    x_0: tl.tensor_descriptor,
    x_1: tl.tensor_descriptor,
    x_2: tl.tensor_descriptor,
    weight_0: tl.tensor_descriptor,
    weight_1: tl.tensor_descriptor,
    weight_2: tl.tensor_descriptor,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
) -> _Cursor:
    step, tile_id, k, layer, start_m, start_n = cursor
    if tile_id < grid.num_tiles:
        stage = producer_acquire(operands, step)
        full, rows, weights = (
            operands.full.index(stage),
            operands.buffers.index(stage),
            operands.companions.index(stage),
        )
        mbarrier.expect(full, x_0.block_type.nbytes + T.parts * weight_0.block_type.nbytes)
        is_base = True if low is None else k < grid.end_k_2
        if T.segments:
            first_k = 0
            for SEGMENT in gl.static_range(gl.constexpr(T.segments)):
                end_k = grid.end_k_0 if SEGMENT == 0 else grid.end_k_1 if SEGMENT == 1 else grid.end_k_2
                x = x_0 if SEGMENT == 0 else x_1 if SEGMENT == 1 else x_2
                weight = weight_0 if SEGMENT == 0 else weight_1 if SEGMENT == 1 else weight_2
                start_k, is_within = (k - first_k) * T.block_k, (k >= first_k) & (k < end_k)
                load_by_tma(x, [start_m, start_k], full, rows, pred=is_within)
                load_by_tma(weight, [start_k, start_n], full, weights, pred=is_within)
                first_k = end_k
        else:
            place = [start_n, k * T.block_k]
            load_by_tma(x_0, [start_m, k * T.block_k], full, rows, pred=is_base)
            if T.parts == 2:
                load_by_tma(weight_0, place, full, weights.slice(0, T.block_n), pred=is_base)
                load_by_tma(weight_1, place, full, weights.slice(T.block_n, T.block_n), pred=is_base)
            else:
                for LAYER in gl.static_range(gl.constexpr(T.layers)):
                    source = weight_0 if LAYER == 0 else weight_1 if LAYER == 1 else weight_2
                    load_by_tma(source, place, full, weights, pred=(layer == LAYER) & is_base)
        if low is not None:  # noqa: SIM102  (the first is decided as it compiles)
            if k >= grid.end_k_2:
                _load_adapters(cursor, grid, T, low, factors, full, rows, weights)
        cursor = _Cursor(step + 1, tile_id, k + 1, layer, start_m, start_n)
        if k + 1 == grid.k_tiles:
            cursor = _cursor_at(grid, T, step + 1, tile_id + gl.num_programs(0))
    return cursor


@gluon.jit
def _load_adapters(
    cursor: _Cursor,
    grid: _Grid,
    T: tl.constexpr,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    full: gl.shared_memory_descriptor,
    rows: gl.shared_memory_descriptor,
    weights: gl.shared_memory_descriptor,
) -> None:
    layer, start_k = cursor.layer, (cursor.k - grid.end_k_2) * T.block_k
    load_by_tma(low, [layer * grid.low_rows + cursor.start_m, start_k], full, rows)
    if T.segments:
        load_by_tma(factors, [start_k, cursor.start_n], full, weights)
    elif T.parts == 2:
        load_by_tma(factors, [cursor.start_n, start_k], full, weights.slice(0, T.block_n))
        load_by_tma(factors, [grid.N_0 + cursor.start_n, start_k], full, weights.slice(T.block_n, T.block_n))
    else:
        above = gl.where(layer > 0, grid.N_0, 0) + gl.where(layer > 1, grid.N_1, 0)
        load_by_tma(factors, [above + cursor.start_n, start_k], full, weights)


@gluon.jit
def _consume(
    operands: Pipeline,
    results: Pipeline,
    grid: _Grid,
    T: tl.constexpr,
    x_0: tl.tensor_descriptor,
    x_1: tl.tensor_descriptor,
    x_2: tl.tensor_descriptor,
    weight_0: tl.tensor_descriptor,
    weight_1: tl.tensor_descriptor,
    weight_2: tl.tensor_descriptor,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    CONSUMER: tl.constexpr,
) -> None:
    """The sums are rounded once they have their bias, as those of a linear layer are in eager.

    The last consumer also refills each stage as it comes free. A producer warp would make a fourth warpgroup, and the
    assembler refuses a product of 256 columns in a kernel that starts with only 128 registers a thread.
    """
    LOADS: gl.constexpr = results.full.shape[0] == CONSUMER + 1
    HAS_BIAS: gl.constexpr = bias_0 is not None or bias_1 is not None or bias_2 is not None
    step, count = gl.to_tensor(0), CONSUMER
    if LOADS:
        cursor = _cursor_at(grid, T, step, gl.program_id(0))
        for _ in range(T.stages):
            cursor = _load_next(cursor, operands, grid, T, x_0, x_1, x_2, weight_0, weight_1, weight_2, low, factors)
    for tile_id in range(gl.program_id(0), grid.num_tiles, gl.num_programs(0)):
        acc = zero_acc(T.parts * T.block_n)
        running = _issue(operands, step, acc, False, T, CONSUMER)
        if HAS_BIAS:  # Finding the tile takes as long as a step, so the tensor cores are set going first.
            bias = _load_bias(grid, T, tile_id, bias_0, bias_1, bias_2, acc)
        for _ in range(1, grid.k_tiles):
            running = _issue(operands, step + 1, running, True, T, CONSUMER)
            hopper.warpgroup_mma_wait(1, deps=[running])
            consumer_release(operands, step)
            step += 1
            if LOADS:
                cursor = _load_next(
                    cursor, operands, grid, T, x_0, x_1, x_2, weight_0, weight_1, weight_2, low, factors
                )
        acc = hopper.warpgroup_mma_wait(0, deps=[running])
        consumer_release(operands, step)
        step += 1
        if LOADS:
            cursor = _load_next(cursor, operands, grid, T, x_0, x_1, x_2, weight_0, weight_1, weight_2, low, factors)

        producer_acquire(results, count + results.full.shape[0] - 1)  # That is, the last turn is over.
        if HAS_BIAS:
            acc += bias.to(gl.float32)[None, :]
        results.buffers.index(0).store(acc.to(results.buffers.dtype))
        producer_commit(results, count)
        count += results.full.shape[0]


@gluon.jit
def _issue(
    operands: Pipeline, step: tl.tensor, acc: tl.tensor, USE_ACC: tl.constexpr, T: tl.constexpr, CONSUMER: tl.constexpr
) -> tl.tensor:
    stage = consumer_wait(operands, step)
    rows = operands.buffers.index(stage).slice(CONSUMER * WGMMA_M, WGMMA_M)
    weights = operands.companions.index(stage) if T.segments else operands.companions.index(stage).permute((1, 0))
    return hopper.warpgroup_mma(rows, weights, acc, use_acc=USE_ACC, is_async=True)


@gluon.jit
def _load_bias(
    grid: _Grid,
    T: tl.constexpr,
    tile_id: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    acc: tl.tensor,
) -> tl.tensor:
    """For each of the tile's columns. A layer that has no bias borrows another's address, and reads nothing."""
    layer, N, _, start_n = _locate(grid, T, tile_id)
    columns = positions_in(acc, 1)
    if T.parts == 2:
        layer, columns = columns // T.block_n, columns % T.block_n
    pointers, is_given = bias_0 if bias_0 is not None else bias_1 if bias_1 is not None else bias_2, layer < 0
    for LAYER in gl.static_range(3):
        if (bias_0 if LAYER == 0 else bias_1 if LAYER == 1 else bias_2) is not None:
            pointers = gl.where(layer == LAYER, bias_0 if LAYER == 0 else bias_1 if LAYER == 1 else bias_2, pointers)
            is_given |= layer == LAYER
    return gl.load(pointers + start_n + columns, is_given & (start_n + columns < N), 0.0)


@gluon.jit
def _finish(
    results: Pipeline,
    grid: _Grid,
    T: tl.constexpr,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    projections: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    ROWS: gl.constexpr = _CHUNK // (T.parts * T.block_n) // (1 if projections is None else 2)
    CHUNKS: gl.constexpr = WGMMA_M // ROWS
    # The chunks of a residual that are on their way at once. A gate for each row takes the registers of one.
    AHEAD: gl.constexpr = 2 if rows_per_gate is None else 1
    LAYOUT: gl.constexpr = coalesced_layout(T.block_n, 4)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    count = 0
    for tile_id in range(gl.program_id(0), grid.num_tiles, gl.num_programs(0)):
        layer, N, start_m, start_n = _locate(grid, T, tile_id)
        out = out_0
        for LAYER in gl.static_range(1, gl.constexpr(T.layers)):
            out = gl.where(layer == LAYER, out_1 if LAYER == 1 else out_2, out)
        offs_n = start_n + gl.arange(0, T.block_n, gl.SliceLayout(0, LAYOUT))[None, :]
        for consumer in range(results.full.shape[0]):
            first = start_m + consumer * WGMMA_M
            addends: tl.tuple = ()
            for CHUNK in gl.static_range(min(AHEAD, CHUNKS)):
                addends += (_load_ahead(residual, projections, first + CHUNK * ROWS + rows, offs_n, grid.M, N),)
            consumer_wait(results, count)
            sums: tl.tuple = ()
            for CHUNK in gl.static_range(CHUNKS):
                for PART in gl.static_range(gl.constexpr(T.parts)):
                    chunk = results.buffers.index(0).slice(CHUNK * ROWS, ROWS).slice(PART * T.block_n, T.block_n, 1)
                    sums += (chunk.load(LAYOUT),)
            consumer_release(results, count)
            count += 1

            for CHUNK in gl.static_range(CHUNKS):
                offs_m = first + CHUNK * ROWS + rows
                places, mask = offs_m.to(gl.int64) * N + offs_n, (offs_m < grid.M) & (offs_n < N)
                if T.parts == 2:
                    left, right = sums[2 * CHUNK].to(gl.float32), sums[2 * CHUNK + 1].to(gl.float32)
                    result = gated(left, right, alpha, limit, up_offset, ACTIVATION)
                    if out_1 is not None:
                        gl.store(out_1 + places, sums[2 * CHUNK], mask)
                        gl.store(out_2 + places, sums[2 * CHUNK + 1], mask)
                elif projections is not None:
                    left, right = addends[CHUNK][0].to(gl.float32), addends[CHUNK][1].to(gl.float32)
                    result, of_up = gated_gradients(
                        sums[CHUNK].to(gl.float32), left, right, alpha, limit, up_offset, ACTIVATION
                    )
                    gl.store(out_1 + places, of_up, mask)
                    if out_2 is not None:
                        gl.store(out_2 + places, gated(left, right, alpha, limit, up_offset, ACTIVATION), mask)
                else:
                    result = with_activation(sums[CHUNK], ACTIVATION).to(gl.float32)
                result = apply_gate(result, gate, rows_per_gate, offs_m, offs_n, grid.M, N)
                if residual is not None:
                    result += addends[CHUNK].to(gl.float32)
                gl.store(out + places, result, mask)
                if CHUNK + AHEAD < CHUNKS:
                    addends += (_load_ahead(residual, projections, offs_m + AHEAD * ROWS, offs_n, grid.M, N),)


@gluon.jit
def _load_ahead(
    residual: tl.tuple, projections: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor, M: tl.tensor, N: tl.tensor
) -> tl.tensor:
    if projections is None:
        loaded = load_residual(residual, offs_m, offs_n, M, N)
    else:
        loaded = (
            load_residual(projections[0], offs_m, offs_n, M, N),
            load_residual(projections[1], offs_m, offs_n, M, N),
        )
    return loaded
