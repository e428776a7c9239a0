"""MoE routing: score the experts, choose the best k, perhaps group by group, and turn their scores into weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    along_last_axis,
    consumers,
    either_order,
    find,
    find_output,
    find_reduction,
    find_softplus,
    is_channel_vector,
    next_call,
    number,
    source,
    split_constant,
    strip,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import (
    Size,
    dtype,
    has_shape,
    hint,
    is_float,
    is_tensor,
    rank,
    same_shape,
    same_sizes,
    scalar,
    shape,
)
from opweld.graph_passes.matching.views import unreshaped
from opweld.graph_passes.rewrites.range_check import assert_in_range


@dataclass(frozen=True)
class _Groups:
    count: Size = 1
    kept: int = 1
    score: str = "max"
    fill: float | None = None


@dataclass(frozen=True)
class _Routing:
    logits: Node
    score: str
    weights: Node
    ids: Node | None  # None if nothing reads them
    ids_given: bool = False
    bias: Node | None = None
    groups: _Groups = _Groups()
    renormalize: bool = False
    eps: float = 0.0
    scale: float = 1.0


def _match(anchor: Node, effects: Effects) -> Match | None:
    call = parse(anchor)
    if not call or not along_last_axis(call) or not is_float(call.input) or rank(call.input) < 2:
        return None
    routing = _from_top_values(call) if call.name == "topk" else _from_gather(call)
    if not routing:
        return None
    routing = _with_renormalization(routing)
    if routing.ids_given and not routing.renormalize:
        return None  # any lookup of a probability looks like this
    product = next_call(routing.weights, "mul", "div")
    if product and (scaled := split_constant(product.node, "mul")):
        routing = replace(routing, weights=product.node, scale=scaled[1])
    return _as_match(routing)


def _scoring(node: Any) -> tuple[Node, str] | None:
    """The logits behind a tensor of scores, and the function that scores them."""
    call = find(node, "softmax", "sigmoid", "sqrt")
    if call and call.name == "sqrt":
        softplus = find_softplus(call.input)
        return (source(softplus.input), "sqrt_softplus") if softplus else None
    if call and is_float(call.input) and (call.name == "sigmoid" or along_last_axis(call)):
        return source(call.input), call.name
    return None


def _is_top_k(call: Call | None) -> bool:
    return call is not None and along_last_axis(call) and call["largest"] is True


def _output(topk: Call, index: int) -> Node | None:
    found = [user for user in topk.node.users if (item := parse(user)) and item.arguments.get("index") == index]
    if len(found) > 1:
        raise Decline("the chosen experts are read from `topk` more than once")
    return found[0] if found else None


def _from_top_values(topk: Call) -> _Routing | None:
    """The weights are the values that `topk` returns."""
    values = _output(topk, 0) if _is_top_k(topk) else None
    if not values:
        return None
    choice, groups = _ungrouped(topk.input)
    if scoring := _scoring(choice):
        if hint(groups.count) > 1:
            # A dropped expert's value would be the fill, not its score. Make sure that none is ever chosen.
            candidates = hint(shape(choice)[-1]) // hint(groups.count) * groups.kept
            if candidates < hint(shape(values)[-1]) or not (groups.fill or 0) <= 0:
                raise Decline("it can choose experts from the groups that it drops")
            groups = replace(groups, fill=None)
        return _Routing(*scoring, values, _output(topk, 1), groups=groups)
    softmax = next_call(values, "softmax")
    if softmax and along_last_axis(softmax) and choice is topk.input:
        # Not the softmax of all logits, renormalised: that ties those which underflow, and spreads a NaN over all.
        return _Routing(source(choice), "chosen_softmax", softmax.node, _output(topk, 1))
    return None


def _from_gather(gather: Call) -> _Routing | None:
    """The weights are looked up by id, so the choice may follow biased scores, or a table."""
    scoring, ids = _scoring(gather.input), gather["index"]
    if not scoring or not same_sizes(shape(ids)[:-1], shape(gather.input)[:-1]):
        return None
    topk = find_output(ids, 1, "topk")
    if topk and _is_top_k(topk):
        choice, groups = _ungrouped(topk.input)
        for scores, bias in ((choice, None), *either_order(find(choice, "add"))):
            if source(scores) is source(gather.input) and (bias is None or is_channel_vector(bias, scores)):
                return _Routing(*scoring, gather.node, strip(ids), bias=source(bias), groups=groups)
    return _Routing(*scoring, gather.node, ids, ids_given=True)


def _ungrouped(node: Node) -> tuple[Node, _Groups]:
    """Takes off `choice.masked_fill(~in_best_groups, fill)`, if `node` is that."""
    masking = find(node, "masked_fill")
    dropped = masking and find(masking["mask"], "invert", "logical_not")
    fill = number(masking["value"]) if masking else None
    if not masking or not dropped or fill is None or rank(node) != 2 or not has_shape(dropped.node, *shape(node)):
        return node, _Groups()
    as_bool = find(dropped.input, "cast")
    spread = find(unreshaped(as_bool.input if as_bool else dropped.input), "expand")
    marks = spread and find(unreshaped(spread.input), "scatter")
    if not spread or not marks or not find(marks.input, "zeros_like", "zeros") or number(marks["value"]) != 1:
        return node, _Groups()
    best = find_output(marks["index"], 1, "topk")
    rating = _group_rating(best.input) if best and _is_top_k(best) and along_last_axis(marks) else None
    if not best or not rating:
        return node, _Groups()

    grouped, score = rating
    tokens, count, size = shape(grouped)
    fits = has_shape(spread.input, tokens, count, 1) and has_shape(spread.node, tokens, count, size)
    by_token = same_shape(masking.input, node) and has_shape(marks.node, shape(node)[0], count)
    if not fits or not by_token or unreshaped(grouped) is not unreshaped(masking.input):
        return node, _Groups()
    return masking.input, _Groups(count, scalar(best["k"]), score, None if fill == -math.inf else fill)


def _group_rating(node: Node) -> tuple[Node, str] | None:
    """The choice values as [tokens, groups, experts], and how `node` rates each group."""
    if rank(node) != 2:
        return None
    if maximum := find_reduction(node, "amax", keepdim=False):
        return maximum.input, "max"
    total = find_reduction(node, "sum", keepdim=False)
    best = total and find_output(total.input, 0, "topk")
    return (best.input, "top2_sum") if best and _is_top_k(best) and scalar(best["k"]) == 2 else None


def _with_renormalization(routing: _Routing) -> _Routing:
    weights = routing.weights
    while len(users := consumers(weights)) == 1 and strip(users[0]) is routing.weights:
        weights = users[0]
    quotient = find(max(users), "div") if len(users) == 2 else None
    if quotient and quotient.input is weights:
        divisor, eps = split_constant(quotient["other"], "add") or (quotient["other"], 0.0)
        total = find_reduction(divisor, "sum") if is_tensor(divisor) else None
        if total and strip(total.input) is routing.weights:
            return replace(routing, weights=quotient.node, renormalize=True, eps=eps)
    return routing


def _as_match(routing: _Routing) -> Match:
    logits, groups = routing.logits, routing.groups
    given = routing.ids if routing.ids_given else None
    experts, top_k = shape(logits)[-1], shape(routing.weights)[-1]
    results = [routing.weights] if given or not routing.ids else [routing.weights, routing.ids]

    def build(emit: Emitter) -> list[Node]:
        def by_token(node: Node | None) -> Node | None:
            return node if node is None or rank(node) == 2 else emit("flatten", node, 0, -2)

        if given:
            assert_in_range(emit, given, hint(experts), "an index of gather")
        choice = (emit.vector(routing.bias), hint(groups.count), groups.kept, groups.score, groups.fill)
        route = emit(
            torch.ops.opweld.moe_route.default,
            *(by_token(logits), hint(top_k), routing.score, routing.renormalize),
            *(*choice, routing.scale, routing.eps, by_token(given)),
        )
        outputs = emit.outputs(route)[: len(results)]
        if rank(logits) == 2:
            return outputs
        leading = tuple(emit.size(logits, dim) for dim in range(rank(logits) - 1))
        return [emit("unflatten", output, 0, leading) for output in outputs]

    features = (experts, top_k, groups.count)
    return Match(results, [logits, routing.bias, given], build, dtype(logits), features, policy.saves_launches)


REWRITE = Rewrite("router", {"topk", "gather"}, _match)
