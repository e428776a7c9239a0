"""Mixture of experts. T tokens of width H choose k of E experts of width I; a pair is one token with one choice."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, accumulator_dtype, empty
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.norm import check_input_norm

SCORES = ("softmax", "sigmoid", "sqrt_softplus", "chosen_softmax")
GROUP_SCORES = ("max", "top2_sum")
MAX_EXPERTS = 4096
MAX_GROUPS = 64
# Pair numbers are int32, with room for a tile's overhang.
MAX_PAIRS = 2**30


def moe_route(
    logits: Tensor,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "max",
    group_fill: float | None = None,
    scale: float = 1.0,
    eps: float = 0.0,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The router of a mixture of experts: each token's `top_k` experts and their weights, from its logits.

    Args:
        logits: [T, E], for up to 4,096 experts.
        score: "softmax", "sigmoid" or "sqrt_softplus"; or "chosen_softmax", which chooses by the logits and takes the
            softmax of the chosen ones.
        renormalize, eps, scale: The weights become `scale * w / (w.sum() + eps)`, or else `scale * w`.
        bias: [E]. It is added to the scores for the choice, but not to the weights.
        groups, top_groups, group_score: Chooses within the best of up to 64 groups of experts, rated by "max" or
            "top2_sum".
        group_fill: The score of the experts in the other groups; `-inf` by default.
        ids: [T, top_k]: experts that were chosen some other way, to be weighted only.

    Returns:
        `(weights, ids)`, float32 and int32 [T, top_k], best first. Ties go to the lower id.
    """
    checks = _check_logits("moe_route", logits, score)
    tokens, experts = logits.shape
    checks.between("top_k", top_k, 1, experts)
    checks.tensor("bias", bias, shape=(experts,))
    checks.tensor("ids", ids, INDICES, (tokens, top_k))
    checks.between("groups", groups, 1, MAX_GROUPS)
    checks.between("top_groups", top_groups, 1, groups)
    checks.choice("group_score", group_score, GROUP_SCORES)
    if experts % groups:
        raise checks.refuse("groups", groups, f"a divisor of the {experts} experts")
    if group_score == "top2_sum" and experts == groups:
        raise checks.refuse("groups", groups, "small enough to leave two experts in each, for 'top2_sum'")
    return empty(logits, (tokens, top_k), accumulator_dtype(logits)), empty(logits, (tokens, top_k), torch.int32)


def moe_route_backward(
    grad_weights: Tensor, logits: Tensor, ids: Tensor, score: str, renormalize: bool, scale: float, eps: float
) -> Tensor:
    """Gradient of moe_route for the logits."""
    checks = _check_logits("moe_route_backward", logits, score)
    checks.tensor("ids", ids, INDICES, (logits.shape[0], "top k"))
    checks.between("top_k", ids.shape[1], 1, logits.shape[1])
    checks.tensor("grad_weights", grad_weights, shape=ids.shape)
    return empty(logits)


