"""A linear layer whose output goes into a cross-entropy, and at most out of the graph besides."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from opweld.fake_impls.cross_entropy import ALL_LOGITS
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import along_last_axis, find, number
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import is_float, rank, scalar, tensor
from opweld.graph_passes.matching.views import permutation
from opweld.graph_passes.rewrites.heads import Head
from opweld.graph_passes.rewrites.range_check import assert_in_range

_ops = torch.ops.opweld


@dataclass(frozen=True)
class _Site:
    loss: Node
    head: Head
    target: Node
    ignore_index: int
    label_smoothing: float
    reduction: str


def _logits_of(loss: Call) -> Node | None:
    """With the classes last. A loss over sequences takes them second."""
    scores = loss.input
    if rank(scores) > 2:
        moved = permutation(scores)
        if not moved or moved[1] != [0, rank(scores) - 1, *range(1, rank(scores) - 1)]:
            return None
        scores = moved[0]
    elif rank(scores) < 2:
        return None
    if loss.name == "cross_entropy":
        return scores
    normalized = find(scores, "log_softmax")
    return normalized.input if normalized and along_last_axis(normalized) else None


def _read(loss: Call) -> _Site | None:
    if not (logits := _logits_of(loss)) or not (head := Head.of(logits)):
        return None
    if is_float(loss["target"]) or loss["weight"] is not None:
        raise Decline("it has class weights, or probabilities for targets")
    if loss["size_average"] is not None or loss["reduce"] is not None:
        raise Decline("it uses size_average or reduce, and not reduction")
    ignore_index, smoothing = scalar(loss["ignore_index"]), number(loss.arguments.get("label_smoothing", 0))
    if not isinstance(ignore_index, int) or smoothing is None:
        raise Decline("its ignore_index or label_smoothing is not a constant")
    return _Site(loss.node, head, loss["target"], ignore_index, smoothing, loss["reduction"])


def _build(site: _Site, returns_logits: bool, emit: Emitter) -> list[Node]:
    head, (rows, weight, bias), target = site.head, site.head.operands(emit), emit("flatten", site.target)
    operands, logits = (rows, weight, target, bias), []
    if head.trains_x_alone and tensor(site.loss).requires_grad and not (site.label_smoothing or returns_logits):
        op = _ops.linear_log_probs_forward.default
        call = emit(op, *operands, None, site.ignore_index, head.scale, head.softcap, keeps_slopes=True)
        losses = emit("neg", emit.outputs(call)[0])
    else:
        settings = (site.ignore_index, site.label_smoothing, head.scale, head.softcap, *[ALL_LOGITS] * returns_logits)
        losses, _, kept = emit.outputs(emit(_ops.linear_cross_entropy_forward.default, *operands, *settings))
        if returns_logits:
            logits = [emit(_ops.as_linear.default, kept, *head.inputs)]
    counts = emit("ne", target, site.ignore_index)
    assert_in_range(emit, target, emit.size(weight, 0), "a target of cross_entropy", among=counts)
    if site.reduction == "none":
        return [emit("view_as", losses, site.target), *logits]
    total = emit("sum", losses)
    return [total if site.reduction == "sum" else emit("div", total, emit("sum", counts)), *logits]


def _match(anchor: Node, effects: Effects) -> Match | None:
    loss = parse(anchor)
    site = loss and _read(loss)
    if not site:
        return None
    linear = site.head.linear.node
    is_returned = any(user.op == "output" for user in linear.users) and not site.head.slices
    return site.head.match([anchor, *[linear] * is_returned], site.target, partial(_build, site, is_returned))


REWRITE = Rewrite("cross_entropy", {"cross_entropy", "nll_loss"}, _match)
