"""Follows the ids of experts through lookups, casts, sorts and clamps."""

from typing import Any

import torch
from torch.fx import Node

from opweld.fake_impls.checks import INDICES
from opweld.graph_passes.matching.calls import Call, opweld_op
from opweld.graph_passes.matching.effects import Effects, named_arguments
from opweld.graph_passes.matching.patterns import (
    counts_from_zero,
    find,
    find_output,
    number,
    source,
)
from opweld.graph_passes.matching.values import (
    Size,
    axis,
    dtype,
    has_shape,
    hint,
    is_tensor,
    rank,
    same,
    shape,
    value,
)
from opweld.graph_passes.matching.views import unreshaped


def find_lookup(node: Any) -> tuple[Node, Node] | None:
    """`table` and `index`, if `node` is `table[index]` with a vector of integers."""
    call = find(node, "getitem", "index_select")
    if not call or not is_tensor(call.input) or not is_tensor(index := call["index"]):
        return None
    by_row = call.name == "getitem" or axis(call["dim"], rank(call.input)) == 0
    return (call.input, index) if by_row and rank(index) == 1 and dtype(index) in INDICES else None


def uncast(node: Any) -> Any:
    """Looks through casts of integers that keep any plausible count or id exact."""
    while (cast := find(node, "cast")) and dtype(cast.node) in (*INDICES, torch.float32):
        if dtype(cast.input) not in INDICES or value(cast.input).device != value(cast.node).device:
            break
        node = cast.input
    return source(node)


def sorted_by_call(sort: Call) -> Node | None:
    return uncast(sort.input) if rank(sort.input) == 1 and sort["descending"] is False else None


def sorted_by(order: Any) -> Node | None:
    """`ids`, if `order` is `argsort(ids)`."""
    sort = find_output(order, 1, "sort") or find(order, "argsort")
    return sorted_by_call(sort) if sort else None


def inverted(node: Any) -> Node | None:
    """`order`, if `node` is the inverse of that permutation."""
    put = find(node, "index_put")
    if not put:
        return sorted_by(node)
    counts_up = counts_from_zero(put["values"]) and has_shape(put["values"], *shape(put.node))
    return put["indices"][0] if counts_up and len(put["indices"]) == 1 else None


def origin(ids: Node) -> Node:
    """The ids as the router made them, before any reshape or cast."""
    while (earlier := uncast(unreshaped(ids))) is not ids:
        ids = earlier
    return ids


def _are_in_range(ids: Node, experts: Size) -> bool:
    item = find(ids, "getitem")
    chooser = item.input if item and item["index"] == 1 else None
    if not isinstance(chooser, Node):
        return False
    if opweld_op(chooser) == "moe_route":
        route = named_arguments(chooser)
        return route.get("ids") is None and same(value(route["logits"]).shape[-1], experts)
    topk = find(chooser, "topk")
    return topk is not None and topk["dim"] in (-1, rank(ids) - 1) and same(shape(topk.input)[-1], experts)


def may_stray(ids: Node, experts: Size, effects: Effects) -> bool:
    """Whether an id may be outside `range(experts)`. The op skips such ids, where indexing wraps round or fails."""
    return not _are_in_range(ids, experts) or bool(effects.writers(ids))


def batched_ids(ids: Node, experts: Size, effects: Effects) -> tuple[Node, bool]:
    """The ids, less a clamp that does nothing, and whether they may stray."""
    clamp = find(ids, "clamp")
    is_clamped = clamp and (number(clamp["min"]), number(clamp["max"])) == (0, hint(experts) - 1)
    if not clamp or not is_clamped or effects.writers(ids) - {ids}:
        return ids, may_stray(ids, experts, effects)
    unclamped = origin(clamp.input)
    is_idle = _are_in_range(unclamped, experts) and effects.writers(unclamped) <= {ids}
    return unclamped if is_idle else ids, False
