"""Adding the adapters' updates to what base layers have computed, where they cannot join the base product.

The same pass applies a gated activation, or its derivative.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING, gated, gated_gradients, gating_arguments
from opweld.custom_ops.common.dropout import drop_below, is_kept, load_words
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.lora import config
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.lora import Gating

Adapter = tuple[Tensor, Tensor, float]
"""Its update is `scale * low @ factor.T`, for [M, rank] and [N, rank]."""


@dataclass(frozen=True)
class _Updates:
    ranks: tuple[int, ...]
    widths: tuple[int, ...]
    precision: str | None
    """Of float32 operands, or None to round them to the result's dtype."""
    block_m: int
    block_n: int
    block_rank: int


@triton.jit
def _update(
    adapters: tl.tuple,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    dtype: tl.constexpr,
    INDEX: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    PRECISION: tl.constexpr = T.precision
    low, factor, scale = adapters[INDEX]
    acc = tl.full([T.block_m, T.block_n], 0.0, tl.float32)
    for start_r in range(0, T.ranks[INDEX], T.block_rank):
        offs_r = start_r + tl.arange(0, T.block_rank)
        is_real = offs_r < T.ranks[INDEX]
        left = tl.load(address_2d(low, offs_m, offs_r[None, :]), (offs_m < M) & is_real[None, :], 0.0)
        right = tl.load(address_2d(factor, offs_n, offs_r[:, None]), (offs_n < N) & is_real[:, None], 0.0)
        if PRECISION is None:
            acc = tl.dot(left.to(dtype), right.to(dtype), acc)
        else:
            acc = dot(left.to(tl.float32), right.to(tl.float32), PRECISION, acc)
    return acc * scale


@triton.jit(do_not_specialize=["M"])
def update_results(
    outs: tl.tuple,
    bases: tl.tuple,
    adapters: tl.tuple,
    activated: tl.tensor,
    M: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The layers' tiles lie end to end. With an activation there are two layers, and a program takes a tile of each."""
    DTYPE: tl.constexpr = bases[0][0].dtype.element_ty
    pid, results = tl.program_id(0), ()
    gdc_wait_and_launch(USE_GDC)
    for INDEX in tl.static_range(len(bases)):
        N, across = T.widths[INDEX], (T.widths[INDEX] + T.block_n - 1) // T.block_n
        offs_m = pid // across * T.block_m + tl.arange(0, T.block_m)[:, None]
        offs_n = pid % across * T.block_n + tl.arange(0, T.block_n)[None, :]
        mask, places = (offs_m < M) & (offs_n < N), offs_m.to(tl.int64) * N + offs_n
        if ACTIVATION is not None:
            result = load_float(address_2d(bases[INDEX], offs_m, offs_n), mask)
            results += ((result + _update(adapters, offs_m, offs_n, M, N, DTYPE, INDEX, T)).to(DTYPE),)  # type: ignore[assignment]
            if outs is not None:
                tl.store(outs[INDEX] + places, results[INDEX], mask)
        else:
            if (pid >= 0) & (pid < tl.cdiv(M, T.block_m) * across):
                base = load_float(address_2d(bases[INDEX], offs_m, offs_n), mask)
                tl.store(outs[INDEX] + places, base + _update(adapters, offs_m, offs_n, M, N, DTYPE, INDEX, T), mask)
            pid -= tl.cdiv(M, T.block_m) * across
    if ACTIVATION is not None:
        gate, up = results[0].to(tl.float32), results[1].to(tl.float32)  # type: ignore[misc]
        tl.store(activated + places, gated(gate, up, alpha, limit, up_offset, ACTIVATION), mask)


@triton.jit(do_not_specialize=["M", "drop_below"])
def update_gradient(
    grad_x: tl.tensor,
    grad_up: tl.tensor,
    activated: tl.tensor,
    base: tl.tensor,
    adapters: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    noise: tl.tensor,
    drop_below: tl.tensor,
    M: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """All the updates go into one result, each through its own dropout."""
    N, across = T.widths[0], (T.widths[0] + T.block_n - 1) // T.block_n
    rows = tl.program_id(0) // across * T.block_m + tl.arange(0, T.block_m)
    columns = tl.program_id(0) % across * T.block_n + tl.arange(0, T.block_n)
    offs_m, offs_n = rows[:, None], columns[None, :]
    mask, places = (offs_m < M) & (offs_n < N), offs_m.to(tl.int64) * N + offs_n
    gdc_wait_and_launch(USE_GDC)
    total = tl.full([T.block_m, T.block_n], 0.0, tl.float32)
    if adapters is not None:
        for INDEX in tl.static_range(len(adapters)):
            update = _update(adapters, offs_m, offs_n, M, N, grad_x.dtype.element_ty, INDEX, T)
            if noise is not None:
                words = noise + INDEX * (tl.cast(M, tl.int64) + N)
                update = tl.where(
                    is_kept(load_words(words, rows, M), load_words(words + M, columns, N), drop_below), update, 0.0
                )
            total += update
    if base is not None:
        total += load_float(base + places, mask)
    if ACTIVATION is not None:
        gates, ups = (
            load_float(address_2d(gate, offs_m, offs_n), mask),
            load_float(address_2d(up, offs_m, offs_n), mask),
        )
        total, of_up = gated_gradients(total, gates, ups, alpha, limit, up_offset, ACTIVATION)
        tl.store(grad_up + places, of_up, mask)
        if activated is not None:
            tl.store(activated + places, gated(gates, ups, alpha, limit, up_offset, ACTIVATION), mask)
    tl.store(grad_x + places, total, mask)


def add_to_results(
    outs: Sequence[Tensor] | None,
    bases: Sequence[Tensor],
    adapters: Sequence[Adapter],
    gating: Gating | None = None,
    activated: Tensor | None = None,
) -> None:
    M, widths = len(adapters[0][0]), [base.shape[-1] for base in bases]
    arguments = _arguments(bases[0], M, widths, adapters, gating, may_round=False)
    across = sum(ceil_div(width, arguments["T"].block_n) for width in widths[: 1 if gating else None])
    launch(
        update_results,
        ceil_div(M, arguments["T"].block_m) * across,
        bases[0].device,
        outs=outs and tuple(outs),
        bases=tuple(strided_rows(base, base.shape[-1]) for base in bases),
        activated=activated,
        **arguments,
    )


def add_to_gradient(
    outs: Sequence[Tensor | None],
    base: Tensor | None,
    adapters: Sequence[Adapter],
    projections: Sequence[Tensor | None],
    gating: Gating | None,
    noise: Tensor | None,
    dropout_p: float,
) -> None:
    """`outs` are the gradient and, through the gating of `projections`, the up layer's and the activation."""
    grad_x, grad_up, activated = outs
    assert grad_x is not None
    N, (gate, up) = grad_x.shape[-1], projections if gating else (None, None)
    arguments = _arguments(grad_x, M := grad_x.numel() // N, [N], adapters, gating, grad_x.dtype == torch.bfloat16)
    launch(
        update_gradient,
        ceil_div(M, arguments["T"].block_m) * ceil_div(N, arguments["T"].block_n),
        grad_x.device,
        grad_x=grad_x,
        grad_up=grad_up,
        activated=activated,
        base=base,
        gate=strided_rows(gate, N),
        up=strided_rows(up, N),
        noise=noise.contiguous() if dropout_p and noise is not None else None,
        drop_below=drop_below(dropout_p) if dropout_p else None,
        **arguments,
    )


def _arguments(
    like: Tensor, M: int, widths: Sequence[int], adapters: Sequence[Adapter], gating: Gating | None, may_round: bool
) -> dict[str, Any]:
    """A gradient's float32 operands may be rounded, but for their range. A result's would move a gate's zeros."""
    ranks, precision = tuple(factor.shape[1] for _, factor, _ in adapters), None
    if not may_round and any(low.dtype == torch.float32 for low, _, _ in adapters):
        precision = dot_precision(torch.float32)
    tiles = config.update_tiles(M, max(ranks, default=0), gating is not None)
    return {
        "adapters": tuple((strided(low), strided(factor), float(scale)) for low, factor, scale in adapters) or None,
        "M": M,
        **(gating_arguments(*gating) if gating else NO_GATING),
        "T": _Updates(ranks, tuple(widths), precision, *tiles),
        "num_stages": 1,
        **pdl_options(device_info(like.device)),
    }
