"""The scaled GEMM by warpgroups: a producer warp, and one or two consumers that each own 64 rows of a tile.

A consumer waits for each piece's FP8 products, and adds them to its float32 sums while the other consumer multiplies.
Scales by blocks go into that addition, and so cost nothing. Adapters' updates follow in 16 bits, as further steps
whose operands have the same bytes. T is a `config.Tiling`.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_buffers,
    allocate_metadata,
    consumer_release,
    consumer_wait,
    invalidate_barriers,
    matrix_at,
    producer_acquire,
    read_metadata,
    stage_of,
    write_metadata,
)
from opweld.custom_ops.common.hopper.wgmma import WGMMA_M, acc_layout, coalesced_layout, positions_in
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.quantization import encode, magnitudes, scales_for
from opweld.custom_ops.gemm.dense.epilogue import load_residual
from opweld.custom_ops.gemm.scaled.config import RANK_STEP
from opweld.custom_ops.gemm.scaled.tile import BLOCK_K, Tile, count_row_tiles, locate, of_layer, store_result
from opweld.custom_ops.runtime.gluon_internals import barrier, load_by_tma, reinterpret
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

_TILE_WORDS = gl.constexpr(len(Tile._fields))
_RANK_STEP = gl.constexpr(RANK_STEP)


@gluon.jit(do_not_specialize=["M", "num_pid_n", "k_tiles", "experts", "rows_per_gate", "scale_strides", "bias_stride"])
def scaled_by_warpgroups(
    outs: tl.tuple,
    out_scales: tl.tensor,
    static_scale: tl.tuple,
    x: tl.tensor_descriptor,
    x_scales: tl.tuple,
    weight_0: tl.tensor_descriptor,
    weight_1: tl.tensor_descriptor,
    weight_2: tl.tensor_descriptor,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    weight_scales: tl.tuple,
    scale_strides: tl.tuple,
    biases: tl.tuple,
    bias_stride: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    table: tl.tensor,
    k_bounds: tl.tensor,
    scatter: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    widths: tl.tuple,
    num_pid_n: tl.tensor,
    k_tiles: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUT_DTYPE: tl.constexpr,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A gate's up layer has the next weight, scales and bias. `scale_strides` are between experts and rows.

    A gated product also writes its two projections, if `outs` has them.
    """
    CONSUMERS: gl.constexpr = T.block_m // WGMMA_M
    rows, weights = allocate_buffers(x, T.stages), allocate_buffers(weight_0, T.stages * T.pieces)
    operands = Pipeline(rows, weights, rows, allocate_barriers(T.stages, 1), allocate_barriers(T.stages, CONSUMERS))
    words = allocate_metadata(2 * _TILE_WORDS)
    tiles = Pipeline(words, words, words, allocate_barriers(2, 1), allocate_barriers(2, CONSUMERS))
    gdc_wait_and_launch(USE_GDC)

    num_pid_m = count_row_tiles(table, M, T)
    num_tiles = num_pid_m * num_pid_n * (1 if k_bounds is None else experts)
    _specialize_warps(
        (
            operands, tiles, num_tiles, outs, out_scales, static_scale, x_scales, weight_scales, scale_strides, biases,
            bias_stride, residual, gate, rows_per_gate, scatter, experts, M, widths, alpha, limit, up_offset,
            table is not None, k_bounds is not None, ACTIVATION, OUT_DTYPE, T,
        ),
        (
            operands, tiles, num_tiles, num_pid_m, num_pid_n, table, k_bounds, experts, M, widths, k_tiles, x, weight_0,
            weight_1, weight_2, low, factors, T,
        ),
        CONSUMERS,
    )  # fmt: skip
    invalidate_barriers(operands)
    invalidate_barriers(tiles)


@gluon.jit
def _specialize_warps(consumer_args: tl.tuple, producer_args: tl.tuple, CONSUMERS: tl.constexpr) -> None:
    if CONSUMERS == 1:
        gl.warp_specialize([(_run, (consumer_args, 0)), (_produce, producer_args)], [1], [40])
    else:
        gl.warp_specialize(
            [(_run, (consumer_args, 0)), (_run, (consumer_args, 1)), (_produce, producer_args)], [4, 1], [232, 40]
        )


