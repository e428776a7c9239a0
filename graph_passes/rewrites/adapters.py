"""Linear layers in a graph with their low-rank adapters: `base(x) + scale * B(A(dropout(x)))`, however it is spelt."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from opweld.fake_impls.lora import MAX_RANK
from opweld.graph_passes.matching.calls import Call, name_of, parse
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import (
    either_order,
    find,
    next_call,
    number,
    rounded,
    source,
    split_scale,
    strip,
)
from opweld.graph_passes.matching.values import dtype, hint, is_float, rank, same_shape, scalar, shape, tensor
from opweld.graph_passes.matching.views import permutation
from opweld.graph_passes.rewrites.layers import attends_between

BASES = frozenset({"linear", "quantized_linear"})


class Factor(NamedTuple):
    """A matrix of an adapter, which the op takes as [outputs, inputs]."""

    product: Node
    node: Node
    is_transposed: bool

    @classmethod
    def of(cls, argument: Node) -> "tuple[Factor, Node] | None":
        """With what it multiplies."""
        call = find(argument, "linear", "matmul")
        if not call or call.arguments.get("bias") is not None:
            return None
        matrix, is_transposed = call.arguments.get("weight") or call["other"], call.name == "matmul"
        if not is_float(matrix) or rank(matrix) != 2 or not is_float(call.input):
            return None
        if (moved := permutation(matrix)) and moved[1] == [1, 0]:
            matrix, is_transposed = moved[0], not is_transposed
        return cls(call.node, matrix, is_transposed), call.input

    def build(self, emit: Emitter) -> Node:
        return emit("t", self.node) if self.is_transposed else self.node


@dataclass(frozen=True)
class Adapter:
    total: Node
    base: Node
    x: Node
    a: Factor
    b: Factor
    scale: float
    dropout_p: float

    @classmethod
    def of(cls, total: Call | None) -> "Adapter | None":
        for base, update in either_order(total):
            if not total or not is_float(base) or not is_float(update) or not same_shape(base, update):
                return None
            update, outer = split_scale(update)
            if not (second := Factor.of(update)):
                continue
            low, middle = split_scale(second[1])
            if not (first := Factor.of(low)):
                continue
            (x, inner), dropout_p = split_scale(first[1]), 0.0
            dropout = find(x, "dropout")
            if dropout and scalar(dropout["training"]) is True and not dropout["inplace"] and number(dropout["p"]):
                x, dropout_p = dropout.input, number(dropout["p"]) or 0.0
            narrow, widths = hint(shape(low)[-1]), [hint(shape(each)[-1]) for each in (x, base)]
            if (
                0 < narrow <= min(MAX_RANK, *widths)
                and narrow < max(widths)
                and dtype(first[0].node) == dtype(second[0].node)
            ):
                return cls(total.node, source(base), source(x), first[0], second[0], outer * middle * inner, dropout_p)
        return None

    @property
    def result(self) -> Node:
        return rounded(self.total)

    @property
    def is_rounded(self) -> bool:
        """Whether autocast rounds its matrices."""
        return dtype(self.a.product) != dtype(self.a.node)

    @property
    def fits(self) -> bool:
        """Whether it works in its base's dtype, or in float32 on that dtype's values for a sum rounded to it."""
        precision = dtype(self.base)
        if self.is_rounded:
            return dtype(self.a.product) == dtype(self.b.product) == precision and dtype(self.a.node) == torch.float32
        later = Adapter.of(next_call(self.total, "add"))
        ends_rounded = dtype(self.result) == precision or (later is not None and dtype(later.result) == precision)
        return dtype(self.x) == precision and dtype(self.a.node) in (precision, torch.float32) and ends_rounded

    @property
    def settings(self) -> tuple[object, ...]:
        """What adapters must have in common to share a call."""
        return self.dropout_p, self.is_rounded, dtype(self.a.node)


@dataclass(frozen=True)
class Layer:
    """A dense or quantised layer, with its adapter if it has one."""

    base: Call
    adapter: Adapter | None

    @classmethod
    def of(cls, node: Node) -> "Layer | None":
        call = parse(node)
        if not call or call.name not in BASES or not is_float(node) or not is_float(call.input):
            return None
        weight, bias = call["weight"], call["bias"]
        if rank(weight) != 2 or not hint(shape(node)[-1]) or (bias is not None and shape(bias) != shape(node)[-1:]):
            return None
        adapter = Adapter.of(next_call(node, "add"))
        is_own = adapter and adapter.base is node and adapter.x is source(call.input) and adapter.fits
        return cls(call, adapter if is_own else None)

    @property
    def x(self) -> Node:
        return source(self.base.input)

    @property
    def result(self) -> Node:
        return self.adapter.result if self.adapter else self.base.node

    @property
    def layout(self) -> str | None:
        return self.base.arguments.get("layout")

    @property
    def inputs(self) -> list[Node | None]:
        factors = (self.adapter.a.node, self.adapter.b.node) if self.adapter else ()
        return [self.base["weight"], self.base["bias"], *factors]

    def is_like(self, other: "Layer") -> bool:
        ours, theirs = tensor(self.base.node), tensor(other.base.node)
        return (self.layout, ours.dtype) == (other.layout, theirs.dtype) and dtype(other.result) == ours.dtype


def layers_on(x: Node) -> list[Layer]:
    """Those whose input is x, past no-ops and upcasts, in their order. An adapter's own product is none."""
    readers, pending = set[Node](), [x]
    while pending:
        for user in pending.pop().users:
            if name_of(user) in BASES:
                readers.add(user)
            elif strip(user) is strip(x) and source(user) is x:
                pending.append(user)
    layers = [layer for node in sorted(readers) if (layer := Layer.of(node)) and layer.x is x]
    taken = {layer.adapter.a.product for layer in layers if layer.adapter}
    return [layer for layer in layers if layer.base.node not in taken]


def can_share(layers: list[Layer]) -> bool:
    """Whether one call can take them all."""
    settings = {layer.adapter.settings for layer in layers if layer.adapter}
    are_alike = all(layers[0].is_like(layer) for layer in layers[1:]) and dtype(layers[0].result) == dtype(
        layers[0].base.node
    )
    return are_alike and len(settings) <= 1 and len({tensor(layer.result).requires_grad for layer in layers}) == 1


def with_siblings(layer: Layer) -> list[Layer]:
    """With up to two more on its input, short of the next attention."""
    found = [layer]
    for other in layers_on(layer.x):
        first, last = sorted((layer.base.node, other.base.node))
        if first is not last and len(found) < 3 and can_share([*found, other]) and not attends_between(first, last):
            found.append(other)
    return sorted(found, key=lambda each: each.base.node)
