"""Gradients of the experts' weights and biases: sums over each expert's rows, each owned by one program."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.ragged import has_ragged_descriptor, load_rows, ragged_source
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import load_float, store_tile, tile_source, tma_can_read
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.schedule import expert_bounds, expert_counts, pick
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.custom_ops.runtime.precision import dot_precision


@triton.jit
def _rows_of(
    expert: tl.tensor, sizes: tl.tensor, num_rows: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first, and how many."""
    begins, ends = expert_bounds(sizes, num_rows, EXPERTS, PADDED_EXPERTS)
    return pick(begins, expert), pick(ends - begins, expert)


@triton.jit(do_not_specialize=["num_rows"])
def _outer_products(
    out: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    sizes: tl.tensor,
    num_rows: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """`out[e] = a[rows of e].T @ b[rows of e]`: a GEMM whose K is the expert's number of rows.

    An expert has few rows, so a tile's first loads and its store are much of its time. A program therefore takes a RUN
    of tiles in one flattened loop, where those overlap the neighbouring tiles' products.
    """
    NUM_PID_M: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    RUNS: tl.constexpr = (NUM_PID_N + RUN - 1) // RUN
    expert = tl.program_id(0) // (NUM_PID_M * RUNS)
    start_m, first_pid_n = tl.program_id(0) // RUNS % NUM_PID_M * BLOCK_M, tl.program_id(0) % RUNS * RUN
    begin, K = _rows_of(expert, sizes, num_rows, EXPERTS, PADDED_EXPERTS)
    k_tiles = tl.maximum(tl.cdiv(K, BLOCK_K), 1)
    tl.assume(k_tiles > 0)

    for pid_n in tl.range(first_pid_n, tl.minimum(first_pid_n + RUN, NUM_PID_N), flatten=RUN > 1):
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(k_tiles):
            a_tile = load_rows(a, begin, 0, k * BLOCK_K, K, M, BLOCK_K, BLOCK_M, start_m)
            b_tile = load_rows(b, begin, 0, k * BLOCK_K, K, N, BLOCK_K, BLOCK_N, pid_n * BLOCK_N)
            acc = accumulate(a_tile.T, b_tile, PRECISION, acc)
        if isinstance(out, tl.tensor_descriptor):
            out.store([0, expert, start_m, pid_n * BLOCK_N], acc.to(out.dtype).reshape(1, 1, BLOCK_M, BLOCK_N))
        else:
            store_tile(out, 0, expert, start_m, M, N, acc, pid_n * BLOCK_N)


@triton.jit(do_not_specialize=["num_rows"])
def _row_sums(
    out: tl.tensor,
    grad: tl.tuple,
    topk_weights: tl.tensor,
    sorted_token_ids: tl.tensor,
    sizes: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    expert, start_n = tl.program_id(0) // NUM_PID_N, tl.program_id(0) % NUM_PID_N * BLOCK_N
    begin, count = _rows_of(expert, sizes, num_rows, EXPERTS, PADDED_EXPERTS)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_m in range(0, count, BLOCK_M):
        grads = load_rows(grad, begin, 0, start_m, count, N, BLOCK_M, BLOCK_N, start_n).to(tl.float32)
        if topk_weights is not None:
            offs_m = start_m + tl.arange(0, BLOCK_M)
            pairs = tl.load(sorted_token_ids + begin + offs_m, offs_m < count, 0)
            grads *= load_float(topk_weights + pairs, offs_m < count)[:, None]
        acc += grads
    offs_n = start_n + tl.arange(0, BLOCK_N)
    tl.store(out + expert.to(tl.int64) * N + offs_n, tl.sum(acc, 0), offs_n < N)


def outer_products(out: Tensor, left: Tensor, right: Tensor, sizes: Tensor) -> None:
    """`out[e] = left[rows of e].T @ right[rows of e]`, for rows that are sorted by expert."""
    a, b, gpu = left[None, None], right[None, None], device_info(out.device)
    tma = gpu.has_tma and out.dtype != torch.float32 and tma_can_read(out[None], a, b)
    tma = tma and has_ragged_descriptor(a) and has_ragged_descriptor(b)
    tiles, run = config.weight_grad_tiles(gpu, out.dtype, tma)
    launch(
        _outer_products,
        out.shape[0] * ceil_div(a.shape[3], tiles.block_m) * ceil_div(b.shape[3], run * tiles.block_n),
        out.device,
        out=tile_source(out[None], tiles.block_m, tiles.block_n, tma),
        a=ragged_source(a, tiles.block_k, tiles.block_m, tma),
        b=ragged_source(b, tiles.block_k, tiles.block_n, tma),
        M=a.shape[3],
        N=b.shape[3],
        PRECISION=dot_precision(out.dtype),
        RUN=run,
        **tiles.arguments(),
        **_grouping(sizes, left),
    )


def bias_gradient(
    out: Tensor, grad: Tensor, sizes: Tensor, topk_weights: Tensor | None = None, sorted_token_ids: Tensor | None = None
) -> None:
    """Each sorted row may be weighted by its pair's weight."""
    block_m, block_n = 32, 128
    launch(
        _row_sums,
        sizes.shape[0] * ceil_div(grad.shape[1], block_n),
        grad.device,
        out=out,
        grad=ragged_source(grad[None, None], block_m, block_n, False),
        topk_weights=topk_weights,
        sorted_token_ids=sorted_token_ids,
        N=grad.shape[1],
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        **_grouping(sizes, grad),
    )


def _grouping(sizes: Tensor, rows: Tensor) -> dict[str, Any]:
    return {"sizes": sizes.contiguous(), "num_rows": rows.shape[0], **expert_counts(sizes)}
