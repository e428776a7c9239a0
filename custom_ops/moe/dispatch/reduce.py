"""Summing each token's rows, which the experts' own kernel does, and spreading a gradient back over them."""

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.moe.dispatch import config
from opweld.custom_ops.moe.experts.combine import launch_combine
from opweld.custom_ops.runtime.launch import launch, power_of_two_above, strided


@triton.jit(do_not_specialize=["num_rows"])
def _spread(
    grad_rows: tl.tensor,
    grad_weights: tl.tensor,
    grad: tl.tuple,
    slots: tl.tuple,
    rows: tl.tuple,
    weights: tl.tuple,
    num_rows: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TOP_K)[:, None]
    own = tl.load(address_2d(slots, token, choices), choices < TOP_K, -1).to(tl.int64)
    kept = (own >= 0) & (own < num_rows)
    if weights is not None:
        scales = load_float(address_2d(weights, token, choices), kept)
        acc = tl.zeros((PADDED_TOP_K, BLOCK_N), tl.float32)
    for start_n in range(0, N, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
        mask = kept & (offs_n < N)
        grads = tl.load(address_2d(grad, token, offs_n), offs_n < N, 0.0)
        if weights is not None:
            acc += grads.to(tl.float32) * load_float(address_2d(rows, own, offs_n), mask)
            grads = grads.to(tl.float32) * scales
        tl.store(grad_rows + own * N + offs_n, grads, mask)
    if weights is not None:
        dots = tl.where(kept, tl.sum(acc, 1, keep_dims=True), 0.0)
        tl.store(grad_weights + token * TOP_K + choices, dots, choices < TOP_K)


def moe_reduce(out: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None) -> None:
    launch_combine(out, rows, slots.shape[1], weights, slots)


def moe_reduce_backward(
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    slots: Tensor,
    num_rows: int,
    rows: Tensor | None,
    weights: Tensor | None,
) -> None:
    grad_rows, grad_weights = outputs
    (tokens, N), padded_top_k = grad.shape, power_of_two_above(slots.shape[1])
    grad_rows.zero_()
    launch(
        _spread,
        tokens,
        grad.device,
        grad_rows=grad_rows,
        grad_weights=None if weights is None else grad_weights,
        grad=strided(grad),
        slots=strided(slots),
        rows=strided(rows),
        weights=strided(weights),
        num_rows=num_rows,
        N=N,
        TOP_K=slots.shape[1],
        PADDED_TOP_K=padded_top_k,
        BLOCK_N=config.spread_block_n(N, padded_top_k),
    )
