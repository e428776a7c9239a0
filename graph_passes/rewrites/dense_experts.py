"""Llama 4's experts: every expert runs on every token, scaled by a score that is zero unless the router chose it.

A gated expert without biases maps zero to zero, so the chosen pairs alone give the same sum.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import along_last_axis, either_order, find, find_output, source, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import Size, axis, dtype, has_shape, hint, is_float, rank, same_shape, shape
from opweld.graph_passes.matching.views import Permuted, unreshaped
from opweld.graph_passes.rewrites.experts import ungated
from opweld.graph_passes.rewrites.glu import find_gating


def _projection(node: Any, experts: Size, tokens: Size) -> Call | None:
    """The product behind `node`, if it multiplies each expert's copy of the tokens with that expert's weight."""
    product = find(unreshaped(node), "matmul")
    if not product or not same_shape(product.node, node):
        return None
    weight = product["other"]
    fits = rank(weight) == 3 and has_shape(weight, experts, *shape(weight)[1:])
    return product if fits and has_shape(product.input, experts, tokens, shape(weight)[1]) else None


def _scaled_copies(rows: Node) -> tuple[Node, Node] | None:
    """`x` and `scores`, if `rows[expert, token]` is `x[token] * scores[token, expert]`."""
    experts, tokens, hidden = shape(rows)
    for copies, column in either_order(find(unreshaped(rows), "mul")):
        tiling = find(copies, "repeat")
        if not tiling or not is_float(column) or not has_shape(tiling.input, tokens, hidden):
            continue
        if has_shape(copies, experts * tokens, hidden) and has_shape(column, experts * tokens, 1):
            scores = Permuted.of(unreshaped(column))
            if scores.order == (1, 0) and has_shape(scores.node, tokens, experts):
                return source(tiling.input), scores.node
    return None


def _choices(scores: Node) -> tuple[Node, Node] | None:
    """The logits and the ids of the chosen experts, if `scores` is their sigmoid and zero for all others."""
    sigmoid = find(scores, "sigmoid")
    scatter = sigmoid and find(sigmoid.input, "scatter")
    blank = scatter and find(scatter.input, "full_like")
    if not scatter or not blank or blank["fill_value"] != -math.inf or not along_last_axis(scatter):
        return None
    logits, ids = scatter["value"], strip(scatter["index"])
    # An expert that was named twice would count twice in the op.
    topk = find_output(ids, 1, "topk")
    if not topk or not along_last_axis(topk) or not hint(shape(ids)[1]):
        return None
    fits = is_float(logits) and same_shape(logits, ids) and same_shape(topk.input, scores)
    return (logits, ids) if fits else None


def _match(anchor: Node, effects: Effects) -> Match | None:
    total = parse(anchor)
    if not total or not is_float(total.input) or not is_float(anchor):
        return None
    if (rank(total.input), rank(anchor), axis(total["dim"], 3)) != (3, 2, 0):
        return None
    experts, tokens, hidden = shape(total.input)
    down = _projection(total.input, experts, tokens)
    gating = down and find_gating(down.input)
    if not down or not gating:
        return None
    try:
        projected, interleaved = ungated(gating, ndim=3)
    except Decline:  # nothing so far says that these are experts
        return None
    gate_up = _projection(projected, experts, tokens)
    copies = gate_up and _scaled_copies(gate_up.input)
    choices = copies and _choices(copies[1])
    if not gate_up or not copies or not choices:
        return None
    x, (logits, ids), precision = copies[0], choices, dtype(down.node)
    if dtype(gate_up.node) != precision:
        raise Decline("its two projections differ in dtype")
    weights = [Permuted.of(product["other"]).transposed for product in (gate_up, down)]
    top_k = shape(ids)[1]

    def build(emit: Emitter) -> list[Node]:
        # The op weights an expert's output, not its input. So each pair goes in as a token with one expert.
        scores = emit("unsqueeze", emit("sigmoid", emit.cast(logits, torch.float32)), 2)
        rows = emit.cast(emit("flatten", emit("mul", emit("unsqueeze", x, 1), scores), 0, 1), precision)
        row_ids = emit("reshape", ids, -1, 1)
        routing = (emit(torch.ones_like, row_ids, dtype=torch.float32), row_ids)
        operands = (rows, *(weight.build(emit, precision) for weight in weights), *routing, None, None)
        out = emit(torch.ops.opweld.fused_moe.default, *operands, *gating.options, interleaved)
        return [emit("sum", emit("unflatten", out, 0, (-1, hint(top_k))), 1, dtype=dtype(anchor))]

    inputs = [x, logits, ids, *(weight.node for weight in weights)]
    features = (top_k, experts, hidden, shape(projected)[2])
    return Match([anchor], inputs, build, precision, features, policy.unmeasured, unwritten=[ids])


REWRITE = Rewrite("moe", {"sum"}, _match)
