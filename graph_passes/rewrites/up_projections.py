"""Keys or values that a linear layer makes from latents, and the matrix that this layer has for each head."""

import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import is_contiguous
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.patterns import find, source
from opweld.graph_passes.matching.values import dtype, hint, is_float, rank, same, shape, tensor
from opweld.graph_passes.matching.views import Permuted
from opweld.graph_passes.rewrites.adapters import BASES, Adapter


@dataclass(frozen=True)
class UpProjection:
    base: Call
    adapters: tuple[Adapter, ...]

    @classmethod
    def of(cls, result: Node) -> "UpProjection":
        adapters: list[Adapter] = []
        while adapter := Adapter.of(find(result, "add")):
            result, adapters = adapter.base, [adapter, *adapters]
        base = find(result, *BASES)
        is_linear = base and all(each.x is source(base.input) and not each.dropout_p for each in adapters)
        if not base or not is_linear or rank(base["weight"]) != 2:
            raise Decline("its up-projection is not a dense or quantised linear layer, with or without LoRA")
        if base["bias"] is not None:
            raise Decline("its up-projection has a bias")
        return cls(base, tuple(adapters))

    @property
    def latents(self) -> Node:
        return source(self.base.input)

    @property
    def inputs(self) -> list[Node]:
        factors = (factor.node for adapter in self.adapters for factor in (adapter.a, adapter.b))
        return [self.latents, self.base["weight"], *factors]

    def weight(self, emit: Emitter, to: torch.dtype) -> Node:
        """A dense layer's is read in place. Any other's lasts only until the layer has attended."""
        weight = self.base["weight"]
        if layout := self.base.arguments.get("layout"):
            sizes = (hint(shape(node)[-1]) for node in (self.base.node, self.latents))
            weight = emit(torch.ops.opweld.dequantize.default, weight, layout, *sizes, to)
        weight = emit.cast(weight, to)
        for adapter in self.adapters:
            b, a = (emit.cast(factor.build(emit), to) for factor in (adapter.b, adapter.a))
            weight = emit(torch.addmm, weight, b, a, alpha=adapter.scale)
        return weight


@dataclass(frozen=True)
class Heads:
    """[B, heads, keys, size], as a view of a layer's `result`. Head h has the outputs from `offset + h * stride` on."""

    result: Node
    count: int
    size: int
    offset: int
    stride: int

    @classmethod
    def of(cls, view: Permuted, effects: Effects) -> "Heads | None":
        """Goes by the view's strides, and so takes any spelling of it."""
        result = view.node
        while (operand := _viewed(result, effects)) is not None:
            result = operand
        if not is_float(result) or dtype(result) != dtype(view.node) or not rank(result):
            return None
        (batch, count, keys, size), (*rows, width) = view.shape, shape(result)
        strides = [tensor(view.node).stride(axis) for axis in view.order]
        steps = ((batch, strides[0], keys * width), (keys, strides[2], width), (size, strides[3], 1))
        keeps_rows = all(same(length, 1) or same(step, wanted) for length, step, wanted in steps)
        if not (keeps_rows and is_contiguous(tensor(result)) and same(math.prod(rows), batch * keys)):
            return None
        offset = hint(tensor(view.node).storage_offset() - tensor(result).storage_offset())
        heads = cls(result, hint(count), hint(size), offset, hint(width if same(count, 1) else strides[1]))
        fits = 0 < heads.size <= heads.stride - offset % max(heads.stride, 1)
        return heads if fits and heads._outputs.stop <= hint(width) else None

    @property
    def _outputs(self) -> range:
        first = self.offset - self.offset % self.stride
        return range(first, first + self.count * self.stride)

    def matrices(self, emit: Emitter, weight: Node) -> Node:
        """[heads, size, latent size], as a view of the layer's weight."""
        by_head = emit("unflatten", emit.slice(weight, self._outputs), 0, (self.count, self.stride))
        start = self.offset % self.stride
        return emit(operator.getitem, by_head, (slice(None), slice(start, start + self.size)))


def _viewed(node: Node, effects: Effects) -> Node | None:
    operand = call.arguments.get("input") if (call := parse(node)) else None
    return (
        operand if isinstance(operand, Node) and effects.overlap(node, operand) and not effects.writes(node) else None
    )