def moe_sort(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the token-expert pairs stably by expert, for `group_gemm`.

    Args:
        topk_ids: [T, k]. A pair is one token with one of its choices, and has the number `token * k + choice`. There
            may be 2^30. Those whose id names no expert come last.
        num_experts: E, up to 4,096.

    Returns:
        `(dst_src, src_dst, sizes)`, all int32: the pair at each sorted row and the row of each pair, both [T * k], and
        each expert's count, [E].
    """
    checks = Checks("moe_sort", topk_ids.device)
    checks.tensor("topk_ids", topk_ids, INDICES, ("tokens", "top k"))
    checks.between("num_experts", num_experts, 1, MAX_EXPERTS)
    check_pair_count(checks, topk_ids.numel())
    dst_src = empty(topk_ids, (topk_ids.numel(),), torch.int32)
    return dst_src, empty(dst_src), empty(dst_src, (num_experts,))


def group_gemm(x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply each expert's run of rows of x by its `weight[e].T`, and add its bias."""
    _check_group_gemm("group_gemm", x, weight, sizes, bias)
    return empty(x, (x.shape[0], weight.shape[1]))


def group_gemm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None, weight_grads: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of group_gemm for x and, if `weight_grads`, for the weight and the bias."""
    checks = _check_group_gemm("group_gemm_backward", x, weight, sizes, bias)
    checks.tensor("grad", grad, (x.dtype,), (x.shape[0], weight.shape[1]))
    return empty(x), _parameter_grad(x, weight, weight_grads), _parameter_grad(x, bias, weight_grads)


def moe_combine(
    rows: Tensor,
    topk_weights: Tensor,
    src_dst: Tensor | None = None,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Sum each token's expert outputs with its routing weights, then multiply by `scale` and add `residual`.

    Args:
        rows: [T * k, H]: the output for each token-expert pair.
        topk_weights: [T, k].
        src_dst: [T * k]: the row of each pair, from `moe_sort`. By default pair `token * k + choice` has that row.
        mask: Boolean [T, k]. Pairs where it is True are left out.
        residual: [T, H], which is also the result's shape.
    """
    checks = _check_combine("moe_combine", rows, topk_weights, src_dst, mask)
    shape = (topk_weights.shape[0], rows.shape[1])
    checks.tensor("residual", residual, shape=shape)
    return empty(rows, shape)


def moe_combine_backward(
    grad: Tensor, rows: Tensor, topk_weights: Tensor, src_dst: Tensor | None, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Gradients of moe_combine for the rows and the weights."""
    checks = _check_combine("moe_combine_backward", rows, topk_weights, src_dst, mask)
    checks.tensor("grad", grad, shape=(topk_weights.shape[0], rows.shape[1]))
    return empty(rows), empty(topk_weights)


def fused_moe_forward(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    keep_projection: bool = True,
    max_pairs: int | None = None,
) -> tuple[Tensor, Tensor]:
    """fused_moe's output and, if `keep_projection`, the sorted pairs' first projection, which backward needs.

    `max_pairs` promises that no more of the ids name an expert. The projection and all scratch then have so many rows.
    """
    checks = _check_experts("fused_moe", x, w13, w2, topk_weights, topk_ids, b13, b2, activation, alpha, limit)
    rows = checked_pairs(checks, topk_ids, max_pairs)
    return empty(x), empty(x, (rows, w13.shape[1])) if keep_projection else absent(x)


def fused_moe_step(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """`fused_moe(rms_norm(x)) + residual` for a decode step. The norm and the residual are optional.

    It takes any number of tokens, but `fused_moe` is the one for a prompt. The weights are dense, and the arguments
    that are not listed here are those of `fused_moe`. It has no gradients.

    Args:
        x, residual: [T, H], as is the result.
        norm_weight, eps, weight_offset: Given `eps`, x is RMS-normalised first, with the gain
            `weight_offset + norm_weight`.
    """
    checks = _check_experts("fused_moe_step", x, w13, w2, topk_weights, topk_ids, b13, b2, activation, alpha, limit)
    checks.tensor("residual", residual, (x.dtype,), x.shape)
    check_input_norm(checks, x, norm_weight, eps)
    return empty(x)


def fused_moe_backward(
    grad: Tensor,
    projection: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    activation: str,
    alpha: float,
    limit: float | None,
    up_offset: float,
    interleaved: bool,
    weight_grads: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gradients of fused_moe for x, the routing weights and, if `weight_grads`, for w13, w2, b13 and b2."""
    checks = _check_experts("fused_moe_backward", x, w13, w2, topk_weights, topk_ids, b13, b2, activation, alpha, limit)
    checks.tensor("grad", grad, (x.dtype,), x.shape)
    checks.tensor("projection", projection, (x.dtype,), ("pairs", w13.shape[1]))
    checks.between("the projection's rows", projection.shape[0], 0, topk_ids.numel())
    grad_w13, grad_w2, grad_b13, grad_b2 = (_parameter_grad(x, each, weight_grads) for each in (w13, w2, b13, b2))
    return empty(x), empty(topk_weights), grad_w13, grad_w2, grad_b13, grad_b2


def is_transposed(weight: Tensor) -> bool:
    """Whether an [E, N, K] weight is a view of one stored as [E, K, N]."""
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def _parameter_grad(x: Tensor, parameter: Tensor | None, wanted: bool) -> Tensor:
    if parameter is None or not wanted:
        return absent(x)
    if parameter.dim() == 3 and is_transposed(parameter):
        # In any other layout, autograd would transpose gigabytes to accumulate it.
        _, outputs, inputs = parameter.shape
        return torch.empty_strided(parameter.shape, (outputs * inputs, 1, outputs), dtype=x.dtype, device=x.device)
    return empty(parameter)


def checked_pairs(checks: Checks, topk_ids: Tensor, max_pairs: int | None) -> int:
    """The number of pairs that get a row."""
    if max_pairs is None:
        return topk_ids.numel()
    checks.between("max_pairs", max_pairs, 0, topk_ids.numel())
    return max_pairs


def check_choices(checks: Checks, topk_weights: Tensor, topk_ids: Tensor, tokens: int) -> None:
    checks.tensor("topk_ids", topk_ids, INDICES, (tokens, "top k"))
    checks.tensor("topk_weights", topk_weights, shape=topk_ids.shape)
    check_pair_count(checks, topk_ids.numel())


def check_pair_count(checks: Checks, pairs: int) -> None:
    if isinstance(pairs, int):
        checks.between("the number of token-expert pairs", pairs, 0, MAX_PAIRS)


def _check_logits(op: str, logits: Tensor, score: str) -> Checks:
    checks = Checks(op, logits.device)
    checks.tensor("logits", logits, shape=("tokens", "experts"))
    checks.between("the number of experts", logits.shape[1], 1, MAX_EXPERTS)
    checks.choice("score", score, SCORES)
    return checks


def _check_group_gemm(op: str, x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, shape=("rows", "inputs"))
    checks.tensor("weight", weight, (x.dtype,), ("experts", "outputs", x.shape[1]))
    checks.between("the number of experts", weight.shape[0], 1, MAX_EXPERTS)
    checks.tensor("sizes", sizes, INDICES, weight.shape[:1])
    checks.tensor("bias", bias, shape=weight.shape[:2])
    check_pair_count(checks, x.shape[0])
    return checks


def _check_combine(op: str, rows: Tensor, topk_weights: Tensor, src_dst: Tensor | None, mask: Tensor | None) -> Checks:
    checks = Checks(op, rows.device)
    checks.tensor("topk_weights", topk_weights, shape=("tokens", "top k"))
    checks.tensor("rows", rows, shape=(topk_weights.numel(), "width"))
    checks.tensor("src_dst", src_dst, INDICES, rows.shape[:1])
    checks.tensor("mask", mask, (torch.bool,), topk_weights.shape)
    check_pair_count(checks, rows.shape[0])
    return checks


def _check_experts(
    op: str,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    activation: str,
    alpha: float,
    limit: float | None,
) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, shape=("tokens", "hidden"))
    tokens, hidden = x.shape
    checks.tensor("w2", w2, (x.dtype,), ("experts", hidden, "expert width"))
    experts, _, width = w2.shape
    checks.tensor("w13", w13, (x.dtype,), (experts, 2 * width, hidden))
    checks.between("the number of experts", experts, 1, MAX_EXPERTS)
    check_choices(checks, topk_weights, topk_ids, tokens)
    checks.tensor("b13", b13, shape=(experts, 2 * width))
    checks.tensor("b2", b2, shape=(experts, hidden))
    check_activation(checks, activation, alpha, limit)
    return checks
