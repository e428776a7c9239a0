"""Packing tokens for the groups of experts that they chose, and summing the rows that come back.

A group is a run of consecutive experts, such as those of one rank. A token gets one row in each group that it chose,
however many of its k experts are there. So no group gets more rows than there are tokens.

A row's route is 2k + 1 floats, which lets weights and ids share one message: the token's weights, its ids within the
group, and its own number. A pair of another group has weight 0 and id -1, and padding has -1 for its token too.

A pair's slot is its row, if it is the token's first pair in that group. Later ones hold `-2 - row`, so that a sum over
the slots that name a row meets each once. A pair with no row holds -1.
"""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, accumulator_dtype, empty
from opweld.fake_impls.experts import check_choices, check_pair_count

MAX_GROUPS = 1024
MAX_TOP_K = 64
# Ids and token numbers must be exact in float32.
MAX_NUMBER = 2**24


def moe_pack(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    groups: int,
    capacity: int | None = None,
    zero_padding: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Copy each token once to each group of experts that it chose: the rows, routes, slots and each group's count."""
    check_packing(Checks("moe_pack", x.device), x, topk_weights, topk_ids, num_experts, groups, capacity)
    tokens, top_k = topk_ids.shape
    row_count = tokens * torch.sym_min(top_k, groups) if capacity is None else groups * capacity
    routes = empty(x, (row_count, 2 * top_k + 1), accumulator_dtype(topk_weights))
    slots = empty(topk_ids, dtype=torch.int32)
    return empty(x, (row_count, x.shape[1])), routes, slots, empty(slots, (groups,))


def moe_pack_backward(grad_routes: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Gradient of moe_pack for the weights, which have this dtype. That for x is a moe_reduce."""
    checks = _check_reduce("moe_pack_backward", grad_routes, slots, None)
    checks.tensor("grad_routes", grad_routes, shape=("rows", 2 * slots.shape[1] + 1))
    checks.dtype("dtype", dtype)
    return empty(slots, dtype=dtype)


def moe_reduce(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum the rows that each token's slots name, with their weights if there are any."""
    _check_reduce("moe_reduce", rows, slots, weights)
    return empty(rows, (slots.shape[0], rows.shape[1]))


def moe_reduce_backward(
    grad: Tensor, slots: Tensor, row_count: int, rows: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gradients of moe_reduce for the rows and, if it had any, for the weights. Only those need the rows."""
    checks = _check_reduce("moe_reduce_backward", grad, slots, weights)
    checks.tensor("grad", grad, shape=(slots.shape[0], "width"))
    checks.tensor("rows", rows, (grad.dtype,), (row_count, grad.shape[1]))
    if weights is not None and rows is None:
        raise checks.refuse("rows", None, "given along with weights")
    return empty(grad, (row_count, grad.shape[1])), absent(grad) if weights is None else empty(weights)


def check_packing(
    checks: Checks,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    groups: int,
    capacity: int | None,
) -> None:
    checks.tensor("x", x, shape=("tokens", "hidden"))
    check_choices(checks, topk_weights, topk_ids, x.shape[0])
    checks.between("the number of experts for each token", topk_ids.shape[1], 1, MAX_TOP_K)
    checks.between("num_experts", num_experts, 1, MAX_NUMBER)
    checks.between("the number of groups", groups, 1, MAX_GROUPS)
    if num_experts % groups:
        raise checks.refuse("num_experts", num_experts, f"a multiple of {groups}, to be shared out evenly")
    if isinstance(x.shape[0], int):
        checks.between("the number of tokens", x.shape[0], 0, MAX_NUMBER)
    if isinstance(capacity, int):
        checks.between("capacity", capacity, 1, MAX_NUMBER)
        check_pair_count(checks, groups * capacity)


def _check_reduce(op: str, rows: Tensor, slots: Tensor, weights: Tensor | None) -> Checks:
    checks = Checks(op, rows.device)
    checks.tensor("rows", rows, shape=("rows", "width"))
    checks.tensor("slots", slots, INDICES, ("tokens", "top k"))
    checks.between("the number of slots for each token", slots.shape[1], 1, MAX_TOP_K)
    checks.tensor("weights", weights, shape=slots.shape)
    check_pair_count(checks, slots.numel())
    return checks
