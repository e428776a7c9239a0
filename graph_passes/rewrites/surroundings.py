"""What a product over few rows takes into its launch: the RMS norm before it and the residual add after it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import consumers, either_order, is_identity, next_call
from opweld.graph_passes.matching.values import at_most, dtype, is_float, rank, same, same_shape, shape, tensor
from opweld.graph_passes.matching.views import reshape_operand, unreshaped
from opweld.graph_passes.rewrites.norm import Norm, find_rms_norm

AUTOCAST = "autocast converts its operands"


@dataclass(frozen=True)
class Surroundings:
    """`result` is a function of the rows of `x`, which `norm` computes, plus `residual`."""

    x: Node
    result: Node
    norm: Norm | None = None
    residual: Node | None = None

    @property
    def inputs(self) -> list[Node | None]:
        return [self.residual, *((self.norm.x, self.norm.weight) if self.norm else (self.x,))]

    @property
    def recomputed(self) -> list[Node]:
        return [self.norm.result] if self.norm else []

    def rows(self, emit: Emitter) -> Node:
        """What to pass for `x`."""
        return emit.reshape(self.norm.x, self.x) if self.norm else self.x

    def norm_options(self, emit: Emitter) -> dict[str, Any]:
        if not self.norm:
            return {}
        weight = emit.vector(self.norm.weight)
        return {"norm_weight": weight, "eps": self.norm.eps, "weight_offset": self.norm.weight_offset}


def is_decode_step(x: Node, result: Node) -> bool:
    """Whether `x` has few rows in every call of this graph, and `result` needs no gradient."""
    return at_most(math.prod(shape(x)[:-1]), policy.FEW_ROWS) and not tensor(result).requires_grad


def with_surroundings(x: Node, result: Node, match: Callable[[Surroundings], Match], *, adds: bool) -> Match:
    """The match that takes in the most, with fallbacks that take in less."""
    found = None
    for surroundings in _least_first(Surroundings(x, result), adds):
        found = replace(match(surroundings), fallback=found)
    assert found
    return found


def _least_first(bare: Surroundings, adds: bool) -> Iterator[Surroundings]:
    options = [bare]
    if not is_decode_step(bare.x, bare.result):  # On many rows the norm after it takes a residual in at no cost.
        yield bare
        return
    norm = find_rms_norm(unreshaped(bare.x))
    if norm and dtype(norm.x) == dtype(bare.x) and same(shape(norm.x)[-1], shape(bare.x)[-1]):
        options.append(replace(bare, norm=norm))
    yield from options
    if adds and (addition := residual_addition(bare.result)):
        yield from (replace(option, result=addition[0], residual=addition[1]) for option in options)


def residual_addition(node: Node) -> tuple[Node, Node] | None:
    """The sum that is all that consumes `node`, past reshapes, and its other addend."""
    while len(users := consumers(node)) == 1 and (is_identity(users[0]) or reshape_operand(users[0]) is node):
        node = users[0]
    total = next_call(node, "add")
    for own, other in either_order(total):
        if total and own is node and other is not node and is_float(other) and rank(other):
            fits = same_shape(other, node) and dtype(other) == dtype(node)
            return (total.node, other) if fits else None
    return None
