"""Backward. One kernel finds the gradient of what its tiles own: dQ, or dK and dV.

Named by operand, the two are alike. The first operands give `qk` and the second ones `dp`. The first gradient, dQ or
dK, is `ds` times the streamed first operands. The second, dV, is `p` times the streamed second operands.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from opweld.custom_ops.attention.flash.backward import compute_ds, recompute_p
from opweld.custom_ops.attention.flash.block_list import SUMMARY_BLOCK, load_shifts
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.hopper.producer import (
    HEAD,
    START,
    WorkTile,
    extent_of,
    own_index,
    read_work,
    wait_for_work,
)
from opweld.custom_ops.attention.flash.hopper.softmax import Scoring, kept_in
from opweld.custom_ops.attention.flash.hopper.warp_specialization import (
    allocate_pipelines,
    specialize_warps,
)
from opweld.custom_ops.attention.flash.preprocess import row_state
from opweld.custom_ops.attention.flash.saved_grads import saved_offset
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.attention.flash.varlen import padded_start
from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    keep_order,
    matrix_at,
    matrix_shape,
    read_metadata,
    stage_of,
)
from opweld.custom_ops.common.hopper.wgmma import (
    WGMMA_M,
    acc_layout,
    as_operand,
    coalesced_layout,
    issue_wgmma,
    positions_in,
    store_rows,
    zero_acc,
)


@gluon.jit(do_not_specialize=[*RUN_TIME_SIZES, "total_tiles", "first_split", "heads_per_split"])
def backward_by_warpgroups(
    grad_first: tl.tuple,
    grad_second: tl.tuple,
    own_first: tl.tensor_descriptor,
    own_second: tl.tensor_descriptor,
    streamed_first: tl.tensor_descriptor,
    streamed_second: tl.tensor_descriptor,
    streamed_state: tl.tensor_descriptor,
    state: tl.tensor,
    saved: tl.tensor,
    counter: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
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
    first_split: tl.tensor,
    heads_per_split: tl.tensor,
    l2_swizzle: tl.tensor,
    scale: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Tiles of queries are given the row `state`, and tiles of keys `streamed_state`. Either gradient may be None.

    Tiles of keys may leave `ds` in `saved`, from which `saved_grads` then takes dQ.
    """
    own, firsts, seconds = allocate_pipelines(
        (own_first, own_second), (streamed_first, streamed_second), streamed_state, STAGES
    )
    specialize_warps(
        _consume,
        (
            own, firsts, seconds, grad_first, grad_second, state, saved, segments, first_split, heads_per_split, scale,
            mask, summary, slopes,
            Scoring(
                score_scale, cap_scale, mask_fill, noise, drop_below, keep_scale, bounds, heads, q_len, k_len,
                BOTTOM_RIGHT,
            ),
            HEAD_SIZE, VALUE_SIZE,
        ),
        (
            own, firsts, seconds, own_first, own_second, streamed_first, streamed_second, streamed_state, counter,
            summary, bounds, segments, (q_len, k_len, min_diag, max_diag), total_tiles, heads, num_queries_per_kv,
            first_split, heads_per_split, l2_swizzle, BOTTOM_RIGHT, False,
        ),
    )  # fmt: skip


