"""The two consumers: each has 64 rows of a tile, and hands its rounded sums to the epilogue. T is a `config.Tiling`.

The last consumer also issues the loads, as in the dense layers. So it has the tile's first rows, and the other is free
to skip a tile in which it has none.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.tools.ragged_tma import to_ragged_indices

from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    matrix_at,
    producer_acquire,
    producer_commit,
)
from opweld.custom_ops.common.hopper.wgmma import WGMMA_M, positions_in, zero_acc
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.moe.experts.hopper import config
from opweld.custom_ops.moe.experts.schedule import read_tile
from opweld.custom_ops.runtime.gluon_internals import load_by_tma

BLOCK_M, BLOCK_N, BLOCK_K = gl.constexpr(config.BLOCK_M), gl.constexpr(config.BLOCK_N), gl.constexpr(config.BLOCK_K)
CONSUMERS, STAGES, _GROUP_M = gl.constexpr(2), gl.constexpr(4), gl.constexpr(2)


class Tile(NamedTuple):
    expert: tl.tensor
    """The number of experts, for the rows of none."""
    start_m: tl.tensor
    end_m: tl.tensor
    pid_n: tl.tensor
    begin_k: tl.tensor
    end_k: tl.tensor


class _Cursor(NamedTuple):
    """What is loaded next. It runs ahead of the products by the pipeline's stages, into the next tiles."""

    step: tl.tensor
    tile_id: tl.tensor
    k: tl.tensor
    tile: Tile


