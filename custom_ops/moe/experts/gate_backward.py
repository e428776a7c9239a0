"""Backward from the experts' result to their projection: through the second layer, the routing weight and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.moe.experts.grouped_gemm import SortedRows
from opweld.custom_ops.moe.experts.layer import Experts, Gate
from opweld.custom_ops.moe.experts.sort import sort_rows
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.moe.experts.hopper import launcher as hopper

_BLOCK_M = 256


def through_gate(
    grad_projection: Tensor,
    grad_topk_weights: Tensor,
    by_pair: Tensor,
    rows: SortedRows,
    grad: Tensor,
    projection: Tensor,
    layer: Experts,
    gate: Gate,
    weight_grads: bool,
) -> Tensor:
    """With `weight_grads`, it returns the activation and leaves `grad` sorted in `by_pair`, for w2's gradient.

    Either of the two can carry the routing weight. In float16 it must be eager's, or a weight above 1 could overflow an
    activation. That takes a pass over the wider rows.
    """
    _, w2, topk_weights, topk_ids, _, b2 = layer
    (experts, hidden_size, width), top_k, pairs = w2.shape, topk_ids.shape[1], rows.M
    sorted_token_ids, is_half, hidden = rows.sorted_token_ids, grad.dtype == torch.float16, empty(grad, (pairs, width))
    assert sorted_token_ids is not None
    routing = {"topk_ids": topk_ids.contiguous(), "sorted_token_ids": sorted_token_ids, "EXPERTS": experts}

    if rows.multiplies_by_warpgroups(w2.mT) and not (is_half or gate.interleaved or b2 is not None):
        row_weights = sort_rows(empty(topk_weights, (pairs, 1)), topk_weights.view(-1, 1), sorted_token_ids, 1)
        dots = hopper.multiply_through_gate(
            grad_projection,
            hidden if weight_grads else None,
            sort_rows(by_pair, grad, sorted_token_ids, top_k),
            w2.mT,
            rows.schedule(hopper.BLOCK_M),
            gate,
            projection.contiguous(),
            row_weights,
        )
        sizes = {"M": pairs, "PARTS": dots.shape[1], "BLOCK_M": _BLOCK_M}
        launch(_sum_dots, ceil_div(pairs, _BLOCK_M), grad.device, out=grad_topk_weights, dots=dots, **routing, **sizes)
        return hidden

    # Not yet scaled down by its routing weight, `grad @ w2` can be past float16's range where eager's is not.
    grad_hidden = empty(hidden, dtype=torch.float32) if is_half else hidden
    if weight_grads:
        rows.multiply(grad_hidden, sort_rows(by_pair, grad, sorted_token_ids, top_k), w2.mT)
    else:
        rows.multiply(grad_hidden, grad, w2.mT, top_k=top_k)
    launch(
        _gate_backward,
        pairs,
        grad.device,
        grad_projection=grad_projection,
        grad_topk_weights=grad_topk_weights,
        hidden=hidden,
        weighted_grad=by_pair if weight_grads and is_half else None,
        grad_hidden=grad_hidden,
        projection=projection.contiguous(),
        grad=strided(grad),
        b2=strided(b2),
        topk_weights=topk_weights,
        **routing,
        **gate.arguments(),
        INTERLEAVED=gate.interleaved,
        TOP_K=top_k,
        HIDDEN=hidden_size,
        WIDTH=width,
        BLOCK_N=min(power_of_two_above(width), 1024),
    )
    return hidden


@triton.jit(do_not_specialize=["M"])
def _sum_dots(
    out: tl.tensor,
    dots: tl.tensor,
    topk_ids: tl.tensor,
    sorted_token_ids: tl.tensor,
    M: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """From sorted rows to pairs. Those of no expert were never written."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    pairs = tl.load(sorted_token_ids + rows, rows < M, 0)
    experts = tl.load(topk_ids + pairs, rows < M, -1)
    total = tl.zeros((BLOCK_M,), tl.float32)
    for part in range(PARTS):
        total += tl.load(dots + rows * PARTS + part, (experts >= 0) & (experts < EXPERTS), 0.0)
    tl.store(out + pairs, total, rows < M)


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