@gluon.jit
def _run(args: tl.tuple, CONSUMER: tl.constexpr) -> None:
    _consume(*args, CONSUMER)


@gluon.jit
def _produce(
    operands: Pipeline,
    tiles: Pipeline,
    num_tiles: tl.tensor,
    num_pid_m: tl.tensor,
    num_pid_n: tl.tensor,
    table: tl.tensor,
    k_bounds: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    widths: tl.tuple,
    k_tiles: tl.tensor,
    x: tl.tensor_descriptor,
    weight_0: tl.tensor_descriptor,
    weight_1: tl.tensor_descriptor,
    weight_2: tl.tensor_descriptor,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    T: tl.constexpr,
) -> None:
    step, tile_iter = 0, 0
    for tile_id in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = locate(tile_id, num_pid_m, num_pid_n, table, k_bounds, M, widths, k_tiles, T)
        write_metadata(tiles, producer_acquire(tiles, tile_iter), tile)
        mbarrier.arrive(tiles.full.index(stage_of(tiles, tile_iter)))
        tile_iter += 1  # noqa: SIM113  (Triton has no enumerate)
        owner = 0 if table is None else gl.minimum(tile.expert, experts - 1)
        for k in range(tile.first_k, tile.end_k):
            stage = producer_acquire(operands, step)
            full = operands.full.index(stage)
            mbarrier.expect(full, x.block_type.nbytes + T.pieces * weight_0.block_type.nbytes)
            load_by_tma(x, [tile.start_m, k * BLOCK_K], full, operands.buffers.index(stage))
            for PIECE in gl.static_range(gl.constexpr(T.pieces)):
                target = operands.companions.index(stage * T.pieces + PIECE)
                place = [owner, _start_of(tile, PIECE, T), k * BLOCK_K]
                if T.gated:
                    load_by_tma(weight_0 if PIECE == 0 else weight_1, place, full, target)
                else:
                    for LAYER in gl.static_range(gl.constexpr(T.layers)):
                        source = weight_0 if LAYER == 0 else weight_1 if LAYER == 1 else weight_2
                        load_by_tma(source, place, full, target, pred=tile.layer == LAYER)
            step += 1
        if T.rank:
            step = _load_adapters(operands, step, tile, M, widths, low, factors, T)


