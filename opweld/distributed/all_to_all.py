"""`dispatch` and `combine`, for experts that the caller computes."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.moe.dispatch.ops import moe_pack, moe_reduce
from opweld.custom_ops.runtime.registration import composite
from opweld.distributed.agreement import Terms, gather_headers, gradient_bits, once_agreed
from opweld.distributed.collective_internals import size_of
from opweld.distributed.exchange import WayBack, checked_group, send
from opweld.distributed.own_rank import own_rank
from opweld.fake_impls.checks import FLOATS, Checks
from opweld.fake_impls.dispatch import MAX_GROUPS, check_packing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Dispatched(NamedTuple):
    """What a rank's L experts got from W ranks. An expert's rows are in the order of source rank, then token.

    Attributes:
        counts: int32 [L]: how many rows each expert got.
        rows: [L, W * capacity, H]. Those past the count are zeros, or undefined where grad mode is off.
        metadata: int32 [L, W * capacity, 5]: for each row up to the count, the expert's id, the source rank, the token
            there, which of its k choices, and 0.
        weights, expert_slots, rank_slots: For `combine` alone.
    """

    counts: Tensor
    rows: Tensor
    metadata: Tensor
    weights: Tensor
    expert_slots: Tensor
    rank_slots: Tensor


def dispatch(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    capacity: int,
    group: "ProcessGroup | None" = None,
) -> Dispatched:
    """Give each expert a copy of every token, from any rank, that chose it. `combine` takes the results back.

    Every rank must make the call. It has gradients and fixed shapes.

    Args:
        x: [T, H]: this rank's tokens, up to 2^24.
        topk_weights, topk_ids: [T, k], for k up to 64, with global ids. A token that names an expert twice has one row
            there, which gets both weights.
        num_experts: Over all ranks. Rank r holds the r-th share of them, of up to 1,024.
        capacity: The most tokens that one rank sends to one rank. The most tokens that any rank holds always suffice.
        group: Of up to 1,024 ranks; by default all.
    """

    def check(checks: Checks, ranks: int) -> None:
        if capacity is None:
            raise checks.refuse("capacity", None, "a number, such as the most tokens that a rank holds")
        check_packing(checks, x, topk_weights, topk_ids, num_experts, ranks, capacity)
        checks.between("the number of experts on a rank", num_experts // ranks, 1, MAX_GROUPS)

    _, group_name = checked_group("distributed.dispatch", group, x.device, check)
    return Dispatched(*torch.ops.opweld.dispatch(x, topk_weights, topk_ids, num_experts, capacity, group_name))


def combine(rows: Tensor, dispatched: Dispatched, group: "ProcessGroup | None" = None) -> Tensor:
    """Send the experts' results back, and sum each token's with its routing weights.

    Every rank must make the call. It has gradients and fixed shapes.

    Args:
        rows: Laid out like `dispatched.rows`, with any width. Those past the counts are ignored.
        dispatched, group: What `dispatch` returned, and its group.

    Returns:
        [T, width], for this rank's tokens.
    """

    def check(checks: Checks, ranks: int) -> None:
        checks.tensor("rows", rows, shape=(*dispatched.rows.shape[:2], "width"))

    _, group_name = checked_group("distributed.combine", group, dispatched.rows.device, check)
    return torch.ops.opweld.combine(
        rows, dispatched.weights, dispatched.expert_slots, dispatched.rank_slots, group_name
    )


def _dispatch(
    x: Tensor, topk_weights: Tensor, topk_ids: Tensor, num_experts: int, capacity: int, group_name: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A token crosses to a rank once, and is copied to its experts there."""
    ranks, top_k = size_of(group_name), topk_ids.shape[-1]
    arrivals, way_back = send(
        "distributed.dispatch", x, topk_weights, topk_ids, num_experts, capacity, ranks, group_name
    )
    experts, room = num_experts // ranks, ranks * capacity
    # The product for an expert's weight gradient may well run over its padding.
    zero_padding = torch.is_grad_enabled()
    rows, routes, slots, counts = moe_pack(
        arrivals.rows, arrivals.weights.detach(), arrivals.ids, experts, experts, room, zero_padding
    )
    routes = routes.detach().view(experts, room, -1)
    arrival = routes[..., -1].long()
    ids = own_rank(counts, group_name) * experts + torch.arange(experts, device=x.device)[:, None]
    fields = (
        ids,
        arrival // capacity,
        arrivals.tokens[arrival],
        routes[..., top_k:-1].argmax(-1),
        counts.new_zeros(()),
    )
    metadata = torch.stack([field.int() for field in torch.broadcast_tensors(*fields)], -1)
    # A token that names an expert twice has one row there, which takes both weights.
    same_expert = arrivals.ids[:, :, None] == arrivals.ids[:, None, :]
    weights = arrivals.weights[:, None].where(same_expert, 0).sum(-1)
    return counts, rows.view(experts, room, x.shape[1]), metadata, weights, slots, way_back.slots


def _combine(rows: Tensor, weights: Tensor, expert_slots: Tensor, rank_slots: Tensor, group_name: str) -> Tensor:
    """A token's results are summed on each rank first, so that one row crosses back."""
    op, ranks = "distributed.combine", size_of(group_name)
    Checks(op, rows.device).tensor("rows", rows, shape=("experts", expert_slots.shape[0], "width"))
    (experts, room, width), dtypes = rows.shape, (FLOATS.index(rows.dtype), FLOATS.index(weights.dtype))
    terms = Terms(width, weights.shape[1], ranks * experts, 0, room // ranks, *dtypes, gradient_bits(rows, weights))
    expert_slots = once_agreed(expert_slots, gather_headers(terms, expert_slots.new_zeros(ranks), group_name), op)
    runs = [room // ranks] * ranks
    return WayBack(rank_slots, runs, runs, group_name).sum(moe_reduce(rows.flatten(0, 1), expert_slots, weights))


composite(_dispatch, "dispatch")
composite(_combine, "combine")
