"""Quantised experts are an op already. In a decode step they take in the residual add that follows them."""

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.effects import Effects, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype
from opweld.graph_passes.rewrites.surroundings import is_decode_step, residual_addition


def _match(anchor: Node, effects: Effects) -> Match | None:
    call, addition = parse(anchor), residual_addition(anchor)
    if not call or not addition or not is_decode_step(call.input, addition[0]):
        return None
    total, residual = addition

    def build(emit: Emitter) -> list[Node]:
        op, addend = torch.ops.opweld.quantized_moe.default, emit.reshape(residual, anchor)
        return [emit.reshape(emit(op, *anchor.args, **anchor.kwargs, residual=addend), total)]

    inputs = [*nodes_in(list(call.arguments.values())), residual]
    return Match([total], inputs, build, dtype(anchor), features=(), profit=policy.saves_launches)


REWRITE = Rewrite("moe", {"quantized_moe"}, _match)
