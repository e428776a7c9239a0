"""fused_moe as a sequence of launches."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, norm_argument, normed_apart
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.combine import sum_pairs
from opweld.custom_ops.moe.experts.few_tokens import run_unsorted
from opweld.custom_ops.moe.experts.gate_backward import through_gate
from opweld.custom_ops.moe.experts.grouped_gemm import SortedRows
from opweld.custom_ops.moe.experts.layer import Experts, Gate, split_arguments
from opweld.custom_ops.moe.experts.sort import sort_rows
from opweld.custom_ops.moe.experts.weight_grad import bias_gradient
from opweld.fake_impls.checks import empty


def fused_moe_forward(
    outputs: tuple[Tensor, Tensor], x: Tensor, *rest: Any, products: type[SortedRows] = SortedRows
) -> None:
    (out, projection), (layer, gate, (keep_projection, max_pairs)) = outputs, split_arguments(rest)
    _forward(out, x, layer, gate, None, NO_NORM, projection if keep_projection else None, products, max_pairs)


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
    max_pairs: int | None = None,
) -> None:
    w13, w2, topk_weights, topk_ids, b13, b2 = layer
    (experts, hidden_size, width), top_k, pairs = w2.shape, topk_ids.shape[1], topk_ids.numel()
    if projection is None and products is SortedRows and config.runs_unsorted(pairs, top_k, experts):
        run_unsorted(out, x, layer, gate, norm, residual)
        return
    x = normed_apart(x, norm)
    rows = products.of(topk_ids, experts, cover_leftovers=projection is not None, max_pairs=max_pairs)
    hidden, results = empty(x, (rows.M, width)), empty(x, (rows.M, hidden_size))
    rows.multiply(hidden, x, w13, b13, top_k=top_k, gate=gate, projection=projection)
    rows.multiply(results, hidden, w2, b2, scatter=rows.scatters)
    sum_pairs(out, results, topk_ids, experts, topk_weights, residual, rows.src_dst)


def fused_moe_backward(
    outputs: tuple[Tensor, ...],
    grad: Tensor,
    projection: Tensor,
    x: Tensor,
    *rest: Any,
    products: type[SortedRows] = SortedRows,
) -> None:
    grad_x, grad_topk_weights, grad_w13, grad_w2, grad_b13, grad_b2 = outputs
    layer, gate, (weight_grads,) = split_arguments(rest)
    w13, w2, topk_weights, topk_ids, b13, b2 = layer = layer._replace(topk_weights=layer.topk_weights.contiguous())
    rows = products.of(topk_ids, len(w2), max_pairs=len(projection))
    sorted_token_ids, sizes = rows.sorted_token_ids, rows.sizes
    assert sorted_token_ids is not None
    if not rows.scatters:  # The pairs without a row get no program.
        grad_topk_weights.zero_()

    # The weights' gradients read each row many times, which pays for sorted copies. They take turns in one buffer.
    by_pair, grad_projection = empty(x, (rows.M, x.shape[1])), empty(projection)
    hidden = through_gate(
        grad_projection, grad_topk_weights, by_pair, rows, grad, projection, layer, gate, weight_grads
    )
    if weight_grads:
        rows.weight_gradient(grad_w2, by_pair, hidden)
        if b2 is not None:
            weighting = () if x.dtype == torch.float16 else (topk_weights, sorted_token_ids)
            bias_gradient(grad_b2, by_pair, sizes, *weighting)
        rows.weight_gradient(grad_w13, grad_projection, sort_rows(by_pair, x, sorted_token_ids, topk_ids.shape[1]))
        if b13 is not None:
            bias_gradient(grad_b13, grad_projection, sizes)
    rows.multiply(by_pair, grad_projection, w13.mT, scatter=rows.scatters)
    sum_pairs(grad_x, by_pair, topk_ids, len(w2), src_dst=rows.src_dst)
