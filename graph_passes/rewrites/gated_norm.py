"""An RMS norm whose result is multiplied by the SiLU or the sigmoid of a gate."""

from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import either_order, find, rounded, source, upstream
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, elements, is_float, same_shape
from opweld.graph_passes.rewrites.gated_delta import RULES
from opweld.graph_passes.rewrites.norm import Norm, find_rms_norm

# Taking the op's output, joining it to no others, and flattening it.
_STEPS_FROM_RULE = 3


def _as_match(norm: Norm, gate: Node, activation: str, result: Node) -> Match:
    def build(emit: Emitter) -> list[Node]:
        options = (emit.vector(norm.weight), norm.eps, activation, norm.round_before_weight)
        return [emit(torch.ops.opweld.gated_rms_norm.default, norm.x, gate, *options)]

    follows_rule = any(opweld_op(node) in RULES for node in upstream(norm.x, _STEPS_FROM_RULE))
    return Match(
        results=[result],
        inputs=[norm.x, norm.weight, gate],
        build=build,
        dtype=dtype(norm.x),
        features=norm.normalized_shape,
        profit=partial(policy.gated_norm, elements=elements(norm.x), follows_rule=follows_rule),
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    for normalized, factor in either_order(parse(anchor)):
        activation = find(factor, "silu", "sigmoid")
        norm = find_rms_norm(normalized) if activation and is_float(normalized) else None
        if not activation or not norm or norm.weight_offset:
            continue
        gate, result = source(activation.input), rounded(anchor)
        if is_float(gate) and same_shape(gate, norm.x) and dtype(result) == dtype(norm.x):
            return _as_match(norm, gate, activation.name, result)
    return None


REWRITE = Rewrite("norm", {"mul"}, _match)
