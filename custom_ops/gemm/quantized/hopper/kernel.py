"""A persistent product in which two warpgroups take turns: one decodes weights while the other's are multiplied.

Each owns a slot of 128 of the weights' rows, or of 64 of a gate's and 64 of its up layer's. They share the rows of x,
which one more warp loads by TMA, along with the codes. A program's work is some whole tiles, and then perhaps one
split of a tile of the last wave, whose sums `reduce_splits` finishes.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_buffers,
    consumer_release,
    consumer_wait,
    invalidate_barriers,
    producer_acquire,
)
from opweld.custom_ops.common.hopper.wgmma import coalesced_layout, positions_in, zero_acc
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import split_blocks
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.quantized.hopper import config
from opweld.custom_ops.gemm.quantized.hopper.weights import (
    STRIPS,
    by_token,
    load_factors,
    load_planes,
    operand_of,
    prefetch_factors,
    warps_of_planes,
)
from opweld.custom_ops.gemm.quantized.layers import locate_layer, of_layer
from opweld.custom_ops.gemm.quantized.weights import address, span
from opweld.custom_ops.runtime.gluon_internals import load_by_tma

_SLOT, _CONSUMERS, _BLOCK_K = map(gl.constexpr, (config.SLOT, config.CONSUMERS, config.BLOCK_K))
_GROUP_M = gl.constexpr(16)
# Steps by which the scales are asked for in L2. Memory takes longer than the one step by which they are loaded.
_AHEAD = gl.constexpr(4)
_RESULTS = gl.constexpr(coalesced_layout(64, 4))
_RUN_TIME_SIZES = ["M", "whole_tiles", "split_k", "num_items"]


class Work(NamedTuple):
    M: tl.tensor
    whole_tiles: tl.tensor
    split_k: tl.tensor
    num_items: tl.tensor


@gluon.jit(do_not_specialize=_RUN_TIME_SIZES)
def quantized_gemm_by_warpgroups(
    outs: tl.tuple,
    partials: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    residual: tl.tuple,
    x: tl.tensor_descriptor,
    codes_0: tl.tensor_descriptor,
    codes_1: tl.tensor_descriptor,
    codes_2: tl.tensor_descriptor,
    M: tl.tensor,
    whole_tiles: tl.tensor,
    split_k: tl.tensor,
    num_items: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    STAGES: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A block of codes is half of a slot's."""
    rows = allocate_buffers(x, STAGES)
    codes = gl.allocate_shared_memory(gl.int16, [STAGES * _CONSUMERS, STRIPS, _BLOCK_K // 8, 64], codes_0.layout)
    pipeline = Pipeline(rows, codes, rows, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, _CONSUMERS))
    gdc_wait_and_launch(USE_GDC)
    work = Work(M, whole_tiles, split_k, num_items)
    gl.warp_specialize(
        [
            (_consume, (
                pipeline, work, outs, partials, weights, biases, residual, alpha, limit, up_offset, ACTIVATION, F, L, 0,
            )),
            (_consume, (
                pipeline, work, outs, partials, weights, biases, residual, alpha, limit, up_offset, ACTIVATION, F, L, 1,
            )),
            (_produce, (pipeline, work, x, codes_0, codes_1, codes_2, ACTIVATION, F, L)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip
    invalidate_barriers(pipeline)


@gluon.jit
def _locate_tile(tile: tl.tensor, M: tl.tensor, L: tl.constexpr, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its first row and its first slot."""
    pid_m, pair = grouped_tile(tile, gl.cdiv(M, BLOCK_M), (L.num_pid_n + _CONSUMERS - 1) // _CONSUMERS, _GROUP_M)
    return pid_m * BLOCK_M, pair * _CONSUMERS


@gluon.jit
def _locate_item(item: tl.tensor, work: Work, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its tile, its first step and the one past its last."""
    later = gl.maximum(item - work.whole_tiles, 0)
    first, end = split_blocks(
        later % work.split_k, gl.where(item < work.whole_tiles, 1, work.split_k), F.inputs // _BLOCK_K
    )
    return item - later + later // work.split_k, first, end


@gluon.jit
def _produce(
    pipeline: Pipeline,
    work: Work,
    x: tl.tensor_descriptor,
    codes_0: tl.tensor_descriptor,
    codes_1: tl.tensor_descriptor,
    codes_2: tl.tensor_descriptor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
) -> None:
    GATED: gl.constexpr = ACTIVATION is not None
    HALF: gl.constexpr = STRIPS // 2
    count = 0
    for item in range(gl.program_id(0), work.num_items, gl.num_programs(0)):
        tile, first, end = _locate_item(item, work, F)
        start_m, first_slot = _locate_tile(tile, work.M, L, x.block_shape[0])
        for step in range(first, end):
            stage = producer_acquire(pipeline, count)
            full = pipeline.full.index(stage)
            mbarrier.expect(full, x.block_type.nbytes + 2 * _CONSUMERS * codes_0.block_type.nbytes)
            for CONSUMER in gl.static_range(_CONSUMERS):
                layer, pid_n, _ = locate_layer(first_slot + CONSUMER, L, _SLOT, GATED)
                target, line = pipeline.companions.index(stage * _CONSUMERS + CONSUMER), step * (_BLOCK_K // 8)
                if GATED:
                    load_by_tma(codes_0, [pid_n * HALF, line, 0], full, target.slice(0, HALF))
                    load_by_tma(codes_1, [pid_n * HALF + L.first_up_strip, line, 0], full, target.slice(HALF, HALF))
                else:
                    for LAYER in gl.static_range(gl.constexpr(L.count)):
                        source = codes_0 if LAYER == 0 else codes_1 if LAYER == 1 else codes_2
                        for STRIP in gl.static_range(0, STRIPS, HALF):
                            place = [pid_n * STRIPS + STRIP, line, 0]
                            load_by_tma(source, place, full, target.slice(STRIP, HALF), pred=layer == LAYER)
            load_by_tma(x, [start_m, step * _BLOCK_K], full, pipeline.buffers.index(stage))
            count += 1


@gluon.jit
def _strips_of(
    weights: tl.tuple, slot: tl.tensor, index: tl.tensor, F: tl.constexpr, L: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight and the strip of each `index` among a slot's. Those past a layer's last repeat it."""
    EACH: gl.constexpr = STRIPS // 2 if GATED else STRIPS
    layer, pid_n, N = locate_layer(slot, L, _SLOT, GATED)
    strips = gl.minimum(pid_n * EACH + index % EACH, (N - 1) // F.strip)
    if GATED:
        layer = index // EACH
        strips += layer * L.first_up_strip
    return of_layer(weights, layer), strips


@gluon.jit
def _consume(
    pipeline: Pipeline,
    work: Work,
    outs: tl.tuple,
    partials: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    residual: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = pipeline.buffers.shape[1]
    SPAN: gl.constexpr = span(F, _BLOCK_K)
    count = 0
    for item in range(gl.program_id(0), work.num_items, gl.num_programs(0)):
        tile, first, end = _locate_item(item, work, F)
        start_m, slot = _locate_tile(tile, work.M, L, BLOCK_M)
        weight, strips = _strips_of(weights, slot + CONSUMER, warps_of_planes(), F, L, ACTIVATION is not None)
        factors = load_factors(weight, F, strips, first * _BLOCK_K, _BLOCK_K, SPAN)
        acc_0, acc_1 = zero_acc(BLOCK_M), zero_acc(BLOCK_M)
        for step in range(first, end):
            stage = consumer_wait(pipeline, count)
            codes, rows = pipeline.companions.index(stage * _CONSUMERS + CONSUMER), pipeline.buffers.index(stage)
            planes = load_planes(codes, factors, F, rows.dtype, SPAN)
            left_0, left_1 = operand_of(planes[0], planes[1], BLOCK_M), operand_of(planes[2], planes[3], BLOCK_M)
            factors = load_factors(weight, F, strips, gl.minimum(step + 1, end - 1) * _BLOCK_K, _BLOCK_K, SPAN)
            prefetch_factors(weight, F, strips, gl.minimum(step + _AHEAD, end - 1) * _BLOCK_K)
            running_0 = hopper.warpgroup_mma(left_0, rows.permute((1, 0)), acc_0, is_async=True)
            running_1 = hopper.warpgroup_mma(left_1, rows.permute((1, 0)), acc_1, is_async=True)
            acc_0, acc_1, _, _ = hopper.warpgroup_mma_wait(0, deps=[running_0, running_1, left_0, left_1])
            consumer_release(pipeline, count)
            count += 1

        acc = gl.convert_layout(by_token(acc_0, acc_1), _RESULTS)
        if item < work.whole_tiles:
            _finish(
                acc, start_m, slot + CONSUMER, work.M, outs, weights, biases, residual, alpha, limit, up_offset,
                ACTIVATION, F, L,
            )  # fmt: skip
        else:
            gl.store(_partial_sums(partials, item - work.whole_tiles, CONSUMER, 0, acc, BLOCK_M), acc)


@gluon.jit
def _partial_sums(
    partials: tl.tensor, split: tl.tensor, consumer: tl.tensor, row: tl.tensor, like: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """`split` counts across the tiles."""
    offs_m, offs_n = row + positions_in(like, 0)[:, None], positions_in(like, 1)[None, :]
    return partials + ((split * _CONSUMERS + consumer) * BLOCK_M + offs_m) * _SLOT + offs_n


@gluon.jit
def _finish(
    acc: tl.tensor,
    start_m: tl.tensor,
    slot: tl.tensor,
    M: tl.tensor,
    outs: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    residual: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
) -> None:
    GATED: gl.constexpr = ACTIVATION is not None
    WIDTH: gl.constexpr = _SLOT // 2 if GATED else _SLOT
    lanes = positions_in(acc, 1)[None, :]
    weight, strips = _strips_of(weights, slot, lanes // F.strip, F, L, GATED)
    acc *= gl.load(address(weight, F, "channel_scales", 0, strips, 0, gl.float32) + lanes % F.strip)
    layer, pid_n, N = locate_layer(slot, L, _SLOT, GATED)
    for LAYER in gl.static_range(gl.constexpr(L.count)):
        if L.biased[LAYER]:
            is_own = (lanes // WIDTH if GATED else layer) == LAYER
            acc += load_float(
                biases[LAYER] + pid_n * WIDTH + lanes % WIDTH, is_own & (pid_n * WIDTH + lanes % WIDTH < N)
            )
    if GATED:
        gate, up = acc.reshape(acc.shape[0], 2, WIDTH).permute(0, 2, 1).split()
        acc = gl.convert_layout(gated(gate, up, alpha, limit, up_offset, ACTIVATION), _RESULTS, True)
    offs_m, offs_n = start_m + positions_in(acc, 0)[:, None], pid_n * WIDTH + positions_in(acc, 1)[None, :]
    mask = (offs_m < M) & (offs_n < N)
    if residual is not None:
        acc += load_float(address_2d(residual, offs_m, offs_n), mask)
    gl.store(of_layer(outs, layer) + offs_m.to(gl.int64) * N + offs_n, acc, mask)


@gluon.jit(do_not_specialize=_RUN_TIME_SIZES)
def reduce_splits(
    outs: tl.tuple,
    partials: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    residual: tl.tuple,
    M: tl.tensor,
    whole_tiles: tl.tensor,
    split_k: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ROWS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes some ROWS of one slot, and adds their splits up in order."""
    PARTS: gl.constexpr = BLOCK_M // ROWS
    row, slots = gl.program_id(0) % PARTS * ROWS, gl.program_id(0) // PARTS
    tile, consumer = slots // _CONSUMERS, slots % _CONSUMERS
    start_m, slot = _locate_tile(whole_tiles + tile, M, L, BLOCK_M)
    gdc_wait_and_launch(USE_GDC)
    acc = gl.full([ROWS, _SLOT], 0.0, gl.float32, _RESULTS)
    for first in range(0, split_k, 8):
        for LATER in gl.static_range(8):
            pointers = _partial_sums(partials, tile * split_k + first + LATER, consumer, row, acc, BLOCK_M)
            acc += gl.load(pointers, first + LATER < split_k, 0.0)
    _finish(
        acc,
        start_m + row,
        slot + consumer,
        M,
        outs,
        weights,
        biases,
        residual,
        alpha,
        limit,
        up_offset,
        ACTIVATION,
        F,
        L,
    )
