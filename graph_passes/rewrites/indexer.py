"""The lightning indexer: the top-k over the keys of a sum over heads of `weights * relu(q . k)`, under masks."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, name_of, parse
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    along_last_axis,
    consumers,
    either_order,
    find,
    number,
    source,
    split_scale,
    strip,
    upstream,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import (
    axis,
    dtype,
    has_shape,
    is_float,
    is_tensor,
    rank,
    same,
    same_shape,
    same_sizes,
    scalar,
    shape,
    tensor,
    value,
)
from opweld.graph_passes.matching.views import Permuted, reshape_operand, unexpanded, unreshaped
from opweld.graph_passes.rewrites.unordered import is_order_unseen
from opweld.graph_passes.rewrites.visibility import Visibility

KIND = "sparse_attention"
_MOST_STEPS = 12
"""From the product of queries and keys to the top-k."""
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")


@dataclass
class _Scores:
    q: Permuted
    """[B, S, heads, D]"""
    k: Permuted
    """[B, keys, D]"""
    weights: Node | None
    """Any shape with an element for each query and head."""
    scale: float
    product: Node
    masks: list[tuple[Node, bool]]
    """Each with the value that it has at a key which is seen."""
    bias: Node | None


def _read(topk: Call) -> _Scores | None:
    if not is_float(topk.input) or rank(topk.input) != 3 or not along_last_axis(topk) or not scalar(topk["largest"]):
        return None
    node, masks = topk.input, []
    while step := _masking(node):
        node = step[0]
        masks.append(step[1:])
    readings = ((scores, bias) for scores, bias in either_order(find(node, "add")) if is_float(bias))
    for scores, bias in ((node, None), *readings):
        if is_float(scores) and same_shape(scores, topk.input) and (site := _summed_heads(scores)):
            site.masks, site.bias = masks, bias and unexpanded(bias)
            return site
    return None


def _masking(node: Node) -> tuple[Node, Node, bool] | None:
    steps = []
    if call := find(node, "masked_fill"):
        steps = [(call.input, call["value"], call["mask"], False)]
    elif call := find(node, "where"):
        steps = [
            (call.input, call["other"], call["condition"], True),
            (call["other"], call.input, call["condition"], False),
        ]
    for scores, fill, mask, wanted in steps:
        if is_float(scores) and same_shape(scores, node) and number(fill) == -math.inf:
            return scores, mask, wanted
    return None


def _summed_heads(scores: Node) -> _Scores | None:
    (batch, queries, keys), (node, outer) = shape(scores), split_scale(scores)
    terms: list[tuple[Node, Node | None, bool]] = []
    if product := find(unreshaped(node), "matmul"):
        terms = [(product["other"], product.input, True)]
    elif (total := find(unreshaped(node), "sum")) and is_tensor(total.input) and axis(total["dim"], 4) == 2:
        terms = [(total.input, None, False), *((*pair, False) for pair in either_order(find(total.input, "mul")))]
    for term, weights, is_row in terms:
        if not is_float(term) or rank(term) != 4 or not has_shape(term, batch, queries, heads := shape(term)[2], keys):
            continue
        axes = (1, heads) if is_row else (heads, 1)
        if weights is not None and not (is_float(weights) and has_shape(weights, batch, queries, *axes)):
            continue
        term, middle = split_scale(term)
        if relu := find(term, "relu"):
            qk, inner = split_scale(relu.input)
            if inner > 0 and (operands := _operands(qk)) and same(operands[0].shape[2], heads):
                return _Scores(*operands, weights, outer * middle * inner, strip(qk), [], None)
    return None


def _operands(qk: Node) -> tuple[Permuted, Permuted] | None:
    """If all the heads of a query meet the same keys."""
    if call := find(qk, "matmul"):
        q, k = call.input, _shared_keys(Permuted.of(call["other"]))
    elif (call := find(qk, "einsum")) and _is_scoring(call["equation"]):
        q, k = call["operands"][0], Permuted.of(call["operands"][1])
    else:
        return None
    if not k or rank(q) != 4 or not same_sizes(shape(q)[:3], shape(qk)[:3]):
        return None
    return (Permuted.of(q), k) if same_sizes(k.shape, (shape(qk)[0], shape(qk)[3], shape(q)[3])) else None


def _shared_keys(right: Permuted) -> Permuted | None:
    """[B, keys, D], from a product's right operand of [B, 1, D, keys] that has had its unit axis put in."""
    if len(right.order) != 4 or not same(right.shape[1], 1) or not (keys := reshape_operand(right.node)):
        return None
    (batch, unit, size, length), sizes = right.order, shape(right.node)
    order = [dim - (dim > unit) for dim in (batch, length, size)]
    return Permuted.of(keys, order) if has_shape(keys, *sizes[:unit], *sizes[unit + 1 :]) else None