@gluon.jit
def _in_16_bits(buffer: gl.shared_memory_descriptor, ROWS: tl.constexpr) -> gl.shared_memory_descriptor:
    return reinterpret(buffer, gl.bfloat16, [ROWS, _RANK_STEP], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _load_adapters(
    operands: Pipeline,
    step: tl.tensor,
    tile: Tile,
    M: tl.tensor,
    widths: tl.tuple,
    low: tl.tensor_descriptor,
    factors: tl.tensor_descriptor,
    T: tl.constexpr,
) -> tl.tensor:
    above = 0
    for LAYER in gl.static_range(1, gl.constexpr(T.layers)):
        above += gl.where(tile.layer >= LAYER, widths[LAYER - 1], 0)
    for start_r in range(0, T.rank, _RANK_STEP):
        stage = producer_acquire(operands, step)
        full, rows = operands.full.index(stage), _in_16_bits(operands.buffers.index(stage), T.block_m)
        mbarrier.expect(full, low.block_type.nbytes + T.pieces * factors.block_type.nbytes)
        load_by_tma(low, [tile.layer * M + tile.start_m, start_r], full, rows)
        for PIECE in gl.static_range(gl.constexpr(T.pieces)):
            target = _in_16_bits(operands.companions.index(stage * T.pieces + PIECE), T.piece_n)
            first = PIECE * widths[0] if T.gated else above
            load_by_tma(factors, [first + _start_of(tile, PIECE, T), start_r], full, target)
        step += 1
    return step


@gluon.jit
def _add_updates(
    operands: Pipeline, step: tl.tensor, sums: tl.tuple, T: tl.constexpr, CONSUMER: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    totals: tl.tuple = ()
    for PIECE in gl.static_range(gl.constexpr(T.pieces)):
        totals += (gl.convert_layout(sums[PIECE], acc_layout(T.piece_n), assert_trivial=True),)
    for _ in gl.static_range(0, gl.constexpr(T.rank), _RANK_STEP):
        stage = consumer_wait(operands, step)
        low = _in_16_bits(operands.buffers.index(stage), T.block_m).slice(CONSUMER * WGMMA_M, WGMMA_M)
        earlier, totals = totals, ()
        for PIECE in gl.static_range(gl.constexpr(T.pieces)):
            factor = _in_16_bits(operands.companions.index(stage * T.pieces + PIECE), T.piece_n).permute((1, 0))
            running = hopper.warpgroup_mma(low, factor, earlier[PIECE], is_async=True)
            totals += (hopper.warpgroup_mma_wait(0, deps=[running]),)
        consumer_release(operands, step)
        step += 1
    return totals, step


@gluon.jit
def _start_of(tile: Tile, PIECE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return tile.pid_n * T.block_n + (0 if T.gated else PIECE * T.piece_n)


@gluon.jit
def _read_tile(tiles: Pipeline, stage: tl.tensor) -> Tile:
    """Read again after the loop, it takes no registers within it."""
    fields: tl.tuple = ()
    for INDEX in gl.static_range(_TILE_WORDS):
        fields += (read_metadata(tiles, stage, INDEX),)
    return Tile(*fields)


@gluon.constexpr_function
def _acc_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _consume(
    operands: Pipeline,
    tiles: Pipeline,
    num_tiles: tl.tensor,
    outs: tl.tuple,
    out_scales: tl.tensor,
    static_scale: tl.tuple,
    x_scales: tl.tuple,
    weight_scales: tl.tuple,
    scale_strides: tl.tuple,
    biases: tl.tuple,
    bias_stride: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    scatter: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    widths: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    GROUPED_BY_ROWS: tl.constexpr,
    GROUPED_BY_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUT_DTYPE: tl.constexpr,
    T: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> None:
    PIECES: gl.constexpr = T.pieces
    Q: gl.constexpr = T.quantization
    RESULTS: gl.constexpr = 1 if T.gated else T.pieces
    LAYOUT: gl.constexpr = coalesced_layout(T.piece_n, 4)
    zero = gl.full([WGMMA_M, T.piece_n], 0, gl.int32 if T.integers else gl.float32, _acc_layout(T.piece_n))
    # What a tile's columns need at its end is loaded at its start, with one value for each thread.
    lanes = gl.arange(0, T.piece_n, gl.BlockedLayout([1], [32], [4], [0]))
    step, tile_iter = 0, 0
    for _ in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = _read_tile(tiles, consumer_wait(tiles, tile_iter))
        owner, N = gl.minimum(tile.expert, experts - 1) if GROUPED_BY_ROWS else 0, of_layer(widths, tile.layer)
        own_rows = gl.minimum(tile.start_m + CONSUMER * WGMMA_M + positions_in(zero, 0), tile.end_m - 1)
        row_scales = x_scales[0] + own_rows.to(gl.int64) * x_scales[1]
        column_scales: tl.tuple = ()
        column_biases: tl.tuple = ()
        for PIECE in gl.static_range(PIECES):
            columns = gl.minimum(_start_of(tile, PIECE, T) + lanes, N - 1)
            scales = weight_scales[PIECE] if T.gated else of_layer(weight_scales, tile.layer)
            scales += gl.cast(owner, gl.int64) * scale_strides[0]
            if T.weight_by_blocks:
                column_scales += (scales + gl.minimum(_start_of(tile, PIECE, T), N - 1) // BLOCK_K * scale_strides[1],)
            else:
                column_scales += (gl.load(scales + columns * scale_strides[1]),)
            if biases is not None:
                bias = biases[PIECE] if T.gated else of_layer(biases, tile.layer)
                column_biases += (gl.load(bias + gl.cast(owner, gl.int64) * bias_stride + columns),)
        row_factors: tl.tensor = 1.0 if T.x_by_blocks else gl.load(row_scales)

        if GROUPED_BY_ROWS and CONSUMER:
            tile, step = _skip_padding(operands, step, tile)
        sums, step = _mainloop(operands, step, tile, zero, row_scales, column_scales, T, CONSUMER)

        tile = _read_tile(tiles, stage_of(tiles, tile_iter))
        consumer_release(tiles, tile_iter)
        tile_iter += 1  # noqa: SIM113  (Triton has no enumerate)
        owner, N = gl.minimum(tile.expert, experts - 1) if GROUPED_BY_ROWS else 0, of_layer(widths, tile.layer)
        offs_m = tile.start_m + CONSUMER * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))[:, None]
        rows = offs_m if scatter is None else gl.load(scatter + offs_m, offs_m < tile.end_m, 0)
        offs_n = gl.arange(0, T.piece_n, gl.SliceLayout(0, LAYOUT))[None, :]

        unscaled, sums = sums, ()
        for PIECE in gl.static_range(PIECES):
            result = unscaled[PIECE].to(gl.float32)
            if not T.weight_by_blocks:
                result *= _by_column(column_scales[PIECE], result)
            if not T.x_by_blocks:
                result *= row_factors[:, None]
            if biases is not None:
                result += _by_column(column_biases[PIECE].to(gl.float32), result)
            sums += (result,)
        if T.rank:
            sums, step = _add_updates(operands, step, sums, T, CONSUMER)

        results: tl.tuple = ()
        addends: tl.tuple = ()
        for PIECE in gl.static_range(PIECES):
            if not T.gated:
                results += (with_activation(sums[PIECE], ACTIVATION).to(OUT_DTYPE),)
            elif len(outs) > 1:  # Backward computes the activation again, from what is kept.
                kept, columns = sums[PIECE].to(OUT_DTYPE), _start_of(tile, 0, T) + offs_n
                places, mask = rows.to(gl.int64) * N + columns, (offs_m < tile.end_m) & (columns < N)
                gl.store(outs[1 + PIECE] + places, gl.convert_layout(kept, LAYOUT), mask)
                results += (kept.to(gl.float32),)
            else:
                results += (sums[PIECE],)
            addends += (load_residual(residual, rows, _start_of(tile, PIECE, T) + offs_n, M, N),)
        if T.gated:
            results = (gated(results[0], results[1], alpha, limit, up_offset, ACTIVATION).to(OUT_DTYPE),)

        out = of_layer(outs, tile.layer) + (tile.expert.to(gl.int64) * M * N if GROUPED_BY_K else 0)
        for PIECE in gl.static_range(RESULTS):
            start_n, rounded = _start_of(tile, PIECE, T), gl.convert_layout(results[PIECE], LAYOUT)
            mask_m = (offs_m < tile.end_m) & (start_n < N)
            if GROUPED_BY_ROWS:
                rounded = gl.where(tile.expert < experts, rounded, 0.0)
            if Q is not None:
                given = None if static_scale is None else gl.load(static_scale[0] + owner * static_scale[1])
                first = tile.start_m + CONSUMER * WGMMA_M
                _store_quantized(out, out_scales, given, rounded, first, start_n, tile.end_m, N, Q)
            else:
                addend = None if residual is None else addends[PIECE]
                store_result(rounded, addend, out, gate, rows_per_gate, rows, mask_m, start_n + offs_n, M, N)


@gluon.jit
def _store_quantized(
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    values: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    Q: tl.constexpr,
) -> None:
    """The scales are stored as a vector. As a column, each would be stored once for every value that a thread has."""
    rows, offs_n = start_m + positions_in(values, 0), start_n + positions_in(values, 1)[None, :]
    values, is_real = gl.where(offs_n < N, values, 0.0).to(gl.float32), (rows < M) & (start_n < N)
    factors, reciprocals = scales_for(gl.max(magnitudes(values), 1), static_scale, Q)
    gl.store(scales + rows.to(gl.int64) * gl.cdiv(N, BLOCK_K) + start_n // BLOCK_K, factors, is_real)
    rounded = encode(values * (reciprocals[:, None] if static_scale is None else reciprocals), Q)
    gl.store(codes + rows[:, None].to(gl.int64) * N + offs_n, rounded, is_real[:, None] & (offs_n < N))


@gluon.jit
def _skip_padding(operands: Pipeline, step: tl.tensor, tile: Tile) -> tuple[Tile, tl.tensor]:
    """An expert's last tile may have no row for the second consumer, which then leaves the tensor cores alone."""
    end_k = gl.where(tile.start_m + WGMMA_M < tile.end_m, tile.end_k, tile.first_k)
    for _ in range(end_k, tile.end_k):
        consumer_wait(operands, step)
        consumer_release(operands, step)
        step += 1
    return Tile(tile.layer, tile.expert, tile.start_m, tile.end_m, tile.pid_n, tile.first_k, end_k), step


@gluon.jit
def _by_column(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _mainloop(
    operands: Pipeline,
    step: tl.tensor,
    tile: Tile,
    zero: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tuple,
    T: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Stages are released and awaited while a wgmma runs, so that only the additions stand between two of them.

    Scales by blocks come as pointers, and each step loads the next one's.
    """
    sums: tl.tuple = (zero, zero) if T.pieces == 2 else (zero,)
    products = zero
    next_by_row, next_by_piece = _load_scales(row_scales, column_scales, tile.first_k, tile.end_k, T)
    consumer_wait(operands, step, tile.first_k < tile.end_k)
    for k in range(tile.first_k, tile.end_k):
        by_row, by_piece = next_by_row, next_by_piece
        next_by_row, next_by_piece = _load_scales(row_scales, column_scales, k + 1, tile.end_k, T)
        stage = stage_of(operands, step)
        a = operands.buffers.index(stage).slice(CONSUMER * WGMMA_M, WGMMA_M)
        earlier, sums = sums, ()
        for PIECE in gl.static_range(gl.constexpr(T.pieces)):
            b = matrix_at(operands.companions, stage * T.pieces + PIECE).permute((1, 0))
            if T.integers:
                running = hopper.warpgroup_mma(a, b, earlier[PIECE], is_async=True)
            else:  # The compiler cannot know that the last products are unused, and so gives these their registers.
                running = hopper.warpgroup_mma(a, b, products, use_acc=step < 0, is_async=True)
            if PIECE == 0:
                consumer_release(operands, step - 1, k > tile.first_k)
                barrier()  # Or Triton puts one before the next wgmma, while the tensor cores wait.
            if T.pieces - 1 == PIECE:
                consumer_wait(operands, step + 1, k + 1 < tile.end_k)
            products = hopper.warpgroup_mma_wait(0, deps=[running])
            factors = by_row * by_piece[PIECE] if T.x_by_blocks or T.weight_by_blocks else None
            sums += (products if T.integers else _promoted(products, factors, earlier[PIECE]),)
        step += 1
    consumer_release(operands, step - 1, tile.first_k < tile.end_k)
    return sums, step


@gluon.jit
def _load_scales(
    row_scales: tl.tensor, column_scales: tl.tuple, k: tl.tensor, end_k: tl.tensor, T: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    one = gl.cast(1, gl.float32)
    by_piece: tl.tuple = ()
    for PIECE in gl.static_range(gl.constexpr(T.pieces)):
        by_piece += (gl.load(column_scales[PIECE] + k, k < end_k) if T.weight_by_blocks else one,)
    return gl.load(row_scales + k, k < end_k)[:, None] if T.x_by_blocks else one, by_piece


@triton.jit
def _multiply_add(products: tl.tensor, factors: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return (products if factors is None else products * factors) + sums


@interpreted_as(_multiply_add)
@triton.jit
def _promoted(products: tl.tensor, factors: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The compiler would move plain arithmetic past the next wgmma, which then needs registers of its own."""
    if factors is None:
        total = tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", (products, sums), tl.float32, False, pack=1)
    else:
        operands = (products, factors, sums)
        total = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, tl.float32, False, pack=1)
    return total
