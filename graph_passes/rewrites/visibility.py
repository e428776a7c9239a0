"""Reads a boolean mask over [batch, queries, keys] as a run of keys for each query, so that nobody need build it."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opweld.fake_impls.checks import INDICES
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.conditions import Diagonals, Flags, read_choice
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import counts_from_zero, find
from opweld.graph_passes.matching.sharing import shared_call
from opweld.graph_passes.matching.values import Size, dtype, hint, is_tensor, rank, same, shape, tensor
from opweld.graph_passes.matching.views import unreshaped
from opweld.graph_passes.rewrites.attention_masks import laid_out

# For `key <comparison> limit`: whether it bounds the keys from above, and the first key past the bound less the limit.
_COMPARISONS = {"lt": (True, 0), "le": (True, 1), "ge": (False, 0), "gt": (False, 1)}


class Bound(NamedTuple):
    """The first key that a query sees, or if it is `upper` the first that it no longer does."""

    upper: bool
    offset: int
    limits: Node | None = None
    """What the offset is added to. Without them, that is the query's number."""
    bottom_right: bool = False
    """Whether the queries are numbered so that the last has the number of the last key."""


@dataclass
class Visibility:
    """A key is seen if it is within all the bounds, and has all the flags. Each of those comes with its mask's rank."""

    queries: Size
    keys: Size
    bounds: list[Bound] = field(default_factory=list)
    flags: list[tuple[Flags, int]] = field(default_factory=list)

    def add(self, mask: Node, wanted: bool, effects: Effects) -> None:
        """Hides the keys where `mask` is not `wanted`. A fourth axis of it, that of the heads, has a size of 1."""
        call = find(mask, "invert", "logical_not", "and", "logical_and", "or", "logical_or", *_COMPARISONS)
        operands = call.node.all_input_nodes if call else []
        if call and not writers_between(call.node, mask, effects) and not any(map(effects.writers, operands)):
            if bound := self._compared(call, wanted, effects):
                return self.bounds.append(bound)
            is_logic = len(operands) == len(call.arguments) and all(map(_is_boolean, operands))
            if is_logic and call.name in ("invert", "logical_not"):
                return self.add(call.input, not wanted, effects)
            if is_logic and call.name.removeprefix("logical_") == ("and" if wanted else "or"):
                for operand in operands:
                    self.add(operand, wanted, effects)
                return None
        return self._add_terms(mask, wanted, effects)

    @property
    def nodes(self) -> list[Node]:
        return [*(bound.limits for bound in self.bounds if bound.limits), *(flags.node for flags, _ in self.flags)]

    def limits(self, emit: Emitter, upper: bool, rows: Node, keys: Node | int) -> Node | None:
        """[B, S]: the tightest bound on one side. `rows` is any tensor whose first axes are those."""
        found = [_limits(emit, bound, rows, keys) for bound in self.bounds if bound.upper == upper]
        return _reduced(emit, torch.minimum if upper else torch.maximum, found)

    def mask(self, emit: Emitter) -> Node | None:
        """3-D, and no larger than the flags make it."""
        return _reduced(emit, torch.logical_and, [_as_3d(emit, laid_out(emit, *each)) for each in self.flags])

    def _compared(self, call: Call, wanted: bool, effects: Effects) -> Bound | None:
        if call.name not in _COMPARISONS or not all(map(is_tensor, pair := (call.input, call["other"]))):
            return None
        upper, offset = _COMPARISONS[call.name]
        for (keys, limits), mirrored in ((pair, False), (pair[::-1], True)):
            is_row = rank(keys) > 0 and same(shape(keys)[-1], self.keys) and same(tensor(keys).numel(), self.keys)
            is_column = rank(limits) > 0 and same(shape(limits)[-1], 1) and dtype(limits) in INDICES
            counts = dtype(keys) in INDICES and counts_from_zero(numbers := unreshaped(keys))
            if is_row and is_column and counts and not writers_between(numbers, keys, effects):
                return Bound((upper != mirrored) == wanted, 1 - offset if mirrored else offset, limits)
        return None

    def _add_terms(self, mask: Node, wanted: bool, effects: Effects) -> None:
        for diagonals in (True, False):
            choice = read_choice(mask, effects, diagonals=diagonals)
            if shown := choice and choice.led_by(wanted):
                bounds = [self._diagonal(term) for term in shown.terms if isinstance(term, Diagonals)]
                if None not in bounds:
                    self.bounds += filter(None, bounds)
                    self.flags += [(term, rank(mask)) for term in shown.terms if isinstance(term, Flags)]
                    return
        self.flags.append((Flags(mask, tuple(range(rank(mask))), wanted), rank(mask)))

    def _diagonal(self, term: Diagonals) -> Bound | None:
        for bottom_right, middle in ((False, 0), (True, self.keys - self.queries)):
            if same(offset := term.bound - middle, hint(offset)):
                return Bound(term.upper, hint(offset) + term.upper, None, bottom_right)
        return None


def writers_between(origin: Node, node: Node, effects: Effects) -> set[Node]:
    """Those of `node`, of `origin`, and of the views and copies that lead from there to it."""
    writers = effects.writers(node)
    while node is not origin and (call := parse(node)):
        writers |= effects.writers(node := call.input)
    return writers


def _is_boolean(node: Node) -> bool:
    return is_tensor(node) and dtype(node) == torch.bool


def _limits(emit: Emitter, bound: Bound, rows: Node, keys: Node | int) -> Node:
    batch, queries = emit.size(rows, 0), emit.size(rows, 1)
    if bound.limits:
        limits = emit("select", _as_3d(emit, bound.limits), -1, 0)
    else:
        limits = emit(torch.arange, queries, device=tensor(rows).device)
        if bound.bottom_right:
            limits = emit(operator.add, emit(operator.sub, limits, queries), keys)
    return emit("expand", emit(operator.add, limits, bound.offset) if bound.offset else limits, batch, queries)


def _as_3d(emit: Emitter, node: Node) -> Node:
    return emit("select", node, 1, 0) if rank(node) == 4 else emit.pad_rank(node, 3)


def _reduced(emit: Emitter, function: Callable[..., Any], nodes: list[Node]) -> Node | None:
    return functools.reduce(functools.partial(shared_call, emit, function), nodes) if nodes else None