def _is_scoring(equation: object) -> bool:
    letters = equation.replace(" ", "") if isinstance(equation, str) else ""
    return [letters.index(letter) for letter in letters] == list(map("bshd,btd->bsht".index, "bshd,btd->bsht"))


def _precision(site: _Scores) -> torch.dtype:
    """Operands that were upcast need not be, since the products of 16-bit numbers are exact."""
    stored = {dtype(site.q.node), dtype(site.k.node)}
    return stored.pop() if len(stored) == 1 and dtype(site.product) == torch.float32 else dtype(site.product)


def _build(site: _Scores, seen: Visibility, topk: Call, outputs: list[int], sorts: bool, emit: Emitter) -> list[Node]:
    q, k = (emit("detach", operand.build(emit, _precision(site))) for operand in (site.q, site.k))
    rows = [emit.size(q, dim) for dim in range(3)]
    if site.weights is None:
        weights = emit("new_full", q, rows, site.scale, dtype=torch.float32)
    else:
        weights = emit("reshape", emit("detach", source(site.weights)), rows)
        weights = weights if site.scale == 1 else emit("mul", emit.cast(weights, torch.float32), site.scale)
    starts, ends = (seen.limits(emit, upper, q, emit.size(k, 1)) for upper in (False, True))
    mask = seen.mask(emit)
    if site.bias:
        bias = emit.pad_rank(emit("detach", site.bias), 3)
        mask = emit(torch.where, mask, bias, -math.inf) if mask else bias
    scores, indices = emit.outputs(
        emit(torch.ops.opweld.indexer_topk.default, q, k, weights, topk["k"], starts, ends, mask)
    )
    if sorts:
        scores, order = emit.outputs(emit(torch.sort, scores, dim=-1, descending=True, stable=True))
        indices = emit("gather", indices, -1, order)
    return [(scores, indices)[output] for output in outputs]


def _match(anchor: Node, effects: Effects) -> Match | None:
    if not (topk := parse(anchor)) or not (site := _read(topk)):
        return None
    items = [
        item for item in map(parse, sorted(anchor.users)) if item and item.name == "getitem" and is_tensor(item.node)
    ]
    if not items or len(items) < len(anchor.users):
        raise Decline("the pair that its top-k returns is passed on whole")
    results = [item.node for item in items]
    for result in results:
        if tensor(result).requires_grad and any(name_of(user) not in _COMPARISONS for user in consumers(result)):
            raise Decline("its scores need a gradient")
    seen = Visibility(site.q.shape[1], site.k.shape[1])
    for mask, wanted in site.masks:
        seen.add(mask, wanted, effects)
    sorts = bool(scalar(topk["sorted"])) and not is_order_unseen(results, effects)
    masks = [mask for mask, _ in site.masks]
    return Match(
        results=results,
        inputs=[site.q.node, site.k.node, site.weights and source(site.weights), site.bias, *masks, *seen.nodes],
        build=partial(_build, site, seen, topk, [item["index"] for item in items], sorts),
        dtype=_precision(site),
        features=site.q.shape[2:],
        profit=policy.saves_launches,
        any_size=[anchor],
    )


def _read_sizes_off_operands(editor: Editor) -> None:
    """Models ask the scores for the number of keys, which would keep them alive."""
    for anchor in [node for node in editor.graph.nodes if name_of(node) == "topk"]:
        if (topk := parse(anchor)) and (site := _read(topk)):
            steps = {site.product}
            for node in sorted(upstream(topk.input, _MOST_STEPS)):
                if is_tensor(node) and (node in steps or not steps.isdisjoint(node.all_input_nodes)):
                    steps.add(node)
                    for user in [user for user in node.users if name_of(user) == "size"]:
                        _read_size_off(user, (site.q.node, site.k.node), editor)


def _read_size_off(size: Node, operands: tuple[Node, Node], editor: Editor) -> None:
    for reader in list(size.users) if isinstance(value(size), torch.Size) else [size]:
        if name_of(reader) in ("size", "getitem") and isinstance(wanted := value(reader), int | torch.SymInt):
            places = ((node, dim) for node in operands for dim, own in enumerate(shape(node)) if same(own, wanted))
            if place := next(places, None):
                with editor.emitting(reader, place[0]) as emit:
                    reader.replace_all_uses_with(emit("size", *place))
                editor.prune([reader])


REWRITE = Rewrite(KIND, {"topk"}, _match, prepare=_read_sizes_off_operands)
