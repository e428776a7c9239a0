"""An output layer behind logits: a linear layer, then constant factors, a softcap and slices of the tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import find, is_basic_index, split_scale, strip
from opweld.graph_passes.matching.values import dtype, elements, is_tensor, rank, same, shape, tensor
from opweld.graph_passes.matching.views import reshape_operand

_PARAMETERS = ("input", "weight", "bias")


@dataclass(frozen=True)
class Head:
    logits: Node
    linear: Call
    scale: float
    softcap: float
    slices: tuple[Call, ...]
    """In the order in which they are taken."""

    @classmethod
    def of(cls, logits: Node) -> "Head | None":
        steps: list[Node] = []
        (node, scale), softcap = _unscaled(logits, steps), 0.0
        if tanh := find(node, "tanh"):
            (node, inner_scale), softcap = _unscaled(tanh.input, steps), scale
            scale *= inner_scale
        linear = find(node, "linear")
        if not linear or rank(linear["weight"]) != 2 or (linear["bias"] is not None and rank(linear["bias"]) != 1):
            return None
        slices = [call for step in reversed(steps) if not reshape_operand(step) and (call := parse(step))]
        if [call.node for call in slices] != steps[::-1][: len(slices)]:  # x has not been reshaped as they expect.
            return None
        if tanh and softcap <= 0:
            raise Decline("its softcap is not positive")
        return cls(logits, linear, scale, softcap, tuple(slices))

    @property
    def inputs(self) -> list[Node | None]:
        return [self.linear[name] for name in _PARAMETERS]

    @property
    def trains_x_alone(self) -> bool:
        return [bool(node and tensor(node).requires_grad) for node in self.inputs] == [True, False, False]

    def operands(self, emit: Emitter) -> tuple[Node, Node, Node | None]:
        """x as a matrix, the weight and the bias. Under autocast, the layer works in the dtype of its result."""
        x, weight, bias = self.inputs
        assert x and weight
        for call in self.slices:
            x = emit(call.node.target, x, call["index"])
        x, weight = (emit.cast(node, dtype(self.linear.node)) for node in (x, weight))
        return emit("flatten", emit.pad_rank(x, 2), 0, -2), weight, bias and emit.cast(bias, dtype(x))

    def match(self, results: list[Node], target: Node, build: Any) -> Match:
        linear, slices = self.linear.node, [call.node for call in self.slices]
        profit = partial(policy.cross_entropy, logits=elements(self.logits))
        return Match(
            results, [*self.inputs, target], build, dtype(linear), [shape(linear)[-1]], profit, any_size=slices
        )


def _unscaled(node: Node, steps: list[Node]) -> tuple[Node, float]:
    """Looks through constant factors, and through the `steps` that keep each token's row whole."""
    scale = 1.0
    while True:
        node, factor = split_scale(strip(node))
        node, scale = strip(node), scale * factor
        operand = reshape_operand(node) or _sliced(node)
        if not (operand and rank(operand) and rank(node) and same(shape(operand)[-1], shape(node)[-1])):
            return node, scale
        steps.append(node)
        node = operand


def _sliced(node: Node) -> Node | None:
    """The operand of an index that leaves the last axis alone."""
    call = find(node, "getitem")
    if not call or not is_basic_index(call["index"]) or not is_tensor(call.input):
        return None
    items = call["index"] if isinstance(call["index"], tuple) else (call["index"],)
    stops_short = ... not in items and sum(item is not None for item in items) < rank(call.input)
    return call.input if stops_short or items[-1] is ... or items[-1] == slice(None) else None
