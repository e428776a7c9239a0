"""Both projections and their gate functions in one launch. `gates` is (g, beta, A_log, dt_bias)."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import softplus
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.layers.norm.prologue import compute_rstd, load_weighted

_G, _BETA, _A_LOG, _DT_BIAS = (tl.constexpr(position) for position in range(4))
# Channels from one prefetch to the next: 64 bytes of 16-bit weights.
_PREFETCH_STEP = tl.constexpr(32)


@triton.jit
def gdn_gating_gemv(
    gates: tl.tuple,
    normed: tl.tensor,
    x: tl.tuple,
    norm: tl.tuple,
    a_weight: tl.tuple,
    b_weight: tl.tuple,
    num_heads: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_NORM: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program for each token and head. A token's programs each write BLOCK_NORM channels of its norm."""
    row, head = (tl.program_id(0) // num_heads).to(tl.int64), tl.program_id(0) % num_heads
    offs_prefetch = tl.minimum(tl.arange(0, BLOCK_K // _PREFETCH_STEP) * _PREFETCH_STEP, K - 1)
    prefetch(address_2d(a_weight, head, offs_prefetch), USE_GDC)
    prefetch(address_2d(b_weight, head, offs_prefetch), USE_GDC)
    prefetch(gates[_A_LOG] + head, USE_GDC)
    prefetch(gates[_DT_BIAS] + head, USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    A, dt_bias = _load_decay(gates, head, num_heads)
    if normed is not None:
        offs_norm = head * BLOCK_NORM + tl.arange(0, BLOCK_NORM)
        weighted, _ = load_weighted(x, norm, row, offs_norm, K)
    a, b, squares = tl.zeros((BLOCK_K,), tl.float32), tl.zeros((BLOCK_K,), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        a_row = tl.load(address_2d(a_weight, head, offs_k), offs_k < K, 0.0)
        b_row = tl.load(address_2d(b_weight, head, offs_k), offs_k < K, 0.0)
        values, new_squares = load_weighted(x, norm, row, offs_k, K)
        a += values * a_row.to(tl.float32)
        b += values * b_row.to(tl.float32)
        squares += new_squares
    rstd = compute_rstd(squares, norm, K)
    if normed is not None:
        tl.store(normed + row * K + offs_norm, weighted * rstd, offs_norm < K)
    _store_gates(gates, tl.program_id(0), tl.sum(a) * rstd, tl.sum(b) * rstd, A, dt_bias, None)


@triton.jit(do_not_specialize=["M"])
def gdn_gating_gemm(
    gates: tl.tuple,
    x: tl.tuple,
    a_weight: tl.tuple,
    b_weight: tl.tuple,
    M: tl.tensor,
    num_heads: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The two weights' rows alternate in one left operand, which 32 heads make tall enough for Hopper's products."""
    gdc_wait_and_launch(USE_GDC)
    num_pid_h = tl.cdiv(num_heads, BLOCK_H)
    start_h = tl.program_id(0) % num_pid_h * BLOCK_H
    offs_m = (tl.program_id(0) // num_pid_h).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, 2 * BLOCK_H)[:, None]
    head_of_n, is_a = start_h + offs_n // 2, offs_n % 2 == 0

    acc = tl.zeros((2 * BLOCK_H, BLOCK_M), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        pointers = tl.where(is_a, address_2d(a_weight, head_of_n, offs_k), address_2d(b_weight, head_of_n, offs_k))
        weights = tl.load(pointers, (head_of_n < num_heads) & (offs_k < K), 0.0)
        values = tl.load(address_2d(x, offs_m, offs_k), (offs_m < M) & (offs_k < K), 0.0)
        acc = accumulate(weights, values.T, PRECISION, acc)

    a, b = acc.T.reshape(BLOCK_M, BLOCK_H, 2).split()
    offs_h = start_h + tl.arange(0, BLOCK_H)[None, :]
    A, dt_bias = _load_decay(gates, offs_h, num_heads)
    _store_gates(gates, offs_m * num_heads + offs_h, a, b, A, dt_bias, (offs_m < M) & (offs_h < num_heads))


@triton.jit
def _load_decay(gates: tl.tuple, offs_h: tl.tensor, num_heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    mask = offs_h < num_heads
    # In float32, `tl.exp` loses as many bits as its argument has before the point.
    A = tl.exp(load_float(gates[_A_LOG] + offs_h, mask).to(tl.float64)).to(tl.float32)
    return A, load_float(gates[_DT_BIAS] + offs_h, mask)


@triton.jit
def _store_gates(
    gates: tl.tuple, offsets: tl.tensor, a: tl.tensor, b: tl.tensor, A: tl.tensor, dt_bias: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(gates[_G] + offsets, -A * softplus(a + dt_bias), mask)
    tl.store(gates[_BETA] + offsets, tl.sigmoid(b), mask)
