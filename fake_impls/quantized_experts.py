"""Experts with quantised weights. Each weight is the `data` of a `QuantizedWeight` that stacks the experts."""

from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, empty
from opweld.fake_impls.experts import MAX_EXPERTS, check_choices, check_pair_count, checked_pairs
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.quantized import check_weight


def quantized_group_gemm(
    x: Tensor, weight: Tensor, layout: str, outputs: int, sizes: Tensor, bias: Tensor | None = None
) -> Tensor:
    """group_gemm with quantised weights."""
    checks = Checks("quantized_group_gemm", x.device)
    checks.tensor("x", x, shape=("rows", "inputs"))
    experts = _check_experts(checks, "weight", weight, layout, outputs, x.shape[1], "experts")
    checks.tensor("sizes", sizes, INDICES, (experts,))
    checks.tensor("bias", bias, shape=(experts, outputs))
    check_pair_count(checks, x.shape[0])
    return empty(x, (x.shape[0], outputs))


def quantized_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_layout: str,
    w2_layout: str,
    width: int,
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
    max_pairs: int | None = None,
) -> Tensor:
    """fused_moe with quantised experts, plus an optional residual. `max_pairs` is as in `fused_moe_forward`."""
    checks = Checks("quantized_moe", x.device)
    checks.tensor("x", x, shape=("tokens", "hidden"))
    tokens, hidden = x.shape
    experts = _check_experts(checks, "w2", w2, w2_layout, hidden, width, "experts")
    _check_experts(checks, "w13", w13, w13_layout, 2 * width, hidden, experts)
    check_choices(checks, topk_weights, topk_ids, tokens)
    checked_pairs(checks, topk_ids, max_pairs)
    checks.tensor("b13", b13, shape=(experts, 2 * width))
    checks.tensor("b2", b2, shape=(experts, hidden))
    checks.tensor("residual", residual, (x.dtype,), x.shape)
    check_activation(checks, activation, alpha, limit)
    return empty(x)


def _check_experts(
    checks: Checks, name: str, weight: Tensor, layout: str, outputs: int, inputs: int, experts: int | str
) -> int:
    check_weight(checks, name, weight, layout, outputs, inputs, (experts,))
    checks.between("the number of experts", weight.shape[0], 1, MAX_EXPERTS)
    return weight.shape[0]