@gluon.constexpr_function
def tiles_across(T: config.Tiling) -> int:
    return -(-T.n // config.BLOCK_N)


@gluon.jit
def count_tiles(table: tl.tensor, T: tl.constexpr) -> tl.tensor:
    down = gl.to_tensor(T.experts * gl.cdiv(T.depth, BLOCK_M)) if T.form == "outer" else gl.load(table)
    return down * tiles_across(T)


@gluon.jit
def locate(table: tl.tensor, num_tiles: tl.tensor, tile_id: tl.tensor, T: tl.constexpr) -> Tile:
    """`table` is a schedule's, or in an outer product has each expert's first row."""
    pid_m, pid_n = grouped_tile(tile_id, num_tiles // tiles_across(T), tiles_across(T), _GROUP_M)
    if T.form == "outer":
        expert, start_m = pid_m // gl.cdiv(T.depth, BLOCK_M), pid_m % gl.cdiv(T.depth, BLOCK_M) * BLOCK_M
        tile = Tile(expert, start_m, gl.to_tensor(T.depth), pid_n, gl.load(table + expert), gl.load(table + expert + 1))
    else:
        expert, start_m, end_m = read_tile(table, pid_m)
        tile = Tile(expert, start_m, end_m, pid_n, gl.to_tensor(0), gl.to_tensor(T.depth))
    return tile


@gluon.jit
def first_row(tile: Tile, consumer: tl.tensor) -> tl.tensor:
    return tile.start_m + (CONSUMERS - 1 - consumer) * WGMMA_M


@gluon.jit
def _cursor_at(table: tl.tensor, num_tiles: tl.tensor, step: tl.tensor, tile_id: tl.tensor, T: tl.constexpr) -> _Cursor:
    return _Cursor(step, tile_id, gl.to_tensor(0), locate(table, num_tiles, gl.minimum(tile_id, num_tiles - 1), T))


@gluon.jit
def _load_next(
    cursor: _Cursor,
    operands: Pipeline,
    table: tl.tensor,
    num_tiles: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    T: tl.constexpr,
) -> _Cursor:
    step, tile_id, k, tile = cursor
    if tile_id < num_tiles:
        stage = producer_acquire(operands, step)
        full, owner = operands.full.index(stage), gl.minimum(tile.expert, T.experts - 1)
        mbarrier.expect(full, left.block_type.nbytes + right.block_type.nbytes)
        if T.form == "outer":  # Rows past the expert's last are read as zeros.
            wrap, end, row = to_ragged_indices(tile.begin_k, tile.end_k - tile.begin_k, k)
            place = [wrap, end, row, tile.pid_n * BLOCK_N]
        elif T.transposed:
            place = [owner, k, tile.pid_n * BLOCK_N]
        elif T.form == "halves":
            place = [owner, 0, tile.pid_n * (BLOCK_N // 2), k]
        else:
            place = [owner, tile.pid_n * BLOCK_N, k]
        load_by_tma(right, place, full, operands.companions.index(stage))
        own_place = [wrap, end, row, tile.start_m] if T.form == "outer" else [tile.start_m, k]
        load_by_tma(left, own_place, full, operands.buffers.index(stage))
        cursor = _Cursor(step + 1, tile_id, k + BLOCK_K, tile)
        if tile.begin_k + k + BLOCK_K >= tile.end_k:
            cursor = _cursor_at(table, num_tiles, step + 1, tile_id + gl.num_programs(0), T)
    return cursor


@gluon.jit
def consume(
    operands: Pipeline,
    results: Pipeline,
    table: tl.tensor,
    num_tiles: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    bias: tl.tensor,
    T: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> None:
    """An outer product of no rows takes one step, of zeros."""
    LOADS: gl.constexpr = CONSUMER == CONSUMERS - 1
    step, count = gl.to_tensor(0), CONSUMER
    if LOADS:
        cursor = _cursor_at(table, num_tiles, step, gl.program_id(0), T)
        for _ in range(STAGES):
            cursor = _load_next(cursor, operands, table, num_tiles, left, right, T)
    for tile_id in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile = locate(table, num_tiles, tile_id, T)
        k_tiles = gl.maximum(gl.cdiv(tile.end_k - tile.begin_k, BLOCK_K), 1)
        if LOADS or first_row(tile, CONSUMER) < tile.end_m:
            acc = zero_acc(BLOCK_N)
            running = _issue(operands, step, acc, False, T, CONSUMER)
            if bias is not None:
                addend = _load_bias(bias, tile, positions_in(acc, 1), T)
            for _ in range(1, k_tiles):
                running = _issue(operands, step + 1, running, True, T, CONSUMER)
                hopper.warpgroup_mma_wait(1, deps=[running])
                consumer_release(operands, step)
                step += 1
                if LOADS:
                    cursor = _load_next(cursor, operands, table, num_tiles, left, right, T)
            acc = hopper.warpgroup_mma_wait(0, deps=[running])
            consumer_release(operands, step)
            step += 1
            if LOADS:
                cursor = _load_next(cursor, operands, table, num_tiles, left, right, T)
            producer_acquire(results, count + CONSUMERS - 1)  # That is, the other consumer's turn is over.
            if bias is not None:
                acc += addend.to(gl.float32)[None, :]
            results.buffers.index(0).store(acc.to(results.buffers.dtype))
        else:
            for _ in range(k_tiles):
                consumer_wait(operands, step)
                consumer_release(operands, step)
                step += 1
            producer_acquire(results, count + CONSUMERS - 1)
        producer_commit(results, count)
        count += CONSUMERS


@gluon.jit
def _issue(
    operands: Pipeline, step: tl.tensor, acc: tl.tensor, USE_ACC: tl.constexpr, T: tl.constexpr, CONSUMER: tl.constexpr
) -> tl.tensor:
    stage = consumer_wait(operands, step)
    FIRST: gl.constexpr = (CONSUMERS - 1 - CONSUMER) * WGMMA_M
    left, right = matrix_at(operands.buffers, stage), operands.companions.index(stage)
    return hopper.warpgroup_mma(
        left.slice(FIRST, WGMMA_M, 1).permute((1, 0)) if T.form == "outer" else left.slice(FIRST, WGMMA_M),
        right.reshape([BLOCK_K, BLOCK_N]) if T.transposed else right.reshape([BLOCK_N, BLOCK_K]).permute((1, 0)),
        acc,
        use_acc=USE_ACC,
        is_async=True,
    )


@gluon.jit
def _load_bias(bias: tl.tensor, tile: Tile, columns: tl.tensor, T: tl.constexpr) -> tl.tensor:
    PARTS: gl.constexpr = 2 if T.form == "halves" else 1
    part, offs_n = columns // (BLOCK_N // PARTS), tile.pid_n * (BLOCK_N // PARTS) + columns % (BLOCK_N // PARTS)
    own = bias + gl.minimum(tile.expert, T.experts - 1).to(gl.int64) * T.n
    return gl.load(own + part * (T.n // PARTS) + offs_n, offs_n < T.n // PARTS, 0.0)
