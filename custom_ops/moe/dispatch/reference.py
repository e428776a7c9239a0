"""Packing and reducing in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype


def moe_pack(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    groups: int,
    capacity: int | None = None,
    zero_padding: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    routes, slots, counts = plan(topk_weights, topk_ids, num_experts, groups, capacity)
    return scatter(x[:, None], slots, x.new_zeros(routes.shape[0] + 1, x.shape[1])), routes, slots, counts


def plan(
    topk_weights: Tensor, topk_ids: Tensor, num_experts: int, groups: int, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The routes, the slots and the counts."""
    (tokens, top_k), size, device = topk_ids.shape, num_experts // groups, topk_ids.device
    known = (topk_ids >= 0) & (topk_ids < num_experts)
    chosen = (topk_ids.long() // size).where(known, groups)
    marks = (chosen[:, :, None] == torch.arange(groups, device=device)).any(1).int()
    counts, earlier = marks.sum(0), marks.cumsum(0) - marks
    if capacity is None:
        row_count, places = tokens * min(top_k, groups), counts.cumsum(0) - counts + earlier
    else:
        row_count, starts = groups * capacity, torch.arange(groups, device=device) * capacity
        places = (starts + earlier).where(earlier < capacity, -1)
    own = places.gather(1, chosen.clamp(max=groups - 1)).where(known, -1)
    together = chosen[:, :, None] == chosen[:, None, :]
    slots = own.where(~together.tril(-1).any(2), -2 - own).int()

    weights = topk_weights.to(accumulator_dtype(topk_weights))
    numbers = torch.arange(tokens, device=device)[:, None, None].expand(-1, top_k, 1)
    fields = (weights[:, None].where(together, 0), (topk_ids % size)[:, None].where(together, -1), numbers)
    padding = F.pad(weights.new_zeros(row_count + 1, top_k), (0, top_k + 1), value=-1)
    return scatter(torch.cat([field.to(weights.dtype) for field in fields], 2), slots, padding), slots, counts.int()


def scatter(values: Tensor, slots: Tensor, padding: Tensor) -> Tensor:
    """`padding` with the values of [tokens, k or 1, width] at their slots. It has a spare row for those with none."""
    return padding.index_put((slots.where(slots >= 0, padding.shape[0] - 1),), values)[:-1]


def moe_pack_backward(grad_routes: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    rows, spare = slots.maximum(-2 - slots).long(), grad_routes.shape[0]
    return F.pad(grad_routes, (0, 0, 0, 1)).gather(0, rows.where((rows >= 0) & (rows < spare), spare)).to(dtype)


def moe_reduce(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    kept = (slots >= 0) & (slots < rows.shape[0])
    readable = rows if rows.shape[0] else F.pad(rows, (0, 0, 0, 1))
    terms = readable[slots.where(kept, 0)].to(accumulator_dtype(rows)).where(kept[..., None], 0)
    return (terms if weights is None else terms * weights.where(kept, 0)[..., None]).sum(1).to(rows.dtype)


def moe_reduce_backward(
    grad: Tensor, slots: Tensor, row_count: int, rows: Tensor | None, weights: Tensor | None
) -> tuple[Tensor | None, ...]:
    rows = grad.new_zeros(row_count, grad.shape[1]) if rows is None else rows
    return reference_gradients(lambda rows, weights: moe_reduce(rows, slots, weights), (rows, weights), (grad,))
