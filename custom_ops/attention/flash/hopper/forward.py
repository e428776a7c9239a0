"""Forward. A step issues its own `q @ k.T` and the last step's `p @ v`, and takes its softmax while that runs."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.hopper.producer import (
    START,
    own_index,
    read_work,
    wait_for_work,
)
from opweld.custom_ops.attention.flash.hopper.softmax import Scoring, block_softmax, finish_rows
from opweld.custom_ops.attention.flash.hopper.warp_specialization import (
    allocate_pipelines,
    specialize_warps,
)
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
    as_operand,
    coalesced_layout,
    empty_softmax,
    issue_wgmma,
    scale_rows,
    store_rows,
    zero_acc,
)


@gluon.jit(do_not_specialize=[*RUN_TIME_SIZES, "total_tiles"])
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
    IS_LOCAL: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    own, keys, values = allocate_pipelines((q, None), (k, v), None, STAGES)
    specialize_warps(
        _consume,
        (
            own, keys, values, out, lse, shifted_lse, sinks, mask, summary, slopes,
            Scoring(
                score_scale, cap_scale, mask_fill, noise, drop_below, keep_scale, bounds, heads, q_len, k_len,
                BOTTOM_RIGHT,
            ),
            VALUE_SIZE, IS_LOCAL,
        ),
        (
            own, keys, values, q, None, k, v, None, counter, summary, bounds, segments,
            (q_len, k_len, min_diag, max_diag), total_tiles, heads, num_queries_per_kv, 0, 1, l2_swizzle,
            BOTTOM_RIGHT, True,
        ),
    )  # fmt: skip


@gluon.jit
def _consume(
    own: Pipeline,
    keys: Pipeline,
    values: Pipeline,
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    sinks: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    VALUE_SIZE: tl.constexpr,
    IS_LOCAL: tl.constexpr,
    CONSUMER: tl.constexpr,
) -> None:
    DTYPE: gl.constexpr = own.buffers.dtype
    WIDTH: gl.constexpr = matrix_shape(values.buffers.shape)[1]
    tile_iter, block_iter = 0, 0
    num_blocks, num_mask_blocks = wait_for_work(own, tile_iter)
    while num_blocks >= 0:
        stage = stage_of(own, tile_iter)
        row_max, row_sum = empty_softmax(matrix_shape(keys.buffers.shape)[0])
        acc = zero_acc(WIDTH)
        if num_blocks > 0:
            qk_async = _issue_qk(own, stage, keys, block_iter, None, CONSUMER)
            qk = hopper.warpgroup_mma_wait(0, deps=[qk_async])
            # On the diagonal the first block is always masked, and code for the other case would only cost time.
            p, _, row_max, row_sum = _softmax(
                qk, row_max, row_sum, own, stage, keys, block_iter, mask, summary, slopes, scoring, CONSUMER,
                True if IS_LOCAL else num_mask_blocks > 0,
            )  # fmt: skip
            num_mask_blocks = gl.maximum(num_mask_blocks, 1)
            for FULL in gl.static_range(2):
                for _step in range(num_blocks - num_mask_blocks if FULL else num_mask_blocks - 1):
                    # Carried round the loop in 16 bits, `p` would be unpacked and packed again.
                    operand = as_operand(p, DTYPE, WIDTH)
                    qk_async = _issue_qk(own, stage, keys, block_iter + 1, p, CONSUMER)
                    pv_async = _issue_pv(acc, operand, values, block_iter)
                    qk = hopper.warpgroup_mma_wait(1, deps=[qk_async])
                    p, alpha, row_max, row_sum = _softmax(
                        qk, row_max, row_sum, own, stage, keys, block_iter + 1, mask, summary, slopes, scoring,
                        CONSUMER, not FULL,
                    )  # fmt: skip
                    keep_order(values, block_iter)
                    acc = scale_rows(_wait_pv(pv_async, operand, values, block_iter), alpha)
                    block_iter += 1
            last = as_operand(p, DTYPE, WIDTH)
            acc = _wait_pv(_issue_pv(acc, last, values, block_iter), last, values, block_iter)
            block_iter += 1

        work = read_work(own, stage)
        consumer_release(own, tile_iter)
        start_m = work.own_start + CONSUMER * WGMMA_M
        results = finish_rows(lse, shifted_lse, acc, row_max, row_sum, work, start_m, sinks, summary, scoring)
        rows = gl.convert_layout(results.to(DTYPE), coalesced_layout(64, 4))
        store_rows(out, work.q_origin, work.head, start_m, work.q_len, VALUE_SIZE, rows)
        tile_iter += 1
        num_blocks, num_mask_blocks = wait_for_work(own, tile_iter)


@gluon.jit
def _issue_qk(
    own: Pipeline, stage: tl.tensor, keys: Pipeline, block_iter: tl.tensor, spent: tl.tensor, CONSUMER: tl.constexpr
) -> tl.tensor:
    tile = matrix_at(keys.buffers, consumer_wait(keys, block_iter))
    return issue_wgmma(own.buffers, own_index(stage, CONSUMER), tile, block_iter, spent)


@gluon.jit
def _issue_pv(acc: tl.tensor, operand: tl.tensor, values: Pipeline, block_iter: tl.tensor) -> tl.tensor:
    tile = matrix_at(values.buffers, consumer_wait(values, block_iter))
    return hopper.warpgroup_mma(operand, tile, acc, is_async=True)


@gluon.jit
def _wait_pv(pv_async: tl.tensor, operand: tl.tensor, values: Pipeline, block_iter: tl.tensor) -> tl.tensor:
    acc, _ = hopper.warpgroup_mma_wait(0, deps=[pv_async, operand])
    consumer_release(values, block_iter)
    return acc


@gluon.jit
def _softmax(
    qk: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    own: Pipeline,
    stage: tl.tensor,
    keys: Pipeline,
    block_iter: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    CONSUMER: tl.constexpr,
    is_masked: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Releases the keys' stage, and takes a step of the softmax."""
    start_n, work = read_metadata(keys, stage_of(keys, block_iter), START), read_work(own, stage)
    consumer_release(keys, block_iter)
    start_m = work.own_start + CONSUMER * WGMMA_M
    return block_softmax(
        qk, row_max, row_sum, work, start_m, start_n, mask, summary, slopes, scoring, own.buffers.dtype, is_masked
    )
