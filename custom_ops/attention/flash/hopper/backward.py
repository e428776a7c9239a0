"""Backward. One kernel finds the gradient of what its jobs own: queries, or keys and values.

Named by operand, the two are alike. The first operands give the scores and the second ones the weights' gradient. The
first gradient sums the streamed first operands, weighted by the scores' gradient. The second, which only keys' jobs
have, sums the streamed second operands by the weights.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from opweld.custom_ops.attention.flash.backward import grad_of_products, recompute_weights
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.hopper.loader import (
    GROUPS,
    HEAD,
    JOB_NOTES,
    ROWS,
    START,
    TILE_NOTES,
    Job,
    await_job,
    extent_of,
    own_index,
    read_job,
)
from opweld.custom_ops.attention.flash.hopper.products import (
    as_operand,
    begin_products,
    positions_in,
    store_rows,
    sums_layout,
    zero_sums,
)
from opweld.custom_ops.attention.flash.hopper.rings import (
    Ring,
    allocate_ring,
    await_filled,
    keep_order,
    leave,
    matrix_at,
    matrix_shape,
    read_note,
    slot_of,
)
from opweld.custom_ops.attention.flash.hopper.warps import Scoring, divide_warps, kept_in
from opweld.custom_ops.attention.flash.packing import padded_start
from opweld.custom_ops.attention.flash.row_state import row_state
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.attention.flash.tile_walk import SUMMARY_BLOCK, load_shifts


@gluon.jit(do_not_specialize=[*RUN_TIME_SIZES, "jobs", "share"])
def backward_by_warpgroups(
    grad_first: tl.tuple,
    grad_second: tl.tuple,
    own_first: tl.tensor_descriptor,
    own_second: tl.tensor_descriptor,
    streamed_first: tl.tensor_descriptor,
    streamed_second: tl.tensor_descriptor,
    streamed_state: tl.tensor_descriptor,
    state: tl.tensor,
    counter: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    jobs: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    share: tl.tensor,
    section: tl.tensor,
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
    SLOTS: tl.constexpr,
) -> None:
    """Queries' jobs are given the row `state`, and keys' jobs `streamed_state`. Either gradient may be None."""
    own = allocate_ring(own_first, own_second, SLOTS[0], GROUPS, JOB_NOTES, GROUPS)
    firsts = allocate_ring(streamed_first, streamed_state, SLOTS[1], 1, TILE_NOTES, GROUPS)
    seconds = allocate_ring(streamed_second, streamed_state, SLOTS[2], 1, 1, GROUPS)
    divide_warps(
        _differentiate,
        (
            own, firsts, seconds, grad_first, grad_second, state, segments, share, scale, mask, summary, slopes,
            Scoring(
                score_scale, cap_scale, mask_fill, noise, drop_below, keep_scale, bounds, heads, q_len, k_len,
                BOTTOM_RIGHT,
            ),
            HEAD_SIZE, VALUE_SIZE,
        ),
        (
            own, firsts, seconds, own_first, own_second, streamed_first, streamed_second, streamed_state, counter,
            summary, bounds, segments, (q_len, k_len, lowest, highest), jobs, heads, group, share, section,
            BOTTOM_RIGHT, False,
        ),
    )  # fmt: skip


@gluon.jit
def _differentiate(
    own: Ring,
    firsts: Ring,
    seconds: Ring,
    grad_first: tl.tuple,
    grad_second: tl.tuple,
    state: tl.tensor,
    segments: tl.tensor,
    share: tl.tensor,
    scale: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    OWNS_KEYS: gl.constexpr = state is None
    FIRST: gl.constexpr = grad_first is not None
    SECOND: gl.constexpr = grad_second is not None
    DTYPE: gl.constexpr = own.tiles.dtype
    FIRST_WIDTH: gl.constexpr = matrix_shape(firsts.tiles.shape)[1]
    SECOND_WIDTH: gl.constexpr = matrix_shape(seconds.tiles.shape)[1]
    SCORES: gl.constexpr = sums_layout(matrix_shape(firsts.tiles.shape)[0])
    taken, passed = 0, 0
    count, edges = await_job(own, taken)
    while count >= 0:
        slot = slot_of(own, taken)
        index = own_index(slot, GROUP)
        if not OWNS_KEYS:
            own_lse, own_mean = _load_own_state(state, segments, read_job(own, slot), scoring, SCORES, GROUP)
        first_sums, second_sums = zero_sums(FIRST_WIDTH), zero_sums(SECOND_WIDTH)
        for FULL in gl.static_range(2):
            for _step in range(count - edges if FULL else edges):
                at_first = await_filled(firsts, passed)
                first_tile = matrix_at(firsts.tiles, at_first)
                scores_running = begin_products(own.tiles, index, first_tile, passed)
                at_second = await_filled(seconds, passed)
                second_tile = matrix_at(seconds.tiles, at_second)
                if FIRST:
                    grads_running = begin_products(own.companions, index, second_tile, passed)
                products = hopper.warpgroup_mma_wait(1 if FIRST else 0, deps=[scores_running])

                job, head = read_job(own, slot), read_note(firsts, at_first, HEAD)
                positions = job.first + GROUP * ROWS + positions_in(products, 0)
                streamed = read_note(firsts, at_first, START) + positions_in(products, 1)
                lse = _streamed_state(firsts, at_first, SCORES) if OWNS_KEYS else own_lse
                weights, squashed, live = _recompute(
                    products,
                    lse,
                    job,
                    head,
                    positions,
                    streamed,
                    mask,
                    summary,
                    slopes,
                    scoring,
                    DTYPE,
                    OWNS_KEYS,
                    not FULL,
                )
                if scoring.noise is not None:
                    kept = kept_in(scoring, job, head, positions, streamed, OWNS_KEYS)
                if SECOND:
                    used = weights if scoring.noise is None else gl.where(kept, weights, 0.0)
                    second_operand = as_operand(used, DTYPE, SECOND_WIDTH)
                    second_summing = hopper.warpgroup_mma(second_operand, second_tile, second_sums, is_async=True)
                else:
                    keep_order(firsts, passed)
                if FIRST:
                    grad_weights = hopper.warpgroup_mma_wait(1 if SECOND else 0, deps=[grads_running])
                    mean = _streamed_state(seconds, at_second, SCORES) if OWNS_KEYS else own_mean
                    if not SECOND:
                        leave(seconds, passed)
                    if scoring.noise is not None:
                        grad_weights = gl.where(kept, grad_weights * scoring.keep_scale, 0.0)
                    grad_products = grad_of_products(
                        weights, grad_weights, mean, squashed, live, scoring.cap_scale, scoring.mask_fill, not FULL
                    )
                    first_operand = as_operand(grad_products, DTYPE, FIRST_WIDTH)
                    first_summing = hopper.warpgroup_mma(first_operand, first_tile, first_sums, is_async=True)
                if SECOND:
                    second_sums, _ = hopper.warpgroup_mma_wait(1 if FIRST else 0, deps=[second_summing, second_operand])
                    leave(seconds, passed)
                if FIRST:
                    first_sums, _ = hopper.warpgroup_mma_wait(0, deps=[first_summing, first_operand])
                leave(firsts, passed)
                passed += 1

        done = read_job(own, slot)
        leave(own, taken)
        origin, length = (done.k_origin, done.k_len) if OWNS_KEYS else (done.q_origin, done.q_len)
        place = (origin, done.head // share, done.first + GROUP * ROWS, length)
        if FIRST:
            store_rows(grad_first, *place, HEAD_SIZE, first_sums * scale)
        if SECOND:
            store_rows(
                grad_second,
                *place,
                VALUE_SIZE,
                second_sums if scoring.noise is None else second_sums * scoring.keep_scale,
            )
        taken += 1
        count, edges = await_job(own, taken)


@gluon.jit
def _load_own_state(
    state: tl.tensor, segments: tl.tensor, job: Job, scoring: Scoring, SCORES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    lse, mean = row_state(state, job.batch * scoring.heads + job.head, scoring.q_total, segments)
    rows = job.first + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    if scoring.bounds is not None:
        rows += padded_start(job.q_origin, job.sequence + 1, SUMMARY_BLOCK)
    return gl.load(lse + rows)[:, None], gl.load(mean + rows)[:, None]


@gluon.jit
def _streamed_state(ring: Ring, slot: tl.tensor, SCORES: tl.constexpr) -> tl.tensor:
    return ring.companions.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]


@gluon.jit
def _recompute(
    products: tl.tensor,
    lse: tl.tensor,
    job: Job,
    head: tl.tensor,
    positions: tl.tensor,
    streamed: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    DTYPE: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows, columns = (streamed[None, :], positions[:, None]) if OWNS_KEYS else (positions[:, None], streamed[None, :])
    extent = extent_of(job)
    alibi = (
        None
        if slopes is None
        else load_alibi(slopes, job.sequence, head, job.first, extent, OWNS_KEYS, scoring.BOTTOM_RIGHT)
    )
    return recompute_weights(
        products, lse, scoring.score_scale, scoring.cap_scale, alibi, mask, scoring.mask_fill,
        load_shifts(summary, job.batch, head, rows, extent), job.batch, head, rows, columns, extent, DTYPE, EDGE,
    )  # fmt: skip
