"""fused_moe as a sequence of launches, and the one kernel that is particular to its backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, norm_argument, normed_apart
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.combine import sum_pairs
from opweld.custom_ops.moe.experts.few_tokens import run_unsorted
from opweld.custom_ops.moe.experts.grouped_gemm import SortedRows
from opweld.custom_ops.moe.experts.layer import Experts, Gate, split_arguments
from opweld.custom_ops.moe.experts.sort import sort_rows
from opweld.custom_ops.moe.experts.weight_grad import bias_gradient
from opweld.custom_ops.runtime.launch import launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty


def fused_moe_forward(
    outputs: tuple[Tensor, Tensor], x: Tensor, *rest: Any, products: type[SortedRows] = SortedRows
) -> None:
    (out, projection), (layer, gate, (keep_projection,)) = outputs, split_arguments(rest)
    _forward(out, x, layer, gate, projection=projection if keep_projection else None, products=products)


def fused_moe_step(out: Tensor, x: Tensor, *rest: Any) -> None:
    layer, gate, (residual, *norm) = split_arguments(rest)
    _forward(out, x, layer, gate, residual, norm_argument(*norm))


def _forward(
    out: Tensor,
    x: Tensor,
    layer: Experts,
    gate: Gate,
    residual: Tensor | None = None,
    norm: Norm = NO_NORM,
    projection: Tensor | None = None,
    products: type[SortedRows] = SortedRows,
) -> None:
    w13, w2, topk_weights, topk_ids, b13, b2 = layer
    (experts, hidden_size, width), top_k, pairs = w2.shape, topk_ids.shape[1], topk_ids.numel()
    if projection is None and products is SortedRows and config.runs_unsorted(pairs, top_k, experts):
        run_unsorted(out, x, layer, gate, norm, residual)
        return
    x = normed_apart(x, norm)
    rows = products.of(topk_ids, experts, cover_leftovers=projection is not None)
    hidden, results = empty(x, (pairs, width)), empty(x, (pairs, hidden_size))
    rows.multiply(hidden, x, w13, b13, top_k=top_k, gate=gate, projection=projection)
    rows.multiply(results, hidden, w2, b2, scatter=True)
    sum_pairs(out, results, topk_ids, experts, topk_weights, residual)


def fused_moe_backward(
    outputs: tuple[Tensor, ...],
    grad: Tensor,
    projection: Tensor,
    x: Tensor,
    *rest: Any,
    products: type[SortedRows] = SortedRows,
) -> None:
    grad_x, grad_topk_weights, grad_w13, grad_w2, grad_b13, grad_b2 = outputs
    (w13, w2, topk_weights, topk_ids, b13, b2), gate, (weight_grads,) = split_arguments(rest)
    (experts, hidden_size, width), top_k, pairs = w2.shape, topk_ids.shape[1], topk_ids.numel()
    topk_weights = topk_weights.contiguous()
    rows = products.of(topk_ids, experts)
    sorted_token_ids, sizes = rows.sorted_token_ids, rows.sizes
    assert sorted_token_ids is not None

    hidden, grad_projection = empty(x, (pairs, width)), empty(projection)
    # Not yet scaled down by its routing weight, `grad @ w2` can be past float16's range where eager's is not.
    grad_hidden = empty(hidden, dtype=torch.float32) if x.dtype == torch.float16 else hidden
    # The weights' gradients read each row many times, which pays for sorted copies. They take turns in one buffer.
    by_pair = empty(x, (pairs, hidden_size))
    # Either operand of w2's gradient can carry the routing weight. In float16 it must be eager's, or a weight above 1
    # could overflow an activation. That takes a pass over the wider rows.
    weighted_grad = by_pair if weight_grads and x.dtype == torch.float16 else None
    if weight_grads:
        rows.multiply(grad_hidden, sort_rows(by_pair, grad, sorted_token_ids, top_k), w2.mT)
    else:
        rows.multiply(grad_hidden, grad, w2.mT, top_k=top_k)
    launch(
        _gate_backward,
        pairs,
        x.device,
        grad_projection=grad_projection,
        grad_topk_weights=grad_topk_weights,
        hidden=hidden,
        weighted_grad=weighted_grad,
        grad_hidden=grad_hidden,
        projection=projection.contiguous(),
        grad=strided(grad),
        b2=strided(b2),
        topk_weights=topk_weights,
        topk_ids=topk_ids.contiguous(),
        sorted_token_ids=sorted_token_ids,
        **gate.arguments(),
        INTERLEAVED=gate.interleaved,
        EXPERTS=experts,
        TOP_K=top_k,
        HIDDEN=hidden_size,
        WIDTH=width,
        BLOCK_N=min(power_of_two_above(width), 1024),
    )
    if weight_grads:
        rows.weight_gradient(grad_w2, by_pair, hidden)
        if b2 is not None:
            bias_gradient(grad_b2, by_pair, sizes, *((topk_weights, sorted_token_ids) if weighted_grad is None else ()))
        rows.weight_gradient(grad_w13, grad_projection, sort_rows(by_pair, x, sorted_token_ids, top_k))
        if b13 is not None:
            bias_gradient(grad_b13, grad_projection, sizes)
    rows.multiply(by_pair, grad_projection, w13.mT, scatter=True)
    sum_pairs(grad_x, by_pair, topk_ids, experts)


@triton.jit
def _gate_backward(
    grad_projection: tl.tensor,
    grad_topk_weights: tl.tensor,
    hidden: tl.tensor,
    weighted_grad: tl.tensor,
    grad_hidden: tl.tensor,
    projection: tl.tensor,
    grad: tl.tuple,
    b2: tl.tuple,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    sorted_token_ids: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Backward through the routing weight and the gate, for one sorted row.

    `grad_hidden` holds `grad @ w2`. `hidden`, which may be the same memory, gets the activation that w2's gradient
    needs, weighted unless there is a `weighted_grad`. The routing weight's gradient is the dot product of the first
    with the activation, so forward need not keep the experts' outputs, which are the layer's largest tensor.
    """
    row = tl.program_id(0).to(tl.int64)
    pair = tl.load(sorted_token_ids + row)
    expert = tl.load(topk_ids + pair)
    known = (expert >= 0) & (expert < EXPERTS)
    weight = load_float(topk_weights + pair, known)
    hidden += row * WIDTH
    grad_hidden += row * WIDTH
    projection += row * 2 * WIDTH
    grad_projection += row * 2 * WIDTH

    acc = tl.zeros((BLOCK_N,), tl.float32)
    for start_n in range(0, WIDTH, BLOCK_N):
        offs_n, both = start_n + tl.arange(0, BLOCK_N), 2 * start_n + tl.arange(0, 2 * BLOCK_N)
        mask, both_mask = known & (offs_n < WIDTH), known & (both < 2 * WIDTH)
        if INTERLEAVED:
            gate, up = load_float(projection + both, both_mask).reshape(BLOCK_N, 2).split()
        else:
            gate, up = load_float(projection + offs_n, mask), load_float(projection + WIDTH + offs_n, mask)
        unweighted = load_float(grad_hidden + offs_n, mask)
        activated = gated(gate, up, alpha, limit, up_offset, ACTIVATION)
        acc += unweighted * activated
        grad_gate, grad_up = gated_gradients(unweighted * weight, gate, up, alpha, limit, up_offset, ACTIVATION)
        if INTERLEAVED:
            tl.store(grad_projection + both, tl.interleave(grad_gate, grad_up), both_mask)
        else:
            tl.store(grad_projection + offs_n, grad_gate, mask)
            tl.store(grad_projection + WIDTH + offs_n, grad_up, mask)
        # Where several threads hold one element, all must have read it before one overwrites it.
        tl.debug_barrier()
        tl.store(hidden + offs_n, activated * weight if weighted_grad is None else activated, mask)

    if b2 is not None or weighted_grad is not None:
        for start_n in range(0, HIDDEN, BLOCK_N):
            offs_n = start_n + tl.arange(0, BLOCK_N)
            mask = known & (offs_n < HIDDEN)
            grads = load_float(address_2d(grad, pair // TOP_K, offs_n), mask)
            if b2 is not None:
                acc += grads * load_float(address_2d(b2, expert, offs_n), mask)
            if weighted_grad is not None:
                tl.store(weighted_grad + row * HIDDEN + offs_n, grads * weight, mask)
    tl.store(grad_topk_weights + pair, tl.sum(acc))
