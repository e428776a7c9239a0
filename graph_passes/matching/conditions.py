"""Reads what a mask means from the calls that build it.

A tensor with two values is a `Choice` between them by a conjunction of terms. A term is a bound on the diagonals of the
last two axes, or a boolean tensor that the graph says no more about. What is found holds in every call that the graph
will serve, and no guard is added.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opweld.graph_passes.compat.torch_internals import is_plain
from opweld.graph_passes.matching.calls import Call, name_of, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.elements import ONE, ZERO, Affine, Element, viewed
from opweld.graph_passes.matching.values import Size, axis, dtype, is_tensor, rank, same, shape, tensor, value

_COPIES = frozenset({"cast", "contiguous", "clone", "detach"})
_COMPARISONS = frozenset({"le", "lt", "ge", "gt", "eq", "ne"})
_LOGIC = frozenset({"and", "or", "invert", "logical_and", "logical_or", "logical_not"})
_POINTWISE = _COMPARISONS | _LOGIC | {"add", "sub", "mul", "neg", "where", "masked_fill"}
_TRIANGLES = frozenset({"tril", "triu"})
_FILLED = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1}
_FILLED_WITH = {"tensor": "data", "full": "fill_value", "full_like": "fill_value", "new_full": "fill_value"}
# Far enough from 2**63 that arithmetic on indices does not wrap around.
_MAX_STEP, _MAX_OFFSET = 2**20, 2**40
# A node is read once for each path to it, so the work needs a bound. transformers' longest mask takes a third of this.
_MAX_READS = 250


@dataclass(frozen=True, eq=False)
class Diagonals:
    """`column - row <= bound` if it is `upper`, and else `column - row >= bound`."""

    bound: Size
    upper: bool

    def __invert__(self) -> "Diagonals":
        return Diagonals(self.bound + (1 if self.upper else -1), not self.upper)


@dataclass(frozen=True)
class Flags:
    """A boolean tensor is `wanted`. `axes` has the mask's axis for each of its own, or None for a unit one."""

    node: Node
    axes: tuple[int | None, ...]
    wanted: bool = True

    def __invert__(self) -> "Flags":
        return replace(self, wanted=not self.wanted)


Term = Diagonals | Flags


@dataclass(frozen=True)
class Choice:
    """`then` wherever all the terms hold, and `otherwise` elsewhere. With no term, it is a constant."""

    terms: tuple[Term, ...]
    then: float
    otherwise: float

    @classmethod
    def constant(cls, only: float) -> "Choice":
        return cls((), only, only)

    def led_by(self, wanted: float) -> "Choice | None":
        """The same choice with `wanted` for `then`. The negation of several terms is no conjunction."""
        if self.then == wanted:
            return self
        if self.otherwise == wanted and len(self.terms) == 1:
            return Choice((~self.terms[0],), self.otherwise, self.then)
        return None


def read_choice(mask: Node, effects: Effects, *, diagonals: bool) -> Choice | None:
    """What `mask` holds from when it is made. Without `diagonals`, every term is a tensor that nothing writes later."""
    if not is_plain(tensor(mask)) or tensor(mask).requires_grad or any(same(size, 0) for size in shape(mask)):
        return None
    if any(writer > mask for writer in effects.writers(mask)):
        return None
    return _Reader(mask, effects, diagonals).choice(Element.each_of(mask))


