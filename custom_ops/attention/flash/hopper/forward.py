"""Forward. A step starts its own scores and the last step's weighted values, and takes its softmax while those run."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES, close_rows, weigh_products
from opweld.custom_ops.attention.flash.hopper.loader import (
    GROUPS,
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
    scale_rows,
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
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.attention.flash.tile_walk import load_shifts
from opweld.custom_ops.common.numerics import INFINITY

# A thread writes 16 bytes at a time.
_RESULTS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit(do_not_specialize=[*RUN_TIME_SIZES, "jobs"])
def forward_by_warpgroups(
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    counter: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    sinks: tl.tensor,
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
    section: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    own = allocate_ring(q, None, SLOTS[0], GROUPS, JOB_NOTES, GROUPS)
    keys = allocate_ring(k, None, SLOTS[1], 1, TILE_NOTES, GROUPS)
    values = allocate_ring(v, None, SLOTS[2], 1, 1, GROUPS)
    divide_warps(
        _attend,
        (
            own, keys, values, out, lse, shifted_lse, sinks, mask, summary, slopes,
            Scoring(
                score_scale, cap_scale, mask_fill, noise, drop_below, keep_scale, bounds, heads, q_len, k_len,
                BOTTOM_RIGHT,
            ),
            VALUE_SIZE,
        ),
        (
            own, keys, values, q, None, k, v, None, counter, summary, bounds, segments, (q_len, k_len, lowest, highest),
            jobs, heads, group, 1, section, BOTTOM_RIGHT, True,
        ),
    )  # fmt: skip


@gluon.jit
def _attend(
    own: Ring,
    keys: Ring,
    values: Ring,
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    sinks: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    VALUE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    DTYPE: gl.constexpr = own.tiles.dtype
    WIDTH: gl.constexpr = matrix_shape(values.tiles.shape)[1]
    ROW: gl.constexpr = gl.SliceLayout(1, sums_layout(matrix_shape(keys.tiles.shape)[0]))
    taken, passed = 0, 0
    count, edges = await_job(own, taken)
    while count >= 0:
        slot = slot_of(own, taken)
        top, total = gl.full([ROWS], -INFINITY, gl.float32, ROW), gl.full([ROWS], 0.0, gl.float32, ROW)
        weighted = zero_sums(WIDTH)
        if count > 0:
            # The first tile is masked whatever its kind, which spares the code of one more step.
            running = _begin_scores(own, slot, keys, passed, None, GROUP)
            products = hopper.warpgroup_mma_wait(0, deps=[running])
            weights, _, top, total = _weigh(
                products, top, total, own, slot, keys, passed, mask, summary, slopes, scoring, GROUP, True
            )
            edges = gl.maximum(edges, 1)
            for FULL in gl.static_range(2):
                for _step in range(count - edges if FULL else edges - 1):
                    # Carried round the loop in 16 bits, the weights would be unpacked and packed again.
                    operand = as_operand(weights, DTYPE, WIDTH)
                    running = _begin_scores(own, slot, keys, passed + 1, weights, GROUP)
                    summing = _begin_sums(weighted, operand, values, passed)
                    products = hopper.warpgroup_mma_wait(1, deps=[running])
                    weights, decay, top, total = _weigh(
                        products,
                        top,
                        total,
                        own,
                        slot,
                        keys,
                        passed + 1,
                        mask,
                        summary,
                        slopes,
                        scoring,
                        GROUP,
                        not FULL,
                    )
                    keep_order(values, passed)
                    weighted = scale_rows(_finish_sums(summing, operand, values, passed), decay)
                    passed += 1
            last = as_operand(weights, DTYPE, WIDTH)
            weighted = _finish_sums(_begin_sums(weighted, last, values, passed), last, values, passed)
            passed += 1

        job = read_job(own, slot)
        leave(own, taken)
        _write_results(out, lse, shifted_lse, weighted, top, total, job, sinks, summary, scoring, VALUE_SIZE, GROUP)
        taken += 1
        count, edges = await_job(own, taken)


@gluon.jit
def _begin_scores(
    own: Ring,
    slot: tl.tensor,
    keys: Ring,
    passed: tl.tensor,
    spent: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    tile = matrix_at(keys.tiles, await_filled(keys, passed))
    return begin_products(own.tiles, own_index(slot, GROUP), tile, passed, spent)


@gluon.jit
def _begin_sums(weighted: tl.tensor, operand: tl.tensor, values: Ring, passed: tl.tensor) -> tl.tensor:
    tile = matrix_at(values.tiles, await_filled(values, passed))
    return hopper.warpgroup_mma(operand, tile, weighted, is_async=True)


@gluon.jit
def _finish_sums(summing: tl.tensor, operand: tl.tensor, values: Ring, passed: tl.tensor) -> tl.tensor:
    weighted, _ = hopper.warpgroup_mma_wait(0, deps=[summing, operand])
    leave(values, passed)
    return weighted


@gluon.jit
def _weigh(
    products: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    own: Ring,
    slot: tl.tensor,
    keys: Ring,
    passed: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    GROUP: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Leaves the keys' slot, and takes a step of the softmax."""
    columns = read_note(keys, slot_of(keys, passed), START) + positions_in(products, 1)
    job = read_job(own, slot)
    leave(keys, passed)
    first, extent = job.first + GROUP * ROWS, extent_of(job)
    rows = first + positions_in(products, 0)
    alibi = (
        None
        if slopes is None
        else load_alibi(slopes, job.sequence, job.head, first, extent, False, scoring.BOTTOM_RIGHT)
    )
    weights, decay, top, total = weigh_products(
        products, top, total, scoring.score_scale, scoring.cap_scale, alibi, mask, scoring.mask_fill,
        load_shifts(summary, job.batch, job.head, rows, extent)[:, None], job.batch, job.head, rows[:, None],
        columns[None, :], extent, own.tiles.dtype, EDGE,
    )  # fmt: skip
    if scoring.noise is not None:
        weights = gl.where(kept_in(scoring, job, job.head, rows, columns, False), weights, 0.0)
    return weights, decay, top, total


@gluon.jit
def _write_results(
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    weighted: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    job: Job,
    sinks: tl.tensor,
    summary: tl.tuple,
    scoring: Scoring,
    VALUE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    first = job.first + GROUP * ROWS
    rows = first + gl.arange(0, ROWS, top.type.layout)
    shifts = load_shifts(summary, job.batch, job.head, rows, extent_of(job))
    factor, row_lse, row_shifted_lse = close_rows(top, total, shifts, sinks, job.head, scoring.keep_scale)
    results = gl.convert_layout(scale_rows(weighted, factor).to(out[0].dtype.element_ty), _RESULTS)
    store_rows(out, job.q_origin, job.head, first, job.q_len, VALUE_SIZE, results)
    flat_rows = (job.batch * scoring.heads + job.head).to(gl.int64) * scoring.q_total + rows
    if scoring.bounds is not None:
        flat_rows += job.q_origin
    gl.store(lse + flat_rows, row_lse, rows < job.q_len)
    gl.store(shifted_lse + flat_rows, row_shifted_lse, rows < job.q_len)
