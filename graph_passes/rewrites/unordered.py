"""Whether a program can tell in what order a top-k gives each query's results. Mostly it only marks them in a mask."""

import heapq
from collections.abc import Sequence

from torch.fx import Node

from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.patterns import consumers
from opweld.graph_passes.matching.values import Size, axis, has_shape, is_tensor, rank, same, same_sizes, shape
from opweld.graph_passes.matching.views import reshape_operand

_POINTWISE = frozenset(
    {"cast", "contiguous", "clone", "add", "sub", "mul", "floordiv", "clamp", "clamp_min", "clamp_max", "where"}
    | {"masked_fill", "eq", "ne", "ge", "gt", "le", "lt", "and", "or", "invert", "logical_and", "logical_not"}
)
_SHAPED_LIKE = ("ones_like", "zeros_like", "empty_like")


def is_order_unseen(results: Sequence[Node], effects: Effects) -> bool:
    """`results` are [B, S, k], and would be permuted alike along their last axis.

    That permutes each tensor that follows along its third axis, or within each query's part of a flattened [B, S * n].
    `orders` names the permutation by the node at which it arose.
    """
    orders, rows = dict.fromkeys(results, results[0]), shape(results[0])[:2]
    pending = sorted({user for result in results for user in consumers(result)})
    while pending:
        if (node := heapq.heappop(pending)) in orders:
            continue
        if not (call := parse(node)) or not is_tensor(node):
            return False
        if call.name in _SHAPED_LIKE or _marks(call, orders):
            continue
        if effects.writers(node) or not (order := _order_after(call, orders, rows)):
            return False
        orders[node] = order
        for user in consumers(node):
            heapq.heappush(pending, user)
    return True


def _marks(call: Call, orders: dict[Node, Node]) -> bool:
    """Whether it scatters one number."""
    if call.name != "scatter" or call.input in orders or is_tensor(call["value"]):
        return False
    return rank(call.node) == 3 and axis(call["dim"], 3) == 2


def _order_after(call: Call, orders: dict[Node, Node], rows: Sequence[Size]) -> Node | None:
    node, operands = call.node, list(filter(is_tensor, call.node.all_input_nodes))
    has_rows = rank(node) == 3 and same_sizes(shape(node)[:2], rows)
    if operand := reshape_operand(node):
        if has_shape(node, *shape(operand), 1):
            return orders[operand] if rank(operand) == 3 else None
        return node if has_rows or (rank(node) == 2 and same(shape(node)[0], rows[0])) else None
    if call.name == "pad":
        return node if has_rows and call["mode"] == "constant" else None
    if call.name == "cat":
        return node if has_rows and axis(call["dim"], 3) == 2 else None
    if call.name == "searchsorted":
        return orders.get(call.input) if sum(operand in orders for operand in operands) == 1 else None
    if call.name not in _POINTWISE:
        return None
    permuted = min(2, rank(node) - 1) - rank(node)
    for operand in operands:
        if operand in orders:
            if rank(operand) != rank(node) or not same_sizes(shape(operand)[:3], shape(node)[:3]):
                return None
        elif rank(operand) >= -permuted and not same(shape(operand)[permuted], 1):
            return None
    found = {orders[operand] for operand in operands if operand in orders}
    return found.pop() if len(found) == 1 else None