class _Reader:
    def __init__(self, mask: Node, effects: Effects, diagonals: bool) -> None:
        self.device, self.effects, self.diagonals = tensor(mask).device, effects, diagonals
        self.reads = 0

    def choice(self, element: Element | None) -> Choice | None:
        if element is None:
            return None
        call = self._call(element)
        return (call and self._computed(element, call)) or self._flags(element)

    def integer(self, element: Element | None) -> Affine | None:
        call = self._call(element) if element and dtype(element.node) == torch.int64 else None
        if not element or not call:
            return None
        moved = self._moved(element, call)
        found = self.integer(moved) if moved else self._arithmetic(element, call)
        if not found or any(abs(step) > _MAX_STEP for step in found.steps.values()):
            return None
        return None if isinstance(found.offset, int) and abs(found.offset) > _MAX_OFFSET else found

    def _call(self, element: Element) -> Call | None:
        """The call behind the element, if each operand still held what its own node had computed."""
        node = element.node
        self.reads += 1
        if self.reads > _MAX_READS or not is_plain(tensor(node)):
            return None
        for operand in (node, *node.all_input_nodes):
            for writer in self.effects.writers(operand):
                # Other writers may change a tensor's shape, and then its example value shows only the last.
                if operand < writer < node or name_of(writer) not in _POINTWISE | _TRIANGLES:
                    return None
        return parse(node)

    def _flags(self, element: Element) -> Choice | None:
        node = element.node
        if dtype(node) != torch.bool or not is_plain(tensor(node)) or tensor(node).device != self.device:
            return None
        if (axes := element.axes()) is None or any(writer > node for writer in self.effects.writers(node)):
            return None
        return Choice((Flags(node, axes),), True, False)

    def _moved(self, element: Element, call: Call) -> Element | None:
        """The element that this one is a copy or a view of."""
        operand = call.arguments.get("input")
        if not is_tensor(operand) or dtype(operand) != dtype(call.node):
            return None
        if call.name in _COPIES:
            return element.broadcast_from(operand)
        return viewed(element, call) or (self._gathered(element, call) if call.name == "getitem" else None)

    def _gathered(self, element: Element, call: Call) -> Element | None:
        """`table[rows, columns]`, with a tensor of indices for every axis, none of which is out of bounds."""
        items = call["index"] if isinstance(call["index"], tuple) else (call["index"],)
        if len(items) != rank(call.input) or not all(is_tensor(x) and dtype(x) == torch.int64 for x in items):
            return None
        index = []
        for item, size in zip(items, shape(call.input), strict=True):
            position = self.integer(element.broadcast_from(item))
            margins = (position, Affine({}, size - 1) - position) if position else ()
            if not position or not all(margin.is_never_negative(element.grid) for margin in margins):
                return None
            index.append(position)
        return Element(call.input, tuple(index), element.grid)

    def _operand(self, element: Element, argument: Any) -> Affine | None:
        if is_tensor(argument):
            return self.integer(element.broadcast_from(argument))
        return Affine({}, value(argument)) if type(value(argument)) in (int, torch.SymInt) else None

    def _arithmetic(self, element: Element, call: Call) -> Affine | None:
        if call.name == "arange" and call.arguments.keys().isdisjoint(("start", "end", "step")):
            bounds = call["bounds"]
            start, step = value(bounds[0]) if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
            is_whole = type(start) in (int, torch.SymInt) and type(step) is int
            return Affine({}, start) + element.index[0] * step if is_whole else None
        if call.name == "neg":
            negated = self._operand(element, call.input)
            return negated and negated * -1
        if call.name in ("add", "sub", "mul"):
            if not (a := self._operand(element, call.input)) or not (b := self._operand(element, call["other"])):
                return None
            if call.name != "mul":
                return a + b if call.name == "add" else a - b
            products = (x * y.offset for x, y in ((a, b), (b, a)) if not y.steps and isinstance(y.offset, int))
            return next(products, None)
        # Packed sequences are numbered by counting the jumps in their positions. Plain positions have none.
        if call.name == "cumsum":
            summed = self.choice(Element.each_of(call.input))
            return ZERO if summed and not summed.terms and summed.then == 0 else None
        return self._difference(element, call) if call.name == "diff" else None

    def _difference(self, element: Element, call: Call) -> Affine | None:
        dim, first = axis(call["dim"], rank(call.node)), call["prepend"]
        if dim is None or call["n"] != 1 or call["append"] is not None:
            return None
        if not is_tensor(first) or not same(shape(first)[dim], 1):
            return None
        own = replace(element, node=call.input)
        start = own.at(dim, ZERO)
        ends = (own, own.at(dim, own.index[dim] - ONE), start, replace(start, node=first))
        if len(found := [known for known in map(self.integer, ends) if known]) < len(ends):
            return None
        later, leading = found[0] - found[1], found[2] - found[3]
        return later if (later - leading).is_constant(0) else None

    def _computed(self, element: Element, call: Call) -> Choice | None:
        to = dtype(call.node)
        if moved := self._moved(element, call):
            return self.choice(moved)
        if call.name in _FILLED or call.name in _FILLED_WITH:
            fill = _FILLED[call.name] if call.name in _FILLED else call[_FILLED_WITH[call.name]]
            return Choice.constant(_held(fill, to).item()) if type(fill) in (bool, int, float) else None
        if call.name in _COMPARISONS and (compared := self._comparison(element, call)):
            return compared
        if call.name in _TRIANGLES:
            return self._triangle(element, call)
        if call.name == "cast":
            return self._pointwise(element, [call.input], lambda x: x.to(to))
        if call.name not in _POINTWISE:
            return None
        operands = call.node.all_input_nodes
        return self._pointwise(element, operands, lambda *samples: _run(call.node, operands, samples).to(to))

    def _comparison(self, element: Element, call: Call) -> Choice | None:
        low, high = (call["other"], call.input) if call.name in ("ge", "gt") else (call.input, call["other"])
        if call.name in ("eq", "ne"):
            if not (a := self._operand(element, low)) or not (b := self._operand(element, high)):
                return None
            return self._bounded(element, [a - b, b - a], call.name == "eq")
        # `low <= high` is also `not high < low`, which is the form that bounds an absolute value in `high`.
        strict = call.name in ("lt", "gt")
        if is_tensor(high) and name_of(high) == "abs":
            return self._at_most(element, high, low, strict=not strict, then=False)
        return self._at_most(element, low, high, strict=strict, then=True)

    def _at_most(self, element: Element, low: Any, high: Any, *, strict: bool, then: bool) -> Choice | None:
        inner = element.broadcast_from(low) if is_tensor(low) and name_of(low) == "abs" else None
        absolute = inner and self._call(inner)
        least = self._operand(inner, absolute.input) if inner and absolute else self._operand(element, low)
        if not least or not (most := self._operand(element, high)):
            return None
        most = most - ONE if strict else most
        return self._bounded(element, [most - least, most + least] if absolute else [most - least], then)

    def _bounded(self, element: Element, margins: list[Affine], then: bool) -> Choice | None:
        """`then` wherever no margin is negative."""
        if any((ZERO - ONE - margin).is_never_negative(element.grid) for margin in margins):
            return Choice.constant(not then)
        row, column = len(element.grid) - 2, len(element.grid) - 1
        terms = []
        for margin in margins:
            if margin.is_never_negative(element.grid):
                continue
            if not self.diagonals or margin.steps not in ({row: 1, column: -1}, {row: -1, column: 1}):
                return None
            terms.append(Diagonals(margin.offset * margin.steps[row], upper=margin.steps[row] > 0))
        return Choice(tuple(terms), then, not then) if terms else Choice.constant(then)

    def _triangle(self, element: Element, call: Call) -> Choice | None:
        if is_tensor(call["diagonal"]) or not (diagonal := self._operand(element, call["diagonal"])):
            return None
        margin = element.index[-2] - element.index[-1] + diagonal
        kept = self._bounded(element, [margin if call.name == "tril" else margin * -1], True)
        whole = self.choice(element.broadcast_from(call.input))
        return kept and whole and _combined([(kept, None), (whole, None)], lambda keeps, x: x if keeps else 0)

    def _pointwise(self, element: Element, operands: Sequence[Node], function: Callable[..., Any]) -> Choice | None:
        choices = []
        for operand in operands:
            source = element.broadcast_from(operand) if is_tensor(operand) else None
            if not source or not (choice := self.choice(source)):
                return None
            choices.append((choice, self._flags(source)))

        def evaluate(*values: float) -> float:
            # The dtype of a result depends on which operands are 0-d.
            pairs = zip(values, operands, strict=True)
            return function(*(_held(x, dtype(node)).view([1] * min(rank(node), 1)) for x, node in pairs)).item()

        return _combined(choices, evaluate)


