"""The trip of tokens to the ranks that hold their experts, and of the results back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from opweld.custom_ops.moe.dispatch.ops import moe_pack, moe_reduce
from opweld.distributed.agreement import (
    Terms,
    agreed_counts,
    announce_refusal,
    gather_headers,
    gradient_bits,
    once_agreed,
)
from opweld.distributed.collective_internals import all_to_all, group_named, name_of
from opweld.fake_impls.checks import FLOATS, Checks


class Arrivals(NamedTuple):
    """The tokens that chose this rank's experts, by source rank and then in their own order."""

    rows: Tensor
    weights: Tensor
    ids: Tensor
    """Among this rank's experts. -1 stands for another rank's, and fills the rows of padding."""
    tokens: Tensor
    """Each row's number on its own rank, as a float."""
    pairs: int | None
    """How many of the ids are not -1. With a capacity, the host does not know."""


class WayBack(NamedTuple):
    slots: Tensor
    sent: Sequence[int]
    received: Sequence[int]
    group_name: str

    def sum(self, rows: Tensor) -> Tensor:
        """Return a row for each arrival to its rank, and sum those of each token there."""
        return moe_reduce(all_to_all(rows, self.received, self.sent, self.group_name), self.slots)


def send(
    op: str,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    capacity: int | None,
    ranks: int,
    group_name: str,
    expert_width: int = 0,
    parameters: Sequence[Tensor | None] = (),
) -> tuple[Arrivals, WayBack]:
    rows, routes, slots, counts = moe_pack(x, topk_weights, topk_ids, num_experts, ranks, capacity, False)
    top_k, gradients = topk_ids.shape[1], gradient_bits(x, topk_weights, *parameters)
    dtypes = FLOATS.index(x.dtype), FLOATS.index(routes.dtype)
    terms = Terms(x.shape[1], top_k, num_experts, expert_width, capacity or 0, *dtypes, gradients)
    pair_counts = _count_pairs(topk_ids, num_experts, ranks) if capacity is None else None
    headers, pairs = gather_headers(terms, counts, group_name, pair_counts), None
    if capacity is None:
        (table, pair_table), rank = agreed_counts(op, headers), group_named(group_name).rank()
        sent, received, pairs = table[rank], [row[rank] for row in table], sum(row[rank] for row in pair_table)
        rows, routes = rows[: sum(sent)], routes[: sum(sent)]
    else:
        sent = received = [capacity] * ranks
        routes = once_agreed(routes, headers, op)
    # The routes go first, since they wait for the check, and compilers keep collectives in their order.
    routes, rows = all_to_all(routes, sent, received, group_name), all_to_all(rows, sent, received, group_name)
    fixed = routes.detach()
    arrivals = Arrivals(rows, routes[:, :top_k], fixed[:, top_k:-1].int(), fixed[:, -1], pairs)
    return arrivals, WayBack(slots, sent, received, group_name)


def _count_pairs(topk_ids: Tensor, num_experts: int, ranks: int) -> Tensor:
    """For each rank. Ids that name no expert fall into a bin at either end. `bincount` would wait for the device."""
    bins = (topk_ids.flatten() // (num_experts // ranks)).clamp(-1, ranks).long() + 1
    counts = bins.new_zeros(ranks + 2, dtype=torch.int32)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[1:-1]


def checked_group(op: str, group: Any, device: torch.device, check: Callable[[Checks, int], None]) -> tuple[int, str]:
    """The group's size and name, once `check(checks, size)` has passed. If it raises, so do the other ranks."""
    if not dist.is_available():
        raise RuntimeError(f"opweld.{op}: this build of torch has no torch.distributed")
    if not dist.is_initialized():
        raise RuntimeError(f"opweld.{op}: there is no process group; call torch.distributed.init_process_group first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        needed = "None or a ProcessGroup that this rank is in, such as a mesh's get_group()"
        raise TypeError(f"opweld.{op}: group is {group!r}, but must be {needed}")
    ranks, group_name = dist.get_world_size(group), name_of(group)
    try:
        check(Checks(op, device), ranks)
    except (TypeError, ValueError):
        if not torch.compiler.is_compiling():
            announce_refusal(device, group_name)
        raise
    return ranks, group_name
