"""Reads what diffusion transformers put around a norm (adaLN): `norm(residual + gate * x) * (1 + scale) + shift`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import name_of, opweld_op
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import (
    broadcasts_over_rows,
    either_order,
    find,
    next_call,
    rounded,
    row_source,
    source,
    split_constant,
    strip,
)
from opweld.graph_passes.matching.values import dtype, is_float, same, same_shape, shape
from opweld.graph_passes.matching.views import reshape_operand

_PRODUCTS = ("linear", "matmul", "addmm")


@dataclass(frozen=True)
class Modulation:
    """`result` is a norm's result times `offset + scale`, plus `shift`."""

    result: Node
    scale: Node
    offset: float
    shift: Node | None
    # What `offset + scale` is, if the program gives it its unit axes only after the sum.
    padded: Node | None = None

    def built_scale(self, emit: Emitter) -> Node:
        if self.padded is None:
            return self.scale
        return emit("reshape", self.scale, _sizes_from(self.scale, self.padded, emit))


@dataclass(frozen=True)
class Update:
    """`residual + gate * x`"""

    x: Node
    residual: Node
    gate: Node | None = None


def find_modulation(normed: Node, x: Node) -> Modulation | None:
    """What follows `normed`, the norm of `x`."""
    product = next_call(normed, "mul")
    for own, factor in either_order(product):
        if not product or strip(own) is not strip(normed) or not broadcasts_over_rows(factor, x):
            continue
        result, shift = product.node, None
        total = next_call(result, "add")
        for scaled, addend in either_order(total):
            if total and strip(scaled) is product.node and broadcasts_over_rows(addend, x):
                result, shift = total.node, source(addend)
        result = rounded(result)
        return _with_offset(Modulation(result, source(factor), 0.0, shift), x)
    return None


def find_update(x: Node, effects: Effects) -> Update | None:
    """The residual add that computes `x`, in x's dtype or in float32."""
    for branch, residual in either_order(find(x, "add")):
        for output, gate in either_order(find(branch, "mul")):
            if (
                _adds_up_to(x, output, residual)
                and broadcasts_over_rows(gate, x)
                and is_stored(source(gate), x, effects)
            ):
                return Update(row_source(output), row_source(residual), source(gate))
    for branch, residual in either_order(find(x, "add")):
        if _adds_up_to(x, branch, residual):
            return Update(row_source(branch), row_source(residual))
    return None


def is_stored(operand: Node, x: Node, effects: Effects) -> bool:
    """Whether the op may read this at no cost. Inductor would compute one as large as `x` where it is used."""
    return not same_shape(operand, x) or any(
        alias.op in ("placeholder", "get_attr") or name_of(alias) in _PRODUCTS or opweld_op(alias)
        for alias in effects.aliases(operand)
    )


def _with_offset(plain: Modulation, x: Node) -> Modulation:
    unpadded = plain.scale
    while (operand := reshape_operand(unpadded)) and _only_adds_unit_axes(operand, unpadded):
        unpadded = source(operand)
    shifted = split_constant(unpadded, "add")
    # The op adds in float32. It may skip a rounding to the dtype of its input or output, and no other.
    if not shifted or dtype(strip(unpadded)) not in (torch.float32, dtype(x), dtype(plain.result)):
        return plain
    padded = None if unpadded is plain.scale else plain.scale
    return Modulation(plain.result, source(shifted[0]), shifted[1], plain.shift, padded)


def _only_adds_unit_axes(before: Node, after: Node) -> bool:
    first, second = ([size for size in shape(node) if not same(size, 1)] for node in (before, after))
    return len(first) == len(second) and all(map(same, first, second))


def _sizes_from(node: Node, padded: Node, emit: Emitter) -> tuple[Node | int, ...]:
    """The shape of `padded`, whose axes are those of `node` but for unit ones."""
    sizes = (emit.size(node, dim) for dim, size in enumerate(shape(node)) if not same(size, 1))
    return tuple(1 if same(size, 1) else next(sizes) for size in shape(padded))


def _adds_up_to(total: Node, *addends: Any) -> bool:
    if not all(is_float(addend) and same_shape(addend, total) for addend in addends):
        return False
    return dtype(total) == torch.promote_types(*(dtype(row_source(addend)) for addend in addends))
