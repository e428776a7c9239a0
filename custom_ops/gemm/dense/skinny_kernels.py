"""The skinny GEMM: a few rows times up to three weights, each read in place. A program owns BLOCK_N outputs of one.

One row is a GEMV, which is multiplied and summed. More rows go to the tensor cores, with each warp on its own slice of
K (sliced-K), so that a narrow layer fills the GPU without the second launch of split-K. Tiles are [BLOCK_N, BLOCK_M].
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, launch_next, prefetch, prefetch_vector
from opweld.custom_ops.common.tensor_cores import accumulate, sum_slices
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.dense.epilogue import apply_gate
from opweld.custom_ops.layers.norm.prologue import compute_rstd, load_weighted

# A layer is a strided weight, and then these two. Triton 3.6 loses the constants of a tuple that stands beside a value.
_BIAS, _N = tl.constexpr(3), tl.constexpr(4)


@triton.jit(do_not_specialize=["M", "early_programs", "rows_per_gate"])
def skinny_gemm(
    outs: tl.tuple,
    layers: tl.tuple,
    up: tl.tuple,
    x: tl.tuple,
    norm: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    M: tl.tensor,
    dynamic_k: tl.tensor,
    early_programs: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LAYERS: tl.constexpr,
    STATIC_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    EARLY_STEPS: tl.constexpr,
    PREFETCHES: tl.constexpr,
    PREFETCH_STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With an `up` layer, the one entry of `layers` is the gate. K is whichever of its two forms is not None.

    A GEMV loads the weights of its EARLY_STEPS while the previous kernel still runs, so no kernel may be writing them.
    """
    launch_next(USE_GDC and EARLY_STEPS > 0)
    K = dynamic_k if STATIC_K is None else STATIC_K
    num_pid_m = 1 if BLOCK_M == 1 else tl.cdiv(M, BLOCK_M)
    start_m, pid_n = tl.program_id(0) % num_pid_m * BLOCK_M, tl.program_id(0) // num_pid_m
    for LAYER in tl.static_range(LAYERS):
        layer = layers[LAYER]
        num_pid_n = tl.cdiv(layer[_N], BLOCK_N)
        if (pid_n >= 0) & (pid_n < num_pid_n):
            offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
            early: tl.tuple = ()
            for STEP in tl.static_range(EARLY_STEPS):
                early += _load_step(layer, up, offs_n, STEP * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], K, GATED)
            # A later program does not wait, so it would only ask for its weights twice.
            if PREFETCHES > 0 and tl.program_id(0) < early_programs:
                ahead = tl.minimum(EARLY_STEPS * BLOCK_K + tl.arange(0, PREFETCHES)[None, :] * PREFETCH_STEP, K - 1)
                prefetch(address_2d(layer, tl.minimum(offs_n, layer[_N] - 1), ahead), USE_GDC)
                if GATED:
                    prefetch(address_2d(up, tl.minimum(offs_n, layer[_N] - 1), ahead), USE_GDC)
            if norm[0] is not None:
                prefetch_vector(norm[0], K, USE_GDC)
            gdc_wait_and_launch(USE_GDC)

            offs_m = start_m + tl.arange(0, BLOCK_M)[None, :]
            mask = (offs_n < layer[_N]) & (offs_m < M)
            if residual is not None:
                addend = load_float(address_2d(residual, offs_m, offs_n), mask)
            if BLOCK_M == 1:
                acc, up_acc = _gemv(layer, up, early, x, norm, offs_n, K, BLOCK_K, EARLY_STEPS, GATED)
            else:
                acc, up_acc = _sliced_k_dot(layer, up, x, offs_m, M, offs_n, K, BLOCK_K, SLICES, PRECISION, GATED)
            acc = _add_bias(acc, layer, offs_n)
            if GATED:
                acc = gated(acc, _add_bias(up_acc, up, offs_n), alpha, limit, up_offset, ACTIVATION)
            else:
                acc = with_activation(acc, ACTIVATION)
            acc = apply_gate(acc, gate, rows_per_gate, offs_m, offs_n, M, layer[_N])
            if residual is not None:
                acc += addend
            tl.store(outs[LAYER] + offs_m.to(tl.int64) * layer[_N] + offs_n, acc, mask)
        pid_n -= num_pid_n


