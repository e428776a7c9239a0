"""fused_moe as a sequence of launches, and the one kernel that is particular to its backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.layers.norm.prologue import norm_argument, normed_apart
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.combine import sum_pairs
from opweld.custom_ops.moe.experts.few_tokens import run_unsorted
from opweld.custom_ops.moe.experts.grouped_gemm import Gate, SortedRows
from opweld.custom_ops.moe.experts.sort import sort_pairs, sort_rows
from opweld.custom_ops.moe.experts.weight_grad import bias_gradient, weight_gradient
from opweld.custom_ops.runtime.launch import launch, power_of_two_above, strided
from opweld.fake_impls.checks import absent, empty


def fused_moe_forward(
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    *settings: Any,
    residual: Tensor | None = None,
) -> None:
    (out, projection), (*gating, keep_projection) = outputs, settings
    (experts, hidden_size, width), top_k, pairs = w2.shape, topk_ids.shape[1], topk_ids.numel()
    if not keep_projection and config.runs_unsorted(pairs, top_k, experts):
        run_unsorted(out, x, w13, w2, topk_weights, topk_ids, b13, b2, Gate(*gating))
        return
    dst_src, sizes = sort_pairs(topk_ids, experts)
    rows = SortedRows(sizes, pairs, dst_src, cover_leftovers=keep_projection)
    hidden, results = empty(x, (pairs, width)), empty(x, (pairs, hidden_size))
    kept = projection if keep_projection else None
    rows.multiply(hidden, x, w13, b13, pairs_per_input=top_k, gate=Gate(*gating), projection=kept)
    rows.multiply(results, hidden, w2, b2, scatter=True)
    sum_pairs(out, results, topk_ids, experts, topk_weights, residual)


def fused_moe_step(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    *settings: Any,
) -> None:
    experts, gate = (w13, w2, topk_weights, topk_ids, b13, b2), Gate(*settings[:5])
    residual, norm = settings[5], norm_argument(*settings[6:])
    if config.runs_unsorted(topk_ids.numel(), topk_ids.shape[1], w2.shape[0]):
        run_unsorted(out, x, *experts, gate, norm, residual)
    else:
        fused_moe_forward((out, absent(x)), normed_apart(x, norm), *experts, *gate, False, residual=residual)


def fused_moe_backward(
    outputs: tuple[Tensor, ...],
    grad: Tensor,
    projection: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    *settings: Any,
) -> None:
    grad_x, grad_topk_weights, grad_w13, grad_w2, grad_b13, grad_b2 = outputs
    gate, weight_grads = Gate(*settings[:-1]), settings[-1]
    (experts, hidden_size, width), top_k, pairs = w2.shape, topk_ids.shape[1], topk_ids.numel()
    pair_weights = topk_weights.contiguous()
    dst_src, sizes = sort_pairs(topk_ids, experts)
    rows = SortedRows(sizes, pairs, dst_src, cover_leftovers=False)

    hidden, grad_projection = empty(x, (pairs, width)), empty(projection)
    # Not yet scaled down by its routing weight, `grad @ w2` can be past float16's range where eager's is not.
    grad_hidden = empty(hidden, dtype=torch.float32) if x.dtype == torch.float16 else hidden
    # The weights' gradients read each row many times, which pays for sorted copies. They take turns in one buffer.
    by_pair = empty(x, (pairs, hidden_size))
    # Either operand of w2's gradient can carry the routing weight. In float16 it must be eager's, or a weight above 1
    # could overflow an activation. That takes a pass over the wider rows.
    weighted_grad = by_pair if weight_grads and x.dtype == torch.float16 else None
    if weight_grads:
        rows.multiply(grad_hidden, sort_rows(by_pair, grad, dst_src, top_k), w2.mT)
    else:
        rows.multiply(grad_hidden, grad, w2.mT, pairs_per_input=top_k)
    launch(
        _gate_backward,
        pairs,
        x.device,
        grad_projection=grad_projection,
        grad_pair_weights=grad_topk_weights,
        hidden=hidden,
        weighted_grad=weighted_grad,
        grad_hidden=grad_hidden,
        projection=projection.contiguous(),
        grad=strided(grad),
        b2=strided(b2),
        pair_weights=pair_weights,
        ids=topk_ids.contiguous(),
        dst_src=dst_src,
        **gate.arguments(),
        INTERLEAVED=gate.interleaved,
        EXPERTS=experts,
        TOP_K=top_k,
        HIDDEN=hidden_size,
        WIDTH=width,
        COLUMNS=min(power_of_two_above(width), 1024),
    )
    if weight_grads:
        weight_gradient(grad_w2, by_pair, hidden, sizes)
        if b2 is not None:
            bias_gradient(grad_b2, by_pair, sizes, *((pair_weights, dst_src) if weighted_grad is None else ()))
        weight_gradient(grad_w13, grad_projection, sort_rows(by_pair, x, dst_src, top_k), sizes)
        if b13 is not None:
            bias_gradient(grad_b13, grad_projection, sizes)
    rows.multiply(by_pair, grad_projection, w13.mT, scatter=True)
    sum_pairs(grad_x, by_pair, topk_ids, experts)


@triton.jit
def _gate_backward(
    grad_projection: tl.tensor,
    grad_pair_weights: tl.tensor,
    hidden: tl.tensor,
    weighted_grad: tl.tensor,
    grad_hidden: tl.tensor,
    projection: tl.tensor,
    grad: tl.tuple,
    b2: tl.tuple,
    pair_weights: tl.tensor,
    ids: tl.tensor,
    dst_src: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Backward through the routing weight and the gate, for one sorted row.

    `grad_hidden` holds `grad @ w2`. `hidden`, which may be the same memory, gets the activation that w2's gradient
    needs, weighted unless there is a `weighted_grad`. The routing weight's gradient is the dot product of the first
    with the activation, so forward need not keep the experts' outputs, which are the layer's largest tensor.
    """
    row = tl.program_id(0).to(tl.int64)
    pair = tl.load(dst_src + row)
    expert = tl.load(ids + pair)
    known = (expert >= 0) & (expert < EXPERTS)
    weight = load_float(pair_weights + pair, known)
    hidden += row * WIDTH
    grad_hidden += row * WIDTH
    projection += row * 2 * WIDTH
    grad_projection += row * 2 * WIDTH

    products = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns, both = first + tl.arange(0, COLUMNS), 2 * first + tl.arange(0, 2 * COLUMNS)
        inside, both_inside = known & (columns < WIDTH), known & (both < 2 * WIDTH)
        if INTERLEAVED:
            gate, up = load_float(projection + both, both_inside).reshape(COLUMNS, 2).split()
        else:
            gate, up = load_float(projection + columns, inside), load_float(projection + WIDTH + columns, inside)
        unweighted = load_float(grad_hidden + columns, inside)
        activated = gated(gate, up, alpha, limit, up_offset, ACTIVATION)
        products += unweighted * activated
        grad_gate, grad_up = gated_gradients(unweighted * weight, gate, up, alpha, limit, up_offset, ACTIVATION)
        if INTERLEAVED:
            tl.store(grad_projection + both, tl.interleave(grad_gate, grad_up), both_inside)
        else:
            tl.store(grad_projection + columns, grad_gate, inside)
            tl.store(grad_projection + WIDTH + columns, grad_up, inside)
        # Where several threads hold one element, all must have read it before one overwrites it.
        tl.debug_barrier()
        tl.store(hidden + columns, activated * weight if weighted_grad is None else activated, inside)

    if b2 is not None or weighted_grad is not None:
        for first in range(0, HIDDEN, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            inside = known & (columns < HIDDEN)
            grads = load_float(address_2d(grad, pair // TOP_K, columns), inside)
            if b2 is not None:
                products += grads * load_float(address_2d(b2, expert, columns), inside)
            if weighted_grad is not None:
                tl.store(weighted_grad + row * HIDDEN + columns, grads * weight, inside)
    tl.store(grad_pair_weights + pair, tl.sum(products))
