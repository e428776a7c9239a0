"""A linear layer whose output goes, through a scale or a softcap, into a cross-entropy and nowhere else."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import find, number, split_scale, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, elements, is_float, rank, same, scalar, shape
from opweld.graph_passes.matching.views import reshape_operand
from opweld.graph_passes.rewrites.range_check import assert_in_range


@dataclass(frozen=True)
class _Site:
    linear: Call
    target: Node
    ignore_index: int
    label_smoothing: float
    scale: float
    softcap: float
    reduction: str


def _unscaled(node: Node) -> tuple[Node, float]:
    """Looks through constant factors, and through reshapes that keep each token's row."""
    scale = 1.0
    while True:
        node, factor = split_scale(strip(node))
        node, scale = strip(node), scale * factor
        operand = reshape_operand(node)
        if not (operand and rank(operand) and same(shape(operand)[-1], shape(node)[-1])):
            return node, scale
        node = operand


def _read(loss: Call) -> _Site | None:
    if rank(loss.input) != 2:
        return None
    (node, scale), softcap = _unscaled(loss.input), 0.0
    if tanh := find(node, "tanh"):
        (node, inner_scale), softcap = _unscaled(tanh.input), scale
        scale *= inner_scale
    linear = find(node, "linear")
    if not linear or rank(linear["weight"]) != 2 or (linear["bias"] is not None and rank(linear["bias"]) != 1):
        return None
    if is_float(loss["target"]) or loss["weight"] is not None:
        raise Decline("it has class weights, or probabilities for targets")
    if loss["size_average"] is not None or loss["reduce"] is not None:
        raise Decline("it uses size_average or reduce, and not reduction")
    ignore_index, smoothing = scalar(loss["ignore_index"]), number(loss["label_smoothing"])
    if not isinstance(ignore_index, int) or smoothing is None:
        raise Decline("its ignore_index or label_smoothing is not a constant")
    if tanh and softcap <= 0:
        raise Decline("its softcap is not positive")
    return _Site(linear, loss["target"], ignore_index, smoothing, scale, softcap, loss["reduction"])


def _build(site: _Site, emit: Emitter) -> list[Node]:
    linear, target = site.linear, site.target
    # Under autocast, the layer works in the dtype of its result.
    x, weight, bias = (
        linear[name] and emit.cast(linear[name], dtype(linear.node)) for name in ("input", "weight", "bias")
    )
    rows = emit("flatten", emit.pad_rank(x, 2), 0, -2)
    settings = (site.ignore_index, site.label_smoothing, site.scale, site.softcap)
    call = emit(torch.ops.opweld.linear_cross_entropy_forward.default, rows, weight, target, bias, *settings)
    losses, counts = emit.outputs(call)[0], emit("ne", target, site.ignore_index)
    assert_in_range(emit, target, emit.size(weight, 0), "a target of cross_entropy", among=counts)
    if site.reduction == "none":
        return [losses]
    total = emit("sum", losses)
    return [total if site.reduction == "sum" else emit("div", total, emit("sum", counts))]


def _match(anchor: Node, effects: Effects) -> Match | None:
    loss = parse(anchor)
    site = loss and _read(loss)
    if not site:
        return None
    return Match(
        results=[anchor],
        inputs=[*(site.linear[name] for name in ("input", "weight", "bias")), site.target],
        build=partial(_build, site),
        dtype=dtype(site.linear.node),
        features=(shape(site.linear.node)[-1],),
        profit=partial(policy.cross_entropy, logits=elements(site.linear.node)),
    )


REWRITE = Rewrite("cross_entropy", {"cross_entropy"}, _match)
