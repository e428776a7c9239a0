"""Summing each token's expert rows, in float32 and in a fixed order."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided


@triton.jit
def _row_of(pair: tl.tensor, src_dst: tl.tensor, mask: tl.tensor, num_rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A pair's row, and whether it counts."""
    row = pair
    if src_dst is not None:
        row = tl.load(src_dst + pair).to(tl.int64)
    kept = (row >= 0) & (row < num_rows)
    if mask is not None:
        kept &= tl.load(mask + pair) == 0
    return row, kept


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    out: tl.tensor,
    rows: tl.tuple,
    weights: tl.tensor,
    src_dst: tl.tensor,
    mask: tl.tensor,
    ids: tl.tensor,
    residual: tl.tuple,
    num_rows: tl.tensor,
    N: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    num_pid_n = tl.cdiv(N, BLOCK_N)
    token = (tl.program_id(0) // num_pid_n).to(tl.int64)
    offs_n = tl.program_id(0) % num_pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    gdc_wait_and_launch(USE_GDC)
    # As one tile, the rows are all asked for before the first is needed.
    for first_slot in range(0, TOP_K, SLOTS):
        slots = first_slot + tl.arange(0, SLOTS)[:, None]
        pairs = token * TOP_K + tl.minimum(slots, TOP_K - 1)
        own, kept = _row_of(pairs, src_dst, mask, num_rows)
        kept &= slots < TOP_K
        if ids is not None:
            experts = tl.load(ids + pairs)
            kept &= (experts >= 0) & (experts < EXPERTS)
        values = load_float(address_2d(rows, own, offs_n[None, :]), kept & (offs_n < N)[None, :])
        if weights is not None:
            values *= load_float(weights + pairs, kept)
        acc += tl.sum(values, 0)
    acc *= scale
    if residual is not None:
        acc += load_float(address_2d(residual, token, offs_n), offs_n < N)
    tl.store(out + token * N + offs_n, acc, offs_n < N)


@triton.jit(do_not_specialize=["num_rows"])
def _combine_backward(
    grad_rows: tl.tensor,
    grad_weights: tl.tensor,
    grad: tl.tuple,
    rows: tl.tuple,
    weights: tl.tensor,
    src_dst: tl.tensor,
    mask: tl.tensor,
    num_rows: tl.tensor,
    N: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    row, kept = _row_of(pair, src_dst, mask, num_rows)
    weight = load_float(weights + pair, kept)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for start_n in range(0, N, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        inside = kept & (offs_n < N)
        grads = load_float(address_2d(grad, pair // TOP_K, offs_n), inside) * scale
        acc += grads * load_float(address_2d(rows, row, offs_n), inside)
        tl.store(grad_rows + row * N + offs_n, grads * weight, inside)
    tl.store(grad_weights + pair, tl.sum(acc))


def moe_combine(out: Tensor, rows: Tensor, topk_weights: Tensor, *rest: Any) -> None:
    launch_combine(out, rows, topk_weights.shape[1], topk_weights, *rest)


def sum_pairs(
    out: Tensor,
    rows: Tensor,
    topk_ids: Tensor,
    experts: int,
    weights: Tensor | None = None,
    residual: Tensor | None = None,
    src_dst: Tensor | None = None,
) -> None:
    """Sum rows that are in pair order, or that `src_dst` names. Those of no expert were never written, and are skipped.

    The weights come in only here, in float32: a weighted row can be past float16's range where the sum is not.
    """
    launch_combine(out, rows, topk_ids.shape[1], weights, src_dst, residual=residual, ids=topk_ids, experts=experts)


def launch_combine(
    out: Tensor,
    rows: Tensor,
    top_k: int,
    weights: Tensor | None = None,
    src_dst: Tensor | None = None,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    ids: Tensor | None = None,
    experts: int | None = None,
) -> None:
    tokens, N = out.shape
    block_n = _block_n(N)
    launch(
        _combine,
        tokens * ceil_div(N, block_n),
        out.device,
        out=out,
        rows=strided(rows),
        weights=contiguous(weights),
        src_dst=contiguous(src_dst),
        mask=contiguous(mask),
        ids=contiguous(ids),
        residual=strided(residual),
        num_rows=rows.shape[0],
        N=N,
        scale=scale,
        EXPERTS=experts,
        TOP_K=top_k,
        SLOTS=min(power_of_two_above(top_k), 8),
        BLOCK_N=block_n,
        maxnreg=128,  # Left to itself the assembler saves registers, and waits for some loads before it issues others.
        **pdl_options(device_info(out.device)),
    )


def moe_combine_backward(
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    rows: Tensor,
    topk_weights: Tensor,
    src_dst: Tensor | None,
    mask: Tensor | None,
    scale: float,
) -> None:
    grad_rows, grad_weights = outputs
    if src_dst is not None or mask is not None:
        grad_rows.zero_()
    num_rows, N = rows.shape
    launch(
        _combine_backward,
        num_rows,
        rows.device,
        grad_rows=grad_rows,
        grad_weights=grad_weights,
        grad=strided(grad),
        rows=strided(rows),
        weights=contiguous(topk_weights),
        src_dst=contiguous(src_dst),
        mask=contiguous(mask),
        num_rows=num_rows,
        N=N,
        scale=scale,
        TOP_K=topk_weights.shape[1],
        BLOCK_N=_block_n(N),
    )


def _block_n(N: int) -> int:
    return min(power_of_two_above(N), 1024)
