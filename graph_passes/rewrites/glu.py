"""Gated activations: `act(gate) * up`, with the clamps and the offset of gpt-oss and DeepSeek-V4."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    either_order,
    find,
    number,
    rounded,
    source,
    split_constant,
    split_scale,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, is_float, rank, same_shape

_GELU_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_TANH_CUBIC = 0.044715
_FLOAT32_EPS = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Gating:
    gate: Node
    up: Node
    activation: str
    alpha: float
    limit: float | None
    up_offset: float

    @property
    def options(self) -> tuple[str, float, float | None, float]:
        """In the order that `gated_activation` and `fused_moe` take them."""
        return self.activation, self.alpha, self.limit, self.up_offset


def find_gating(node: Node) -> Gating | None:
    for activated, up in either_order(find(node, "mul")):
        if not is_float(up) or not is_float(activated) or not same_shape(activated, up):
            continue
        if found := find_activation(activated):
            gate, activation, alpha = found
            up, up_offset = split_constant(up, "add") or (up, 0.0)
            gate, up, limit = _unclamped(gate, up)
            return Gating(source(gate), source(up), activation, alpha, limit, up_offset)
    return None


def find_activation(node: Node) -> tuple[Node, str, float] | None:
    """The operand, the name and the alpha of an activation function."""
    if call := find(node, "silu"):
        return call.input, "silu", 1.0
    if call := find(node, "gelu"):
        return call.input, "gelu_tanh" if call["approximate"] == "tanh" else "gelu", 1.0

    # Written out, each is `x` times a function of `x` that rises from 0 to 1.
    node, outer_scale = split_scale(node)
    for first, second in either_order(find(node, "mul")):
        if not is_float(first) or not is_float(second):
            continue
        (x, x_scale), (curve, curve_scale) = split_scale(first), split_scale(second)
        scale = outer_scale * x_scale * curve_scale
        if scale == 1 and (sigmoid := find(curve, "sigmoid")):
            argument, alpha = (sigmoid.input, 1.0) if _is(sigmoid.input, x) else split_scale(sigmoid.input)
            if _is(argument, x):
                return x, "silu", alpha
        if scale == 0.5 and (name := _gelu_curve(curve, x)):
            return x, name, 1.0
    return None


def _gelu_curve(curve: Node, x: Node) -> str | None:
    """Which GELU has `curve` as its `1 + erf(...)` or `1 + tanh(...)`."""
    odd_part, offset = split_constant(curve, "add") or (curve, 0.0)
    call = find(odd_part, "erf", "tanh")
    if offset != 1 or not call:
        return None
    argument, scale = split_scale(call.input)
    if call.name == "erf":
        return "gelu" if _is(argument, x) and _agree(scale, math.sqrt(0.5)) else None
    for linear, cubic in either_order(find(argument, "add")):
        power, coefficient = split_scale(cubic)
        cube = find(power, "pow")
        is_cubic = cube and _is(cube.input, x) and number(cube["exponent"]) == 3
        if is_cubic and _is(linear, x) and _agree(coefficient, _GELU_TANH_CUBIC) and _agree(scale, _GELU_TANH_SCALE):
            return "gelu_tanh"
    return None


def _is(a: Any, b: Node) -> bool:
    return source(a) is source(b)


def _agree(written: float, exact: float) -> bool:
    return math.isclose(written, exact, rel_tol=_FLOAT32_EPS)


def _unclamped(gate: Node, up: Node) -> tuple[Node, Node, float | None]:
    """Takes off `gate.clamp(max=limit)` and `up.clamp(-limit, limit)`. Any other clamps stay in the graph."""
    gate_clamp, up_clamp = find(gate, "clamp", "clamp_max"), find(up, "clamp")
    if gate_clamp and up_clamp and gate_clamp.arguments.get("min") is None:
        limit = number(gate_clamp["max"])
        floats = is_float(gate_clamp.input) and is_float(up_clamp.input)
        if floats and limit and limit > 0 and (number(up_clamp["min"]), number(up_clamp["max"])) == (-limit, limit):
            return gate_clamp.input, up_clamp.input, limit
    return gate, up, None


def _match(anchor: Node, effects: Effects) -> Match | None:
    gating = find_gating(anchor)
    if not gating or not rank(anchor):
        return None
    gate, up = gating.gate, gating.up
    result = rounded(anchor)
    if dtype(gate) != dtype(up):
        raise Decline(f"the gate is {dtype(gate)} and the other factor is {dtype(up)}")
    precision = torch.promote_types(dtype(gate), dtype(result))

    def build(emit: Emitter) -> list[Node]:
        operands = (emit.cast(operand, precision) for operand in (gate, up))
        return [emit(torch.ops.opweld.gated_activation.default, *operands, *gating.options)]

    return Match([result], [gate, up], build, precision, features=(), profit=policy.glu)


REWRITE = Rewrite("glu", {"mul"}, _match)
