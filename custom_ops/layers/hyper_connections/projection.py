"""The gates' logits: a split-K GEMM that also sums the streams' squares for their norm, and its reduction."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import accumulate, awaited
from opweld.custom_ops.common.tiles import address_2d, load_float


@triton.jit
def _add_product(acc: tl.tensor, x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    if x.dtype == weights.dtype and x.dtype != tl.float32:
        acc = awaited(tl.dot(x, weights, acc))
    elif x.dtype == tl.bfloat16:
        # Two halves keep 16 bits of a wider weight, twice those of the results, and stay on the tensor cores.
        high = weights.to(tl.float32).to(tl.bfloat16)
        low = tl.where(tl.abs(weights) == INFINITY, 0.0, weights.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        acc = tl.dot(x, high, tl.dot(x, low, acc))
    else:
        acc = accumulate(x.to(tl.float32), weights.to(tl.float32), "ieee", acc)
    return acc


@triton.jit(do_not_specialize=["M"])
def project(
    products: tl.tensor,
    squares: tl.tensor,
    flat: tl.tuple,
    weight: tl.tuple,
    M: tl.tensor,
    K: tl.tensor,
    k_tiles: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`products` is [M, SPLIT_K, N], and `squares` [M, SPLIT_K]."""
    pid_k = tl.program_id(0) % SPLIT_K
    offs_m = (tl.program_id(0) // SPLIT_K).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    acc, squares_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    gdc_wait_and_launch(USE_GDC)
    for k_tile in range(k_tiles):
        offs_k = (pid_k * k_tiles + k_tile).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
        k_across, k_down = offs_k[None, :], offs_k[:, None]
        x = tl.load(address_2d(flat, offs_m, k_across), (offs_m < M) & (k_across < K), 0.0)
        weights = tl.load(address_2d(weight, offs_n, k_down), (offs_n < N) & (k_down < K), 0.0)
        acc = _add_product(acc, x, weights)
        squares_acc += x.to(tl.float32) * x.to(tl.float32)
    offs_partial = offs_m * SPLIT_K + pid_k
    tl.store(products + offs_partial * N + offs_n, acc, (offs_m < M) & (offs_n < N))
    tl.store(squares + offs_partial, tl.sum(squares_acc, 1, keep_dims=True), offs_m < M)


@triton.jit
def logits_of(
    gating: tl.tuple,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    mask: tl.tensor,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """The scaled and shifted logits of one group. `offs_m` and `offs_n` broadcast to the shape of `mask`."""
    products, squares, base, scale, K, norm_eps = gating
    acc, squares_acc = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for pid_k in tl.static_range(SPLIT_K):
        offs_partial = offs_m * SPLIT_K + pid_k
        acc += tl.load(products + offs_partial * N + offs_n, mask, 0.0)
        squares_acc += tl.load(squares + offs_partial + offs_n * 0, mask, 1.0)
    normed = acc / tl.sqrt(squares_acc / K + norm_eps)
    return normed * tl.load(scale + GROUP).to(tl.float32) + load_float(base + offs_n + offs_m * 0, mask)
