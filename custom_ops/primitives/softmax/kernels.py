"""Softmax and its gradient. Each result needs a reduction of its whole row, and is elementwise from there.

Forward, that is `row_max` and `row_sum`. Given `grad`, `x` is the softmax's output and the result is
`x * (grad - row_sum)`, with the sum of `x * grad`. Its splits combine by the same rule, with maxima that are all 0.

Results come from `tl.exp`, which keeps subnormal probabilities as torch does.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.lookback import await_row, publish
from opweld.custom_ops.common.matrices import address, locate_row_block, locate_tile, tiles_over
from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import online_softmax, shifted_exp
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import combine_stats, load_stats, store_stats


@triton.jit
def _load(
    x: tl.tuple,
    grad: tl.tuple,
    sizes: tl.tuple,
    matrix: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    DTYPE: tl.constexpr,
    IS_LAST_READ: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles of both operands, padded with what adds nothing to a sum."""
    EVICTION: tl.constexpr = "evict_first" if IS_LAST_READ else ""
    inside = (offs_m < sizes[0]) & (offs_n < sizes[1])
    values = tl.load(address(x, sizes, matrix, offs_m, offs_n), inside, 0.0, eviction_policy=EVICTION).to(tl.float32)
    if x[0].dtype.element_ty != DTYPE:
        values = values.to(DTYPE).to(tl.float32)
    if grad is None:
        values, grads = tl.where(inside, values, -INFINITY), 0.0
    else:
        grads = tl.load(address(grad, sizes, matrix, offs_m, offs_n), inside, 0.0, eviction_policy=EVICTION)
        grads = grads.to(tl.float32)
    return values, grads


@triton.jit
def softmax_in_registers(
    out: tl.tuple, x: tl.tuple, grad: tl.tuple, sizes: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """For rows that fit in a tile."""
    matrix, offs_m, offs_n, inside = locate_tile(sizes, BLOCK_M, BLOCK_N)
    values, grads = _load(x, grad, sizes, matrix, offs_m, offs_n, out[0].dtype.element_ty)
    if grad is None:
        p = tl.exp(values - tl.max(values, 1, keep_dims=True))
        result = p * (1 / tl.sum(p, 1, keep_dims=True))
    else:
        result = values * (grads - tl.sum(values * grads, 1, keep_dims=True))
    tl.store(address(out, sizes, matrix, offs_m, offs_n), result, inside)


@triton.jit
def _locate_chunk(chunk: tl.tensor, sizes: tl.tuple, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    chunks = tiles_over(sizes[1], BLOCK_N)
    matrix, offs_m = locate_row_block(chunk // chunks, sizes, 1)
    return matrix, offs_m, chunk % chunks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit(do_not_specialize=["lag"])
def softmax_with_lookback(
    out: tl.tuple,
    x: tl.tuple,
    grad: tl.tuple,
    words: tl.tensor,
    sizes: tl.tuple,
    lag: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """For wide rows along the last dimension."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    gdc_wait_and_launch(USE_GDC)
    if tl.program_id(0) < tl.num_programs(0) - lag:
        values, grads = _load(x, grad, sizes, *_locate_chunk(tl.program_id(0), sizes, BLOCK_N), DTYPE)
        if grad is None:
            chunk_max = tl.max(values)
            publish(words, chunk_max, tl.sum(shifted_exp(values, chunk_max, LOG2_E)))
        else:
            publish(words, tl.sum(values * grads), tl.zeros((), tl.float32))
    if tl.program_id(0) >= lag:
        chunk, chunks = tl.program_id(0) - lag, tiles_over(sizes[1], BLOCK_N)
        matrix, offs_m, offs_n = _locate_chunk(chunk, sizes, BLOCK_N)
        values, grads = _load(x, grad, sizes, matrix, offs_m, offs_n, DTYPE, True)
        firsts, seconds = await_row(words, chunk // chunks, chunks, BLOCK_CHUNKS)
        if grad is None:
            maxes = tl.where(tl.arange(0, BLOCK_CHUNKS) < chunks, firsts, -INFINITY)
            _, row_max, row_sum = combine_stats(maxes, seconds, None)
            result = tl.exp(values - row_max) * (1 / row_sum)
        else:
            result = values * (grads - tl.sum(firsts))
        tl.store(address(out, sizes, matrix, offs_m, offs_n), result, offs_n < sizes[1], eviction_policy="evict_first")


@triton.jit(do_not_specialize=["num_splits"])
def softmax_online(
    out: tl.tuple,
    x: tl.tuple,
    grad: tl.tuple,
    partial_stats: tl.tensor,
    sizes: tl.tuple,
    num_splits: tl.tensor,
    REDUCE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walks wide rows twice: to REDUCE them, and to NORMALIZE.

    Too few rows to fill the GPU are cut into splits, each of every `num_splits`-th tile. The two walks are then two
    launches, with `partial_stats` between them.
    """
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    row_block, split = tl.program_id(0) // num_splits, tl.program_id(0) % num_splits
    matrix, offs_m = locate_row_block(row_block, sizes, BLOCK_M)
    first_n = split.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    steps, step_n = tl.cdiv(tiles_over(sizes[1], BLOCK_N) - split, num_splits), num_splits * BLOCK_N
    flat_rows = row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]

    if REDUCE:
        row_max = tl.full((BLOCK_M, 1), -INFINITY if grad is None else 0.0, tl.float32)
        row_sum = tl.zeros((BLOCK_M, 1), tl.float32)
        for step in tl.range(steps, num_stages=STAGES):
            offs_n = first_n + tl.cast(step, tl.int64) * step_n
            values, grads = _load(x, grad, sizes, matrix, offs_m, offs_n, DTYPE)
            if grad is None:
                _, _, row_max, row_sum = online_softmax(values, None, row_max, row_sum, LOG2_E, KEEP_DIMS=True)
            else:
                row_sum += tl.sum(values * grads, 1, keep_dims=True)
    else:
        maxes, sums = load_stats(partial_stats, flat_rows, tl.arange(0, BLOCK_SPLITS)[None, :], num_splits)
        _, row_max, row_sum = combine_stats(maxes, sums, 1)

    if NORMALIZE:
        # Backwards, since what was read last is the likeliest to be in L2. The results are to leave it first.
        for step in tl.range(steps, num_stages=STAGES):
            offs_n = first_n + tl.cast(steps - 1 - step, tl.int64) * step_n
            values, grads = _load(x, grad, sizes, matrix, offs_m, offs_n, DTYPE)
            result = tl.exp(values - row_max) * (1 / row_sum) if grad is None else values * (grads - row_sum)
            inside = (offs_m < sizes[0]) & (offs_n < sizes[1])
            tl.store(address(out, sizes, matrix, offs_m, offs_n), result, inside, eviction_policy="evict_first")
    else:
        store_stats(partial_stats, flat_rows, split, num_splits, (row_max, row_sum), None)