def _combined(operands: list[tuple[Choice, Choice | None]], function: Callable[..., float]) -> Choice | None:
    """A function of choices is a choice if one row of its truth table differs from all the others.

    An operand comes with a second reading, as one tensor of flags, for when the first cannot be negated.
    """
    sides = [(choice.then, choice.otherwise) if choice.terms else (choice.then,) for choice, _ in operands]
    table = {row: function(*row) for row in itertools.product(*sides)}
    results = list(table.values())
    if len(set(results)) != 2:
        return Choice.constant(results[0]) if len(set(results)) == 1 else None
    for row, result in table.items():
        if results.count(result) == 1:
            pairs = zip(operands, row, strict=True)
            led = [choice.led_by(side) or (flags and flags.led_by(side)) for (choice, flags), side in pairs]
            terms = tuple(term for choice in led if choice for term in choice.terms)
            return Choice(terms, result, (set(results) - {result}).pop()) if all(led) else None
    return None


def _held(number: float, to: torch.dtype) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu").to(to)


def _run(node: Node, operands: Sequence[Node], samples: Sequence[torch.Tensor]) -> torch.Tensor:
    """The node's own call on real tensors, so that it rounds and promotes as it will in eager."""
    function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    sample_of = dict(zip(operands, samples, strict=True)).__getitem__
    return function(*map_arg(node.args, sample_of), **map_arg(node.kwargs, sample_of))