@triton.jit
def _gemv(
    layer: tl.tuple,
    up: tl.tuple,
    early: tl.tuple,
    x: tl.tuple,
    norm: tl.tuple,
    offs_n: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EARLY_STEPS: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # A thread holds eight neighbouring channels. Summing those at once leaves its registers to the loads in flight.
    LANES: tl.constexpr = (offs_n.shape[0], BLOCK_K // 8)
    sums = tl.zeros(LANES, tl.float32), tl.zeros(LANES, tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for STEP in tl.static_range(EARLY_STEPS):
        offs_k = STEP * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        sums = _gemv_step(sums, (early[2 * STEP], early[2 * STEP + 1]), x, norm, offs_k, K, GATED)
    for k in tl.range(EARLY_STEPS * BLOCK_K, K, BLOCK_K, loop_unroll_factor=2):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        sums = _gemv_step(sums, _load_step(layer, up, offs_n, offs_k, K, GATED), x, norm, offs_k, K, GATED)
    acc, up_acc, squares = sums
    rstd = compute_rstd(squares, norm, K)
    return tl.sum(acc, 1, keep_dims=True) * rstd, tl.sum(up_acc, 1, keep_dims=True) * rstd


@triton.jit
def _load_step(
    layer: tl.tuple, up: tl.tuple, offs_n: tl.tensor, offs_k: tl.tensor, K: tl.tensor, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    weights = _load_weights(layer, offs_n, offs_k, K)
    return weights, _load_weights(up, offs_n, offs_k, K) if GATED else weights


@triton.jit
def _gemv_step(
    sums: tl.tuple, weights: tl.tuple, x: tl.tuple, norm: tl.tuple, offs_k: tl.tensor, K: tl.tensor, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    acc, up_acc, squares = sums
    values, new_squares = load_weighted(x, norm, 0, offs_k, K)
    acc += tl.sum((weights[0].to(tl.float32) * values).reshape(acc.shape[0], acc.shape[1], 8), 2)
    if GATED:
        up_acc += tl.sum((weights[1].to(tl.float32) * values).reshape(acc.shape[0], acc.shape[1], 8), 2)
    return acc, up_acc, squares + new_squares


@triton.jit
def _sliced_k_dot(
    layer: tl.tuple,
    up: tl.tuple,
    x: tl.tuple,
    offs_m: tl.tensor,
    M: tl.tensor,
    offs_n: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A batched product, which Triton spreads over the warps by its batch: [SLICES, BLOCK_N, SLICE] by rows."""
    SHAPE: tl.constexpr = (SLICES, offs_n.shape[0], offs_m.shape[1])
    SLICE: tl.constexpr = BLOCK_K // SLICES
    acc, up_acc = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    offs_m, offs_n = offs_m[:, :, None], offs_n[None, :, :]
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
        values = tl.load(address_2d(x, offs_m, offs_k), (offs_m < M) & (offs_k < K), 0.0).permute(0, 2, 1)
        acc = accumulate(_load_weights(layer, offs_n, offs_k, K), values, PRECISION, acc)
        if GATED:
            up_acc = accumulate(_load_weights(up, offs_n, offs_k, K), values, PRECISION, up_acc)
    return sum_slices(acc), sum_slices(up_acc)


@triton.jit
def _load_weights(layer: tl.tuple, offs_n: tl.tensor, offs_k: tl.tensor, K: tl.tensor) -> tl.tensor:
    # A weight is read once, and must not push the activations out of the caches.
    mask = (offs_n < layer[_N]) & (offs_k < K)
    return tl.load(address_2d(layer, offs_n, offs_k), mask, 0.0, eviction_policy="evict_first")


@triton.jit
def _add_bias(acc: tl.tensor, layer: tl.tuple, offs_n: tl.tensor) -> tl.tensor:
    if layer[_BIAS] is not None:
        acc += load_float(layer[_BIAS] + offs_n, offs_n < layer[_N])
    return acc
