"""Finds the stretches of a graph that repeat, and where to cut between the repeats.

Nodes are compared without their wiring, so this only proposes cuts. Whether two pieces are equal is decided later.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import name_of, opweld_op, spelling_of
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.examples import frozen
from opweld.graph_passes.matching.values import dtype, elements, is_tensor, value

# Each piece has a fixed cost, to compile and to call.
LEAST_REPEATS, _LEAST_NODES, _LEAST_NODES_SAVED = 4, 8, 64

# Inductor calls a library for these, as it does for our ops, and so fuses nothing that comes before into them.
_EXTERNAL = frozenset({"linear", "matmul", "addmm", "baddbmm", "scaled_dot_product_attention"})


class _Run(NamedTuple):
    start: int
    stop: int
    period: int


def find_cuts(nodes: Sequence[Node], effects: Effects) -> list[int]:
    """The positions at which a piece begins, but for the first."""
    letters: dict[Hashable, str] = {}
    text = "".join(letters.setdefault(_outline(node), chr(len(letters))) for node in nodes)
    neutral = list(_has_the_callers_modes(nodes, effects))
    places = {node: place for place, node in enumerate(nodes)}
    cuts: list[int] = []
    for start, stop, period in _runs(text, 0, len(text)):
        # The second repeat is judged, since it follows one of its kind.
        second = range(start + period, start + 2 * period)
        allowed = [place for place in second if neutral[place] and _is_external(nodes[place])]
        if allowed:
            # The letter settles a tie alike for runs that begin at different points of the same layer.
            costs = {place: (_bytes_carried(nodes, places, place, period, effects), text[place]) for place in allowed}
            best = min(allowed, key=costs.__getitem__)
            cuts += [place for place in range(best - period, stop + 1, period) if 0 < place < len(nodes)]
    return sorted({place for place in cuts if neutral[place] and _is_external(nodes[place])})


def viewed(node: Node, effects: Effects) -> Node | None:
    """The node that this one is a view of, or a tuple of views, or that it updates and returns."""
    base = node.args[0] if node.args else None
    is_item_of_op = isinstance(base, Node) and not is_tensor(base) and viewed(base, effects) is None
    if not isinstance(base, Node) or is_item_of_op or opweld_op(node) or not effects.overlap(node, base):
        return None
    return base


def _outline(node: Node) -> Hashable:
    layout = (dtype(node), frozen(value(node).shape)) if is_tensor(node) else None
    return node.op, node.target, frozen(node.args), frozen(node.kwargs), layout


def _runs(text: str, start: int, stop: int) -> Iterator[_Run]:
    """The run that saves most, and those on either side of it."""
    periods = range(_LEAST_NODES, (stop - start) // LEAST_REPEATS + 1)
    found = (run for period in periods for run in _runs_of_period(text, start, stop, period))
    best = max(found, key=_nodes_saved, default=None)
    if best and _nodes_saved(best) >= _LEAST_NODES_SAVED:
        yield from _runs(text, start, best.start)
        yield best
        yield from _runs(text, best.stop, stop)


def _runs_of_period(text: str, start: int, stop: int, period: int) -> Iterator[_Run]:
    """A run of three repeats or more holds two equal blocks that lie at multiples of the period."""
    place = start
    while place + 2 * period <= stop:
        if text[place : place + period] != text[place + period : place + 2 * period]:
            place += period
            continue
        first, end = place, place + 2 * period
        while first > start and text[first - 1] == text[first - 1 + period]:
            first -= 1
        while end < stop and text[end] == text[end - period]:
            end += 1
        if end - first >= LEAST_REPEATS * period:
            yield _Run(first, end, period)
        place = end - period + 1


def _nodes_saved(run: _Run) -> int:
    return run.stop - run.start - run.period


def _is_external(node: Node) -> bool:
    return name_of(node) in _EXTERNAL or bool(opweld_op(node))


def _bytes_carried(nodes: Sequence[Node], places: dict[Node, int], cut: int, period: int, effects: Effects) -> int:
    """What one repeat would have to store for the next."""
    carried = set()
    for node in nodes[cut : cut + period]:
        for operand in node.all_input_nodes:
            while base := viewed(operand, effects):
                operand = base
            if is_tensor(operand) and cut - period <= places.get(operand, cut) < cut:
                carried.add(operand)
    return sum(elements(node) * dtype(node).itemsize for node in carried)


def _has_the_callers_modes(nodes: Sequence[Node], effects: Effects) -> Iterator[bool]:
    """For each node, whether every change of mode before it has been undone."""
    depth, has_grad, is_known = 0, torch.is_grad_enabled(), True
    for node in nodes:
        yield is_known and not depth and has_grad == torch.is_grad_enabled()
        if effects.end_of_region(node) is node:
            spelling = spelling_of(node)
            if spelling in ("_enter_autocast", "_exit_autocast"):
                depth += 1 if spelling == "_enter_autocast" else -1
            elif spelling == "_set_grad_enabled":
                has_grad = bool(node.args[0])
            else:
                is_known = False
