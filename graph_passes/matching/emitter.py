"""Writes the nodes of a replacement, running each on fake tensors as it goes."""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opweld.graph_passes.compat.torch_internals import OpOverload, guard_scalar, symbols
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.examples import run_once
from opweld.graph_passes.matching.values import dtype, rank, same_shape, shape, value

_PROVENANCE = ("stack_trace", "nn_module_stack", "custom")


class Emitter:
    """Inserts calls ahead of `before`. `memo` lasts as long as the graph, for nodes that several sites share."""

    def __init__(self, before: Node, origin: Node, effects: Effects, memo: dict[Hashable, Node]) -> None:
        self.before, self.effects, self.memo = before, effects, memo
        self.emitted: list[Node] = []
        self.kept: set[Node] = set()
        self._provenance = {key: origin.meta[key] for key in _PROVENANCE if key in origin.meta}

    def __call__(self, target: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Calls a function, or the tensor method of that name."""
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        examples = map_arg(args, value), map_arg(kwargs, value)
        is_op = isinstance(function, OpOverload)
        example = run_once(function, *examples, self.memo) if is_op else function(*examples[0], **examples[1])
        graph = self.before.graph
        with graph.inserting_before(self.before):
            node = graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
        node.meta.update(self._provenance, example_value=example)
        self.effects.add(node)
        self.emitted.append(node)
        return node

    def ahead_of(self, node: Node) -> "Emitter":
        """One that inserts at an earlier place, for the same replacement."""
        earlier = copy.copy(self)
        earlier.before = node
        return earlier

    def keep(self, node: Node) -> Node:
        """Keeps a node that has no user yet, or is there for its effect."""
        self.kept.add(node)
        return node

    def outputs(self, node: Node) -> list[Node]:
        return [self(operator.getitem, node, index) for index in range(len(value(node)))]

    def cast(self, node: Node, to: torch.dtype) -> Node:
        return node if dtype(node) == to else self("to", node, to)

    def size(self, node: Node, dim: int) -> Node | int:
        size = shape(node)[dim]
        return size if isinstance(size, int) else self("size", node, dim)

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self("permute", node, tuple(order))

    def reshape(self, node: Node, like: Node) -> Node:
        """To the shape of `like`. Its first size that varies is left to follow, and any others become constants."""
        if same_shape(node, like):
            return node
        free = next((axis for axis, size in enumerate(shape(like)) if symbols(size)), None)
        sizes = [-1 if axis == free else guard_scalar(size) for axis, size in enumerate(shape(like))]
        return self("reshape", node, tuple(sizes))

    def slice(self, node: Node, rows: range) -> Node:
        return self(operator.getitem, node, slice(rows.start, rows.stop, rows.step))

    def pad_rank(self, node: Node, ndim: int) -> Node:
        """Spells out the leading axes that broadcasting would add."""
        missing = ndim - rank(node)
        return self(operator.getitem, node, (None,) * missing) if missing > 0 else node

    def vector(self, node: Node | None) -> Node | None:
        """Drops the unit axes around a per-channel parameter."""
        return node if node is None or rank(node) == 1 else self("reshape", node, -1)