@gluon.jit
def _consume(
    own: Pipeline,
    firsts: Pipeline,
    seconds: Pipeline,
    grad_first: tl.tuple,
    grad_second: tl.tuple,
    state: tl.tensor,
    saved: tl.tensor,
    segments: tl.tensor,
    first_split: tl.tensor,
    heads_per_split: tl.tensor,
    scale: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> None:
    OWNS_KEYS: gl.constexpr = state is None
    FIRST: gl.constexpr = grad_first is not None
    SECOND: gl.constexpr = grad_second is not None
    DTYPE: gl.constexpr = own.buffers.dtype
    FIRST_WIDTH: gl.constexpr = matrix_shape(firsts.buffers.shape)[1]
    SECOND_WIDTH: gl.constexpr = matrix_shape(seconds.buffers.shape)[1]
    SCORES: gl.constexpr = acc_layout(matrix_shape(firsts.buffers.shape)[0])
    tile_iter, block_iter = 0, 0
    num_blocks, num_mask_blocks = wait_for_work(own, tile_iter)
    while num_blocks >= 0:
        stage = stage_of(own, tile_iter)
        index = own_index(stage, CONSUMER)
        if not OWNS_KEYS:
            own_lse, own_delta = _load_own_state(state, segments, read_work(own, stage), scoring, SCORES, CONSUMER)
        first_acc, second_acc = zero_acc(FIRST_WIDTH), zero_acc(SECOND_WIDTH)
        for FULL in gl.static_range(2):
            for _step in range(num_blocks - num_mask_blocks if FULL else num_mask_blocks):
                first_stage = consumer_wait(firsts, block_iter)
                first_tile = matrix_at(firsts.buffers, first_stage)
                qk_async = issue_wgmma(own.buffers, index, first_tile, block_iter)
                second_stage = consumer_wait(seconds, block_iter)
                second_tile = matrix_at(seconds.buffers, second_stage)
                if FIRST:
                    dp_async = issue_wgmma(own.companions, index, second_tile, block_iter)
                qk = hopper.warpgroup_mma_wait(1 if FIRST else 0, deps=[qk_async])

                work, head = read_work(own, stage), read_metadata(firsts, first_stage, HEAD)
                own_start, start = work.own_start + CONSUMER * WGMMA_M, read_metadata(firsts, first_stage, START)
                offs_own, offs_streamed = own_start + positions_in(qk, 0), start + positions_in(qk, 1)
                lse = _streamed_state(firsts, first_stage, SCORES) if OWNS_KEYS else own_lse
                offs_m = offs_streamed[None, :] if OWNS_KEYS else offs_own[:, None]
                offs_n = offs_own[:, None] if OWNS_KEYS else offs_streamed[None, :]
                extent = extent_of(work)
                alibi = load_alibi(slopes, work.sequence, head, work.own_start, extent, OWNS_KEYS, scoring.BOTTOM_RIGHT)
                shifts = load_shifts(summary, work.batch, head, offs_m, extent)
                p, capped, live = recompute_p(
                    qk, lse, scoring.score_scale, scoring.cap_scale, alibi, mask, scoring.mask_fill, shifts,
                    work.batch, head, offs_m, offs_n, extent, DTYPE, not FULL,
                )  # fmt: skip
                if scoring.noise is not None:
                    factors = gl.where(
                        kept_in(scoring, work, head, own_start, start, p, OWNS_KEYS), scoring.keep_scale, 0.0
                    )
                if SECOND:
                    used = p if scoring.noise is None else p * factors
                    second_operand = as_operand(used, DTYPE, SECOND_WIDTH)
                    second_async = hopper.warpgroup_mma(second_operand, second_tile, second_acc, is_async=True)
                else:
                    keep_order(firsts, block_iter)
                if FIRST:
                    dp = hopper.warpgroup_mma_wait(1 if SECOND else 0, deps=[dp_async])
                    delta = _streamed_state(seconds, second_stage, SCORES) if OWNS_KEYS else own_delta
                    if not SECOND:
                        consumer_release(seconds, block_iter)
                    if scoring.noise is not None:
                        dp *= factors
                    ds = compute_ds(p, dp, delta, capped, live, scoring.cap_scale, scoring.mask_fill, not FULL)
                    first_operand = as_operand(ds, DTYPE, FIRST_WIDTH)
                    first_async = hopper.warpgroup_mma(first_operand, first_tile, first_acc, is_async=True)
                    if saved is not None:
                        saved_head = work.batch * scoring.heads + head - first_split * heads_per_split
                        corner = saved_offset(saved_head, start, own_start, scoring.q_total, scoring.k_total)
                        _save(saved + corner, ds.to(DTYPE))
                if SECOND:
                    second_acc, _ = hopper.warpgroup_mma_wait(1 if FIRST else 0, deps=[second_async, second_operand])
                    consumer_release(seconds, block_iter)
                if FIRST:
                    first_acc, _ = hopper.warpgroup_mma_wait(0, deps=[first_async, first_operand])
                consumer_release(firsts, block_iter)
                block_iter += 1

        done = read_work(own, stage)
        consumer_release(own, tile_iter)
        origin, length = (done.k_origin, done.k_len) if OWNS_KEYS else (done.q_origin, done.q_len)
        place = (origin, done.head // heads_per_split, done.own_start + CONSUMER * WGMMA_M, length)
        if FIRST:
            store_rows(grad_first, *place, HEAD_SIZE, first_acc * scale)
        if SECOND:
            store_rows(grad_second, *place, VALUE_SIZE, second_acc)
        tile_iter += 1
        num_blocks, num_mask_blocks = wait_for_work(own, tile_iter)


@gluon.jit
def _save(corner: tl.tensor, ds: tl.tensor) -> None:
    """Of each 32 queries, a thread stores the eight that it has side by side, so that no value changes threads."""
    QUERIES: gl.constexpr = ds.shape[1]
    by_thread = ds.reshape(4, 2, 8, QUERIES // 32, 4, 4, 2).permute(1, 0, 2, 3, 5, 4, 6).reshape(WGMMA_M, QUERIES)
    tile = gl.convert_layout(by_thread, coalesced_layout(32, 4), assert_trivial=True)
    rows = positions_in(tile, 0)[:, None]
    keys = rows // 8 % 4 * 16 + rows // 32 * 8 + rows % 8
    pointers = corner + (keys * SUMMARY_BLOCK + positions_in(tile, 1)[None, :])
    gl.store(pointers, tile)


@gluon.jit
def _load_own_state(
    state: tl.tensor,
    segments: tl.tensor,
    work: WorkTile,
    scoring: Scoring,
    SCORES: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    lse, delta = row_state(state, work.batch * scoring.heads + work.head, scoring.q_total, segments)
    offs_m = work.own_start + CONSUMER * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, SCORES))
    if scoring.bounds is not None:
        offs_m += padded_start(work.q_origin, work.sequence + 1, SUMMARY_BLOCK)
    return gl.load(lse + offs_m)[:, None], gl.load(delta + offs_m)[:, None]


@gluon.jit
def _streamed_state(pipeline: Pipeline, stage: tl.tensor, SCORES: tl.constexpr) -> tl.tensor:
    return pipeline.companions.index(stage).load(gl.SliceLayout(0, SCORES))[None, :]
