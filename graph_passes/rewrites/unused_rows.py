"""Where a program keeps only some rows, such as a prompt's last token, the layers before that compute only those.

After the last attention every step works on each token alone, so the selection can move up to there.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of, opweld_op, parse
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.layouts import observes_layout
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import along_last_axis, consumers, is_identity
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import (
    Size,
    dtype,
    elements,
    hint,
    is_float,
    is_tensor,
    rank,
    same,
    same_sizes,
    scalar,
    shape,
    tensor,
    value,
)
from opweld.graph_passes.matching.views import reshape_operand

_POINTWISE = frozenset(
    {"add", "sub", "mul", "div", "pow", "neg", "square", "sqrt", "rsqrt", "reciprocal", "exp", "tanh", "erf", "clamp"}
    | {"sigmoid", "relu", "silu", "gelu"}
)
_REDUCTIONS = frozenset({"sum", "mean", "var", "amax"})
# Calls that work on each row alone, with their parameters that have rows.
_PRODUCTS = {
    "linear": ("input",),
    "addmm": ("input", "mat1"),
    "fused_linear": ("x", "residual", "gate"),
    "fused_gate_up": ("x",),
    "fused_moe": ("x", "topk_weights", "topk_ids"),
    "quantized_linear": ("x", "residual"),
    "quantized_gate_up": ("x",),
    "scaled_linear": ("x", "x_scales", "residual", "gate"),
    "scaled_gate_up": ("x", "x_scales"),
    "scaled_linear_quantize": ("x", "x_scales"),
    "quantized_moe": ("x", "topk_weights", "topk_ids", "residual"),
}
_BY_ROW = _PRODUCTS | {
    "rms_norm": ("input", "x"),
    "layer_norm": ("input", "x"),
    "add_rms_norm": ("x", "residual"),
    "add_layer_norm": ("x", "residual"),
    "modulated_norm": ("x", "scale", "shift"),
    "add_modulated_norm": ("x", "residual", "gate", "scale", "shift"),
    "quantize_rows": ("x",),
    "norm_quantize": ("x", "residual", "gate", "scale", "shift"),
    "gated_activation": ("gate", "up"),
    "moe_route": ("logits", "ids"),
}
_ALL = slice(None)


@dataclass(frozen=True)
class _Selection:
    """`x[:, ..., :, index]`. `leading` are the sizes of x up to the one that is indexed, and they count its rows.

    A tensor has those rows if its shape starts with these sizes, or with their product.
    """

    node: Node
    x: Node
    leading: tuple[Size, ...]
    index: slice | Node

    @classmethod
    def of(cls, node: Node) -> "_Selection | None":
        call = parse(node)
        if not (call and is_float(node) and is_tensor(x := call.input) and elements(node)):
            return None
        items = list(call["index"]) if isinstance(call["index"], tuple) else [call["index"]]
        if ... in items:
            items[items.index(...) : items.index(...) + 1] = [_ALL] * (rank(x) - len(items) + 1)
        axes = [axis for axis, item in enumerate(items) if item != _ALL]
        if len(axes) != 1 or axes[0] >= rank(x) - 1 or same(shape(x)[axes[0]], 1):
            return None
        if type(index := items[axes[0]]) is int:
            index = slice(index, index + 1 or None)
        is_list = is_tensor(index) and rank(index) == 1 and dtype(index) in (torch.int32, torch.int64)
        if not (is_list or (isinstance(index, slice) and not nodes_in(index))):
            return None
        return cls(node, x, shape(x)[: axes[0] + 1], index)

    def row_axes(self, node: Node) -> int:
        """How many of a tensor's axes count the rows: 0 if it does not have them."""
        if same_sizes(shape(node)[: len(self.leading)], self.leading):
            return len(self.leading)
        return int(rank(node) > 0 and same(shape(node)[0], math.prod(self.leading)))


