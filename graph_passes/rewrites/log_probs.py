"""The log-probabilities of chosen tokens under an output layer, with the entropy and the top token beside them."""

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import Call, name_of, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import along_last_axis, downstream, either_order, find, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import has_shape, is_float, same_shape, shape, tensor
from opweld.graph_passes.matching.views import unreshaped
from opweld.graph_passes.rewrites.heads import Head
from opweld.graph_passes.rewrites.range_check import assert_in_range

_STEPS_TO_STATISTICS = 7


def _over_classes(argument: object, name: str) -> Call | None:
    call = find(argument, name)
    return call if call and along_last_axis(call) and is_float(call.input) else None


def _picking(argument: object) -> Call | None:
    """A gather of one class from each row."""
    call = _over_classes(argument, "gather")
    return call if call and has_shape(call["index"], *shape(call.input)[:-1], 1) else None


def _read(anchor: Node) -> tuple[Node, Node] | None:
    """Logits and index of `log_softmax(logits).gather(index)` or `logits.gather(index) - logsumexp(logits)`."""
    if name_of(anchor) == "gather":
        picked = _picking(anchor)
        normalized = picked and _over_classes(picked.input, "log_softmax")
        return (normalized.input, picked["index"]) if picked and normalized else None
    call = parse(anchor)
    if not call or not is_float(call.input) or not is_float(call["other"]) or not same_shape(call.input, call["other"]):
        return None
    picked, total = _picking(unreshaped(call.input)), _over_classes(unreshaped(call["other"]), "logsumexp")
    return (picked.input, picked["index"]) if picked and total and strip(picked.input) is strip(total.input) else None


def _is_negated_entropy(node: Node, logits: Node) -> bool:
    """`(p * log_p).sum(-1)`"""

    def is_of_logits(argument: object, name: str) -> bool:
        call = _over_classes(argument, name)
        return call is not None and strip(call.input) is logits

    total = _over_classes(node, "sum") if name_of(node) == "sum" else None
    for p, log_p in either_order(total and find(total.input, "mul")):
        power = find(p, "exp")
        if is_of_logits(log_p, "log_softmax") and (
            is_of_logits(p, "softmax") or (power and is_of_logits(power.input, "log_softmax"))
        ):
            return True
    return False


def _is_top_token(node: Node, logits: Node) -> bool:
    call = _over_classes(node, "argmax") if name_of(node) == "argmax" else None
    return call is not None and strip(call.input) is logits


def _match(anchor: Node, effects: Effects) -> Match | None:
    if not (found := _read(anchor)) or not (head := Head.of(found[0])):
        return None
    logits, index = strip(found[0]), found[1]
    nearby = downstream(logits, _STEPS_TO_STATISTICS, stop=())
    entropies = [node for node in nearby if _is_negated_entropy(node, logits)]
    # A scale's rounding makes ties, and the op does not round it.
    tops = [node for node in nearby if _is_top_token(node, logits) and (head.scale, head.softcap) == (1, 0)]
    results = [anchor, *entropies, *tops]

    def build(emit: Emitter) -> list[Node]:
        (rows, weight, bias), target = head.operands(emit), emit("flatten", index)
        slopes = head.trains_x_alone and tensor(anchor).requires_grad and not entropies
        settings = {"logit_scale": head.scale, "softcap": head.softcap, "keeps_slopes": slopes}
        call = emit(torch.ops.opweld.linear_log_probs_forward.default, rows, weight, target, bias, **settings)
        assert_in_range(emit, target, emit.size(weight, 0), "an index of gather")
        log_probs, entropy, _, top = (emit("view_as", each, index) for each in emit.outputs(call)[:4])
        built = [log_probs, *[emit("neg", entropy)] * len(entropies), *[top] * len(tops)]
        return [
            emit.reshape(new, old) if not has_shape(old, *shape(index)[:-1]) else emit("squeeze", new, -1)
            for new, old in zip(built, results, strict=True)
        ]

    return head.match(results, index, build)


REWRITE = Rewrite("log_probs", {"gather", "sub"}, _match)
