"""Linear layers in a graph, dense, quantised or scaled, and which of them are gated or share an input."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from opweld.fake_impls.quantize import SCALE_BLOCK
from opweld.graph_passes.matching.calls import name_of, opweld_op, parse
from opweld.graph_passes.matching.channels import channels
from opweld.graph_passes.matching.effects import named_arguments
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import along_last_axis, downstream
from opweld.graph_passes.matching.values import (
    axis,
    dtype,
    has_shape,
    hint,
    is_float,
    rank,
    same_shape,
    scalar,
    shape,
    tensor,
)
from opweld.graph_passes.rewrites.epilogues import STEPS_TO_ACTIVATION, find_activated
from opweld.graph_passes.rewrites.glu import Gating, find_gating
from opweld.graph_passes.rewrites.surroundings import is_decode_step

LINEARS = frozenset({"linear", "quantized_linear", "scaled_linear"})
_ATTENTION = frozenset({"scaled_dot_product_attention", "flash_attention"})


@dataclass(frozen=True)
class Layer:
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    layout: str | None = None  # of a quantised weight
    outputs: range | None = None  # where only some are wanted, as when one weight holds both gate and up
    x_scales: Node | None = None  # with `scales`, if x and the weight are 8-bit codes
    scales: Node | None = None

    @classmethod
    def of(cls, node: Node) -> "Layer | None":
        if opweld_op(node) == "scaled_linear":
            given = named_arguments(node)
            if any(given.get(name) is not None for name in ("residual", "activation", "gate")):
                return None
            return cls(
                node,
                given["x"],
                given["weight"],
                given.get("bias"),
                None,
                None,
                given["x_scales"],
                given["weight_scales"],
            )
        call = parse(node)
        if not call or call.name not in LINEARS or not all(map(is_float, (node, call.input))):
            return None
        weight, bias = call["weight"], call["bias"]
        if tensor(node).requires_grad:
            return None
        if call.name == "quantized_linear":
            return cls(node, call.input, weight, bias, call["layout"])
        if not is_float(weight) or rank(weight) != 2 or (bias is not None and shape(bias) != shape(weight)[:1]):
            return None
        return cls(node, call.input, weight, bias)

    @property
    def is_dense_prefill(self) -> bool:
        return not self.layout and (bool(self.scales) or not is_decode_step(self.x, self.node))

    @property
    def width(self) -> int:
        return scalar(shape(self.node)[-1])

    @property
    def gather(self) -> tuple[Node, ...]:
        """The rows and the order from which `x` is made, as for a weight whose inputs were sorted by group."""
        call = parse(self.x)
        if self.layout and call and call.name == "index_select" and axis(call["dim"], rank(self.x)) == rank(self.x) - 1:
            return call.input, call["index"]
        return ()

    @property
    def keeps_its_dtype(self) -> bool:
        return dtype(self.x) == dtype(self.node) and (bool(self.layout) or dtype(self.weight) == dtype(self.node))

    def can_join(self, other: "Layer") -> bool:
        same_input = self.x is other.x or (bool(self.gather) and self.gather == other.gather)
        if self.scales or other.scales:
            return same_input and self.x_scales is other.x_scales and dtype(self.node) == dtype(other.node)
        return same_input and self.layout == other.layout and self.keeps_its_dtype and other.keeps_its_dtype

    def operands(self, emit: Emitter) -> list[Node | None]:
        """The weight and the bias, as views. A quantised weight stays whole."""
        if self.outputs is None:
            return [self.weight, self.bias]
        weight = self.weight if self.layout else emit.slice(self.weight, self.outputs)
        return [weight, self.bias and emit.slice(self.bias, self.outputs)]

    @property
    def has_block_scales(self) -> bool:
        return self.scales is not None and rank(self.scales) == 2 and not has_shape(self.scales, self.width, 1)

    def own_scales(self, emit: Emitter) -> Node:
        """Those of the outputs that are wanted."""
        assert self.scales
        if self.outputs is None or tensor(self.scales).numel() == 1:
            return self.scales
        start, stop = self.outputs.start // SCALE_BLOCK, self.outputs.stop // SCALE_BLOCK
        return emit.slice(self.scales, range(start, stop) if self.has_block_scales else self.outputs)

    def packing(self, outputs: Any) -> tuple[Any, ...]:
        """What an op on quantised weights takes after them."""
        return (self.layout, outputs) if self.layout else ()


@dataclass(frozen=True)
class Gated:
    result: Node
    gating: Gating
    gate: Layer
    up: Layer


def _part_of_layer(node: Node) -> Layer | None:
    for base, outputs in channels(node).items():
        if layer := Layer.of(base):
            return layer if base is node else replace(layer, outputs=outputs)
    return None


def find_gated(layer: Layer) -> Gated | None:
    for product in downstream(layer.node, within=STEPS_TO_ACTIVATION + 1, stop=LINEARS):
        if name_of(product) == "mul" and (gating := find_gating(product)):
            gate, up = _part_of_layer(gating.gate), _part_of_layer(gating.up)
            if gate and up and gate.can_join(up) and layer.node in (gate.node, up.node) and _are_whole(gate, up):
                return Gated(product, gating, gate, up)
    return None


def _are_whole(gate: Layer, up: Layer) -> bool:
    """Quantised weights cannot be cut: the op takes two, or one with the gate's half first."""
    if gate.scales and up.scales:  # Nor can a block of scales.
        cuts = [each.outputs for each in (gate, up) if each.outputs and each.has_block_scales]
        are_aligned = all(cut.step == 1 and cut.start % SCALE_BLOCK == cut.stop % SCALE_BLOCK == 0 for cut in cuts)
        return are_aligned and same_shape(gate.scales, up.scales)
    if not gate.layout or (gate.outputs is None and up.outputs is None):
        return True
    half = gate.width // 2
    return gate.node is up.node and (gate.outputs, up.outputs) == (range(half), range(half, gate.width))


def concatenated(x: Node) -> list[Node]:
    """The two tensors that are joined to make a layer's input. In float16, the sum over one alone could overflow."""
    call = parse(x)
    if not call or call.name != "cat" or not along_last_axis(call):
        return []
    parts = list(call.input)
    fit = all(dtype(part) == torch.bfloat16 and rank(part) == rank(x) for part in parts)
    return parts if len(parts) == 2 and fit and all(hint(shape(part)[-1]) for part in parts) else []


def is_activated(layer: Layer) -> bool:
    """On many rows, a pass over its result costs more than a launch."""
    return layer.is_dense_prefill and find_activated(layer.node) is not None


def siblings(layer: Layer) -> list[Layer]:
    """The later layers on the same input that are neither gated nor activated."""
    inputs = layer.gather[0].users if layer.gather else [layer.x]
    later = (Layer.of(user) for user in sorted({user for x in inputs for user in x.users}) if user > layer.node)
    found = [each for each in later if each and layer.can_join(each) and not (find_gated(each) or is_activated(each))]
    return [each for each in found if not (layer.is_dense_prefill and attends_between(layer.node, each.node))]


def attends_between(first: Node, last: Node) -> bool:
    """Every block's cross-attention projects the same input. Launches across blocks would make no two blocks equal."""
    while (first := first.next) is not last:
        if (name_of(first) or opweld_op(first)) in _ATTENTION:
            return True
    return False