def _row_operands(node: Node, rows: _Selection) -> set[Node] | None:
    """None unless each row of the result follows from the same row of these operands, and from the others whole."""
    if isinstance(value(node), tuple):
        result = next(filter(is_tensor, node.users), None)
    elif name_of(node) == "getitem" and isinstance(value(node.args[0]), tuple):
        return {*node.all_input_nodes} if is_tensor(node) and rows.row_axes(node) else None
    else:
        result = node if is_tensor(node) else None
    if result is None or not (axes := rows.row_axes(result)):
        return None
    call, name = parse(node), opweld_op(node) or name_of(node)
    if call and (is_identity(node) or name == "cast" or reshape_operand(node)):
        keeps_rows = is_tensor(x := call.input) and rows.row_axes(x) and tensor(x).device == tensor(node).device
        is_fixed = not reshape_operand(node) or all(type(size) is int for size in shape(node)[axes:])
        return {x} if keeps_rows and is_fixed else None
    if not (arguments := named_arguments(node) if opweld_op(node) else call and call.arguments):
        return None
    if name in _POINTWISE:
        by_row = list(arguments)
    elif call and name in _REDUCTIONS and call["keepdim"] and along_last_axis(call) and axes < rank(result):
        by_row = ["input"]
    elif name in _BY_ROW and axes < rank(result) and len(arguments.get("normalized_shape", [0])) == 1:
        by_row = list(_BY_ROW[name])
    else:
        return None
    whole, found = nodes_in([given for key, given in arguments.items() if key not in by_row]), set()
    for operand in filter(is_tensor, nodes_in([arguments.get(key) for key in by_row])):
        broadcast = (1,) * (rank(result) - rank(operand)) + shape(operand)
        if rank(operand) == rank(result) and rows.row_axes(operand) == axes:
            found.add(operand)
        elif not same(broadcast[axes - 1], 1):
            return None
    return found if found and found.isdisjoint(whole) else None


def _steps_before(rows: _Selection, effects: Effects) -> dict[Node, set[Node]]:
    """The nodes that work by row and serve the selection alone, from the last to the first, with their row operands."""
    steps, pending = {rows.node: {rows.x}}, {rows.x}
    while pending:
        pending.remove(node := max(pending))
        is_private = all(node in steps.get(user, ()) for user in consumers(node))
        is_pure = not effects.writers(node) and effects.region(node) == effects.region(rows.node)
        if is_private and is_pure and (operands := _row_operands(node, rows)):
            steps[node] = operands
            pending |= operands
    del steps[rows.node]
    # An output of a call that stays is a source itself.
    return {node: given for node, given in steps.items() if all(is_tensor(each) or each in steps for each in given)}


def _match(anchor: Node, effects: Effects) -> Match | None:
    rows = _Selection.of(anchor)
    if not rows or tensor(anchor).requires_grad or effects.autocast_devices(anchor) or is_identity(anchor):
        return None
    # A view would show the gaps that the other rows leave.
    if effects.overlap(anchor, rows.x) and any(
        observes_layout(user) for alias in effects.aliases(anchor) for user in alias.users
    ):
        return None
    steps = _steps_before(rows, effects)
    if not any((opweld_op(node) or name_of(node)) in _PRODUCTS for node in steps):
        return None
    sources = sorted(set().union(*steps.values()) - steps.keys())
    unflattened = [node for node in sources if rows.row_axes(node) == len(rows.leading)]
    if not unflattened:
        return None
    total = math.prod(map(hint, rows.leading))
    operands = {operand for node in (anchor, *steps) for operand in node.all_input_nodes if is_tensor(operand)}
    return Match(
        results=[anchor],
        inputs=sorted(operands - steps.keys()),
        build=partial(_build, rows, steps, sources, unflattened[0]),
        dtype=min(
            (each for each in map(dtype, filter(is_float, [anchor, *sources])) if each.itemsize > 1),
            key=lambda each: each.itemsize,
        ),
        features=(),
        profit=partial(policy.unused_rows, rows=total, kept=total * elements(anchor) // elements(rows.x)),
    )


def _build(
    rows: _Selection, steps: dict[Node, set[Node]], sources: list[Node], like: Node, emit: Emitter
) -> list[Node]:
    batch = [emit.size(like, axis) for axis in range(len(rows.leading) - 1)]
    narrowed: dict[Node, Node] = {}

    def shaped(x: Node, node: Node) -> Node:
        """With the axes that `node` has."""
        axes = rows.row_axes(node)
        return emit("reshape", x, (*batch[: axes - 1], -1, *shape(node)[axes:]))

    def operand(step: Node, node: Node) -> Any:
        return narrowed[node] if node in steps[step] else node if is_tensor(node) else scalar(node)

    for node in sources:
        is_flat = rows.row_axes(node) < len(rows.leading)
        x = emit("unflatten", node, 0, (*batch, -1)) if is_flat else node
        x = emit(operator.getitem, x, (*[_ALL] * len(batch), rows.index))
        narrowed[node] = emit("flatten", x, 0, len(batch)) if is_flat else x
    for node in reversed(steps):
        first = narrowed[min(steps[node])]
        if is_tensor(node) and (is_identity(node) or name_of(node) == "cast"):
            narrowed[node] = emit.cast(first, dtype(node))
        elif reshape_operand(node):
            narrowed[node] = shaped(first, node)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), partial(operand, node))
            narrowed[node] = emit(node.target, *args, **kwargs)
    kept = narrowed[rows.x]
    return [kept if rank(kept) == rank(rows.node) else emit("squeeze", kept, len(batch))]


REWRITE = Rewrite("unused_rows", {"getitem"}, _match)
