"""Follows one element of a tensor back through views and broadcasts, with its index as a formula. Adds no guard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import Call
from opweld.graph_passes.matching.values import Size, at_most, is_tensor, rank, same, same_sizes, shape, value
from opweld.graph_passes.matching.views import inverse, permutation, reshape_operand


@dataclass(frozen=True, eq=False)
class Affine:
    """`offset + sum(step * i)`, where each `i` runs along one axis of a grid. `steps` is by axis, and holds no 0."""

    steps: dict[int, int]
    offset: Size = 0

    def __add__(self, other: "Affine") -> "Affine":
        steps = {axis: self.steps.get(axis, 0) + other.steps.get(axis, 0) for axis in self.steps | other.steps}
        return Affine({axis: step for axis, step in steps.items() if step}, self.offset + other.offset)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other * -1

    def __mul__(self, factor: int) -> "Affine":
        return Affine({axis: step * factor for axis, step in self.steps.items() if factor}, self.offset * factor)

    def is_constant(self, constant: Size) -> bool:
        return not self.steps and same(self.offset, constant)

    def is_never_negative(self, grid: Sequence[Size]) -> bool:
        least = self.offset + sum(step * (grid[axis] - 1) for axis, step in self.steps.items() if step < 0)
        return at_most(0, least)


ZERO, ONE = Affine({}), Affine({}, 1)


@dataclass(frozen=True, eq=False)
class Element:
    """`node[index]`, at each point of a grid with these sizes."""

    node: Node
    index: tuple[Affine, ...]
    grid: tuple[Size, ...]

    @classmethod
    def each_of(cls, node: Node) -> "Element":
        index = (ZERO if same(size, 1) else Affine({axis: 1}) for axis, size in enumerate(shape(node)))
        return cls(node, tuple(index), shape(node))

    def at(self, dim: int, position: Affine) -> "Element":
        return replace(self, index=(*self.index[:dim], position, *self.index[dim + 1 :]))

    def broadcast_from(self, operand: Node) -> "Element | None":
        """The element of a pointwise call's operand that this one is computed from."""
        skipped = rank(self.node) - rank(operand)
        index = []
        for own, size, position in zip(shape(operand), shape(self.node)[skipped:], self.index[skipped:], strict=True):
            if not same(own, 1) and not same(own, size):
                return None
            index.append(ZERO if same(own, 1) else position)
        return Element(operand, tuple(index), self.grid)

    def axes(self) -> tuple[int | None, ...] | None:
        """If a view lays the whole tensor over the grid: the grid's axis for each of its own but the unit ones."""
        axes: list[int | None] = []
        for size, position in zip(shape(self.node), self.index, strict=True):
            axis = None if same(size, 1) else next(iter(position.steps), -1)
            if axis is not None:
                runs_along = axis >= 0 and (position - Affine({axis: 1})).is_constant(0)
                if not runs_along or axis in axes or not same(size, self.grid[axis]):
                    return None
            axes.append(axis)
        return tuple(axes)


def viewed(element: Element, call: Call) -> Element | None:
    """The operand's element, if `call` is a permutation, a broadcast, a slicing or a change of unit axes."""
    operand = call.arguments.get("input")
    if not is_tensor(operand):
        return None
    if call.name == "expand":
        return element.broadcast_from(operand)
    index: list[Affine] | None = None
    if step := permutation(call.node):
        index = [element.index[dim] for dim in inverse(step[1])]
    elif reshape_operand(call.node):
        index = _among_other_unit_axes(element, shape(operand))
    elif call.name == "getitem":
        index = _before_slicing(element, shape(operand), call["index"])
    return None if index is None else Element(operand, tuple(index), element.grid)


def _among_other_unit_axes(element: Element, sizes: Sequence[Size]) -> list[Affine] | None:
    long = [dim for dim, size in enumerate(shape(element.node)) if not same(size, 1)]
    if not same_sizes([shape(element.node)[dim] for dim in long], [size for size in sizes if not same(size, 1)]):
        return None
    return [ZERO if same(size, 1) else element.index[long.pop(0)] for size in sizes]


def _before_slicing(element: Element, sizes: Sequence[Size], subscript: Any) -> list[Affine] | None:
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    if not all(item is None or item is ... or type(item) in (slice, int) for item in items):
        return None
    whole = [slice(None)] * (len(sizes) - sum(type(item) in (slice, int) for item in items))
    gap = items.index(...) if ... in items else len(items)
    positions, index = iter(element.index), list[Affine]()
    for item in (*items[:gap], *whole, *items[gap + 1 :]):
        if item is None:
            next(positions)
            continue
        start, step = (value(item.start), item.step or 1) if isinstance(item, slice) else (item, 0)
        start = 0 if start is None else start
        if type(start) not in (int, torch.SymInt) or type(step) is not int:
            return None
        if at_most(start, -1):
            start += sizes[len(index)]
        if not at_most(0, start):
            return None
        index.append(Affine({}, start) + (next(positions) * step if step else ZERO))
    return index
