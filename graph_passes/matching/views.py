"""Sees through the calls that rearrange a tensor: reshapes, permutations, broadcasts and repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import is_basic_index, source, strip
from opweld.graph_passes.matching.values import (
    Size,
    axis,
    dtype,
    has_shape,
    is_tensor,
    rank,
    same,
    shape,
    tensor,
    value,
)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def reshape_operand(node: object) -> Node | None:
    """The operand of a call that keeps all elements in their order: a view, an unsqueeze, `x[:, None]`..."""
    call = parse(node)
    if not call or not is_tensor(call.node) or not is_tensor(operand := call.arguments.get("input")):
        return None
    if call.name == "reshape":
        keeps = dtype(call.node) == dtype(operand)
    else:
        keeps = call.name == "getitem" and is_basic_index(call["index"])
        keeps = keeps and same(tensor(call.node).numel(), tensor(operand).numel())
    return operand if keeps else None


def unreshaped(argument: Any) -> Any:
    """Like `strip`, and through reshapes too. The caller compares shapes to learn what those did."""
    while operand := reshape_operand(strip(argument)):
        argument = operand
    return strip(argument)


def unexpanded(node: Node) -> Node:
    """The smallest tensor that broadcasts to `node`."""
    while (call := parse(node := source(node))) and call.name == "expand":
        node = call.input
    return node


@dataclass(frozen=True)
class Permuted:
    """`node.permute(order)`, not yet emitted."""

    node: Node
    order: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, order: Sequence[int] | None = None) -> "Permuted":
        """Folds in the permutations and upcasts that made `node`."""
        order = range(rank(node)) if order is None else order
        while step := permutation(node := source(node)):
            node, order = step[0], [step[1][dim] for dim in order]
        return cls(node, tuple(order))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(shape(self.node)[dim] for dim in self.order)

    @property
    def transposed(self) -> "Permuted":
        return Permuted(self.node, (*self.order[:-2], self.order[-1], self.order[-2]))

    def build(self, emit: Emitter, to: torch.dtype) -> Node:
        return emit.permute(emit.cast(self.node, to), self.order)


def permutation(node: Node) -> tuple[Node, list[int]] | None:
    """The operand and the order of the one call that permutes it into `node`."""
    call = parse(node)
    if not call or call.name not in ("transpose", "mT", "permute"):
        return None
    ndim = rank(node)
    if call.name == "permute":
        dims = [axis(dim, ndim) for dim in call["dims"]]
    else:
        dims = [axis(dim, ndim) for dim in ((-2, -1) if call.name == "mT" else (call["dim0"], call["dim1"]))]
    known = [dim for dim in dims if dim is not None]
    if len(known) < len(dims):
        return None
    if call.name == "permute":
        return call.input, known
    order = list(range(ndim))
    order[known[0]], order[known[1]] = known[1], known[0]
    return call.input, order


def unrepeated(node: Node, dim: int) -> Node | None:
    """`x`, if `node` repeats each slice of `x` along `dim` in place, as `repeat_interleave` does."""
    node = source(node)
    outer, inner = shape(node)[:dim], shape(node)[dim + 1 :]
    call = parse(node)
    if call and call.name == "repeat_interleave":
        uniform = isinstance(value(call["repeats"]), int | torch.SymInt)
        return call.input if uniform and axis(call["dim"], rank(node)) == dim else None
    if call and call.name == "expand":
        return call.input if has_shape(call.input, *outer, 1, *inner) else None

    # x[:, :, None].expand(...).reshape(...)
    expand = parse(source(reshape_operand(node)))
    if not expand or expand.name != "expand" or rank(expand.node) != rank(node) + 1:
        return None
    count, repeats = shape(expand.node)[dim : dim + 2]
    if not has_shape(expand.node, *outer, count, repeats, *inner):
        return None
    original = reshape_operand(source(expand.input))
    fits = original and has_shape(expand.input, *outer, count, 1, *inner) and has_shape(original, *outer, count, *inner)
    return original if fits else None
