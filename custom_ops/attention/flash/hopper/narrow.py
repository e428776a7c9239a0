"""Forward for heads of up to 64 channels, whose softmax takes longer than their products.

Nothing is gained there by overlapping a warpgroup's own products, and much by having four warpgroups on an SM. So this
kernel has no producer warp, and keeps to 128 registers. Each step first asks for the next step's blocks, and a tile's
last step for the next tile's, so that a short sequence does not wait for memory between its few steps.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.attention.flash.block_list import block_start, find_blocks
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.hopper.producer import WorkTile, load_rows, locate_tile
from opweld.custom_ops.attention.flash.hopper.softmax import Scoring, block_softmax, finish_rows
from opweld.custom_ops.common.hopper.pipeline import allocate_barriers, allocate_buffers, matrix_at, matrix_shape
from opweld.custom_ops.common.hopper.wgmma import (
    as_operand,
    coalesced_layout,
    empty_softmax,
    issue_wgmma,
    positions_in,
    scale_rows,
    store_rows,
    zero_acc,
)
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.runtime.gluon_internals import barrier, load_by_tma


@gluon.jit(do_not_specialize=[*RUN_TIME_SIZES, "total_tiles", "sharers"])
def forward_of_narrow_heads(
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    bias: tl.tensor_descriptor,
    sharers: tl.tensor,
    counter: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    sinks: tl.tensor,
    slopes: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    total_tiles: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    l2_swizzle: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    IS_PLAIN: tl.constexpr,
    BIAS_HIDES_ALL: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """IS_PLAIN is `config.is_plain`. Such a call has an `l2_swizzle` just if it is causal.

    Without a `counter`, the programs take the tiles in turn. A `bias` stands in for the `mask`. If so many `sharers`
    have one for each head, a head's sequences follow one another, and find it in L2.
    """
    BLOCK_M: gl.constexpr = matrix_shape(q.block_shape)[0]
    BLOCK_N: gl.constexpr = matrix_shape(k.block_shape)[0]
    WIDTH: gl.constexpr = matrix_shape(v.block_shape)[1]
    queries, keys, values = allocate_buffers(q, 2), allocate_buffers(k, 2), allocate_buffers(v, 2)
    biases = keys if bias is None else allocate_buffers(bias, 2)
    full = allocate_barriers(2, 1)
    gdc_wait_and_launch(USE_GDC)

    whole = (q_len, k_len, min_diag, max_diag)
    tile_idx, tile_iter, block_iter = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    work, blocks = _work_at(
        tile_idx, total_tiles, heads, sharers, l2_swizzle, summary, bounds, segments, whole, BLOCK_M, BLOCK_N,
        BOTTOM_RIGHT, IS_PLAIN,
    )  # fmt: skip
    start_n, kv_head = _start_of(work, blocks, 0, BLOCK_N, IS_PLAIN), work.head // num_queries_per_kv
    _load_block(keys, values, biases, full, k, v, bias, work, kv_head, 0, start_n, block_iter, q.block_type.nbytes)
    _load_queries(queries, full, q, work, tile_iter, block_iter)
    while tile_idx < total_tiles:
        if counter is not None:  # Its answer is needed only in the last step.
            threads = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            asks = (threads == 0) & (gl.num_programs(0) < total_tiles)
            ticket = gl.atomic_add(counter + threads, threads + 1, asks, sem="relaxed")
        row_max, row_sum = empty_softmax(BLOCK_N)
        acc = zero_acc(WIDTH)
        next_work, next_blocks = work, blocks
        for step in range(work.num_blocks):
            barrier()  # All warps have finished with the other stage.
            next_start = start_n
            if step + 1 < work.num_blocks:
                next_start = _start_of(work, blocks, step + 1, BLOCK_N, IS_PLAIN)
                _load_block(
                    keys, values, biases, full, k, v, bias, work, kv_head, step + 1, next_start, block_iter + 1, 0
                )
            else:
                if counter is not None:
                    tile_idx = gl.sum(gl.where(asks, ticket, 0), 0)
                tile_idx += gl.num_programs(0)
                if tile_idx < total_tiles:
                    next_work, next_blocks = _work_at(
                        tile_idx, total_tiles, heads, sharers, l2_swizzle, summary, bounds, segments, whole, BLOCK_M,
                        BLOCK_N, BOTTOM_RIGHT, IS_PLAIN,
                    )  # fmt: skip
                    next_start = _start_of(next_work, next_blocks, 0, BLOCK_N, IS_PLAIN)
                    kv_head = next_work.head // num_queries_per_kv
                    _load_block(
                        keys, values, biases, full, k, v, bias, next_work, kv_head, 0, next_start, block_iter + 1,
                        q.block_type.nbytes,
                    )  # fmt: skip
                    _load_queries(queries, full, q, next_work, tile_iter + 1, block_iter + 1)

            stage = block_iter & 1
            mbarrier.wait(full.index(stage), (block_iter >> 1) & 1)
            qk_async = issue_wgmma(queries, tile_iter & 1, matrix_at(keys, stage), block_iter)
            qk = hopper.warpgroup_mma_wait(0, deps=[qk_async])
            if IS_PLAIN:
                if l2_swizzle is None:
                    if start_n + BLOCK_N > work.k_len:
                        qk = gl.where(positions_in(qk, 1)[None, :] < work.k_len - start_n, qk, -INFINITY)
                elif start_n + BLOCK_N > _keys_seen(work.own_start, work.k_len, work.max_diag):
                    seen = _keys_seen(work.own_start + positions_in(qk, 0), work.k_len, work.max_diag) - start_n
                    qk = gl.where(positions_in(qk, 1)[None, :] < seen[:, None], qk, -INFINITY)
                p, alpha, row_max, row_sum = online_softmax(qk, score_scale, row_max, row_sum)
            else:
                p, alpha, row_max, row_sum = block_softmax(
                    qk, row_max, row_sum, work, work.own_start, start_n,
                    mask if bias is None else (matrix_at(biases, stage),) * (1 + BIAS_HIDES_ALL), summary, slopes,
                    Scoring(
                        score_scale, cap_scale, mask_fill, noise, drop_below, keep_scale, bounds, heads, q_len, k_len,
                        BOTTOM_RIGHT,
                    ),
                    q.dtype, step < work.num_mask_blocks,
                )  # fmt: skip
            operand = as_operand(p, q.dtype, WIDTH)
            pv_async = hopper.warpgroup_mma(operand, matrix_at(values, stage), scale_rows(acc, alpha), is_async=True)
            acc, _ = hopper.warpgroup_mma_wait(0, deps=[pv_async, operand])
            start_n = next_start
            block_iter += 1

        if IS_PLAIN and bounds is not None and work.k_len == 0:  # The softmax of no keys has made NaN.
            row_max, row_sum = empty_softmax(BLOCK_N)
            acc = zero_acc(WIDTH)
        results = finish_rows(
            lse, shifted_lse, acc, row_max, row_sum, work, work.own_start, sinks, summary,
            Scoring(
                score_scale, cap_scale, mask_fill, noise, drop_below, keep_scale, bounds, heads, q_len, k_len,
                BOTTOM_RIGHT,
            ),
        )  # fmt: skip
        # The spent queries make room to turn the results into whole rows, before TMA writes there again.
        scratch = matrix_at(queries, tile_iter & 1)
        scratch.store(results.to(q.dtype))
        hopper.fence_async_shared()
        rows = scratch.load(coalesced_layout(WIDTH, gl.num_warps()))
        store_rows(out, work.q_origin, work.head, work.own_start, work.q_len, VALUE_SIZE, rows)
        work, blocks = next_work, next_blocks
        tile_iter += 1
    barrier()
    for STAGE in gl.static_range(2):
        mbarrier.invalidate(full.index(STAGE))


@gluon.jit
def _work_at(
    tile_idx: tl.tensor,
    total_tiles: tl.tensor,
    heads: tl.tensor,
    sharers: tl.tensor,
    l2_swizzle: tl.tensor,
    summary: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    whole: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    IS_PLAIN: tl.constexpr,
) -> tuple[WorkTile, tl.tuple]:
    """A tile with nothing to see, or with no queries, has one mask block: some step must load for the next tile."""
    batch, sequence, head, start_m, q_origin, k_origin, extent = locate_tile(
        tile_idx, total_tiles, heads if sharers is None else sharers, 0, 1, l2_swizzle, bounds, segments, whole,
        BLOCK_M, False, BOTTOM_RIGHT,
    )  # fmt: skip
    if sharers is not None:
        batch, sequence, head, q_origin, k_origin = head, head, batch, head, head
    blocks = find_blocks(summary, batch, head, start_m, extent, BLOCK_M, BLOCK_N, False)
    keys = extent[1] if l2_swizzle is None else _keys_seen(start_m + BLOCK_M - 1, extent[1], extent[3])
    count = gl.cdiv(keys, BLOCK_N) if IS_PLAIN else gl.maximum(blocks[0], 0) + blocks[1]
    is_idle = count == 0 if bounds is None else (count == 0) | (start_m >= extent[0])
    counts = (gl.where(is_idle, 1, count), gl.where(is_idle, 1, blocks[1]))
    return WorkTile(*counts, batch, sequence, head, start_m, q_origin, k_origin, *extent), blocks


@gluon.jit
def _keys_seen(query: tl.tensor, k_len: tl.tensor, max_diag: tl.tensor) -> tl.tensor:
    return gl.minimum(query + max_diag + 1, k_len)


@gluon.jit
def _start_of(
    work: WorkTile, blocks: tl.tuple, step: tl.tensor, BLOCK_N: tl.constexpr, IS_PLAIN: tl.constexpr
) -> tl.tensor:
    start = gl.to_tensor(step * BLOCK_N)
    if not IS_PLAIN:
        if step < work.num_mask_blocks:
            start = block_start(blocks, step, BLOCK_N, True)
        else:
            start = block_start(blocks, step - work.num_mask_blocks, BLOCK_N, False)
    return start


@gluon.jit
def _load_block(
    keys: gl.shared_memory_descriptor,
    values: gl.shared_memory_descriptor,
    biases: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    bias: tl.tensor_descriptor,
    work: WorkTile,
    kv_head: tl.tensor,
    step: tl.tensor,
    start_n: tl.tensor,
    block_iter: tl.tensor,
    QUERY_BYTES: tl.constexpr,
) -> None:
    """A tile's queries arrive with its first block."""
    stage, place = block_iter & 1, (work.k_origin, kv_head, work.k_len)
    BYTES: gl.constexpr = QUERY_BYTES + k.block_type.nbytes + v.block_type.nbytes
    if bias is not None and step < work.num_mask_blocks:
        mbarrier.expect(full.index(stage), BYTES + bias.block_type.nbytes)
        record = gl.minimum(work.batch, bias.shape[0] - 1), gl.minimum(work.head, bias.shape[1] - 1)
        load_by_tma(bias, [record[0], record[1], work.own_start, start_n], full.index(stage), biases.index(stage))
    else:
        mbarrier.expect(full.index(stage), BYTES)
    load_rows(k, place, start_n, full.index(stage), keys.index(stage))
    load_rows(v, place, start_n, full.index(stage), values.index(stage))


@gluon.jit
def _load_queries(
    queries: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    q: tl.tensor_descriptor,
    work: WorkTile,
    tile_iter: tl.tensor,
    block_iter: tl.tensor,
) -> None:
    place = (work.q_origin, work.head, work.q_len)
    load_rows(q, place, work.own_start, full.index(block_iter & 1), queries.index(tile_iter & 1))
