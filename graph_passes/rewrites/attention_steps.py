"""Reads written-out attention backwards: value product, softmax, sinks, masks, softcap, scale, score product."""

import string
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import Call, spelling_of
from opweld.graph_passes.matching.effects import nodes_in
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.patterns import (
    along_last_axis,
    comes_from,
    consumers,
    either_order,
    find,
    find_reduction,
    number,
    split_constant,
    split_scale,
    strip,
)
from opweld.graph_passes.matching.values import (
    Size,
    dtype,
    has_shape,
    is_float,
    rank,
    same,
    same_shape,
    same_sizes,
    scalar,
    shape,
)
from opweld.graph_passes.matching.views import Permuted, reshape_operand, unexpanded
from opweld.graph_passes.rewrites.attention_masks import Mask, Window, as_stored

DROPOUT_VARIES = "its rate of dropout is not a constant"

_PRODUCTS = ("matmul", "baddbmm", "einsum")
_STEPS_TO_PRODUCT = 8


@dataclass
class Attention:
    """`result` is `attention(q, k, v).permute(result_order)`, the operands being [..., length, head size]."""

    result: Node
    result_order: tuple[int, ...]
    q: Permuted
    k: Permuted
    v: Permuted
    scale: float
    masks: list[Mask] = field(default_factory=list)  # the last one applied comes first
    window: Window = Window()  # noqa: RUF009  (a tuple)
    by_hand: bool = True
    softcap: float = 0.0
    dropout_p: float = 0.0
    sinks: Node | None = None
    score_dtype: torch.dtype | None = None
    folded_heads: Size = 1  # for 3-D tensors: their first axis is batch * this


def read_written_out(product: Call) -> Attention | None:
    for weights, v, result_order in _value_products(product):
        reader = _Reader()
        if scores := reader.softmax_input(weights):
            return reader.attention(scores, product.node, result_order, v)
    return None


class _Reader:
    def __init__(self) -> None:
        self.objections: list[str] = []  # held back until it is clear that this is attention at all
        self.frames: list[tuple[Size, ...]] = []  # the shapes that the scores are viewed in
        self.masks: list[Mask] = []
        self.sinks: Node | None = None
        self.dropout_p = 0.0

    def softmax_input(self, weights: Node) -> Node | None:
        node = self._unfolded(weights)
        if dropout := find(node, "dropout"):
            if (rate := number(dropout["p"])) is None or scalar(dropout["training"]) is not True:
                self.objections.append(DROPOUT_VARIES)
            self.dropout_p = rate or 0.0
            node = self._unfolded(dropout.input)
        step = find(node, "mul", "div", "masked_fill", "where")
        if step and comes_from(node, ("softmax",), within=2) and comes_from(node, _PRODUCTS, _STEPS_TO_PRODUCT):
            raise Decline(f"its weights go through `{spelling_of(step.node)}` after the softmax")

        cut = find(node, "getitem")
        has_sinks = cut is not None and cut["index"] in ((..., slice(None, -1)), (*[slice(None)] * 3, slice(None, -1)))
        softmax = find(cut.input if cut and has_sinks else node, "softmax")
        if not softmax or not along_last_axis(softmax):
            return None
        scores = _without_max_shift(softmax.input)
        return self._without_sinks(scores) if has_sinks else scores

    def attention(self, node: Node, result: Node, result_order: tuple[int, ...], v: Permuted) -> Attention | None:
        node, scale = self._without_masks(node)
        softcap = 0.0
        if tanh := find(node, "tanh"):
            softcap = scale
            node, inner_scale = split_scale(tanh.input)
            scale *= inner_scale

        product = find(self._unfolded(node), *_PRODUCTS)
        operands = product and _score_operands(product)
        if not product or not operands:
            if comes_from(node, _PRODUCTS, within=3) and rank(node) > 2:
                raise Decline(f"its scores go through a `{spelling_of(strip(node))}` that the op has no option for")
            return None
        if product.name == "baddbmm":
            scale = self._take_baddbmm(product, scale, capped=tanh is not None)
        (q, q_scale), (k, k_scale) = map(_without_scale, operands)
        if tanh and softcap == 0:
            self.objections.append("its scale is not positive")
        heads = self._folded_heads(product.node)
        if self.objections:
            raise Decline(self.objections[0])
        site = Attention(result, result_order, q, k, v, scale * q_scale * k_scale, self.masks, softcap=softcap)
        site.sinks, site.score_dtype, site.folded_heads = self.sinks, dtype(product.node), heads
        site.dropout_p = self.dropout_p
        return site

    def _unfolded(self, node: Node) -> Node:
        """Looks through views between [batch * heads, Q, K] and [batch, heads, Q, K]."""
        while True:
            node = strip(node)
            self.frames.append(shape(node))
            operand = reshape_operand(node)
            if not operand or {rank(node), rank(operand)} != {3, 4}:
                return node
            if not same_sizes(shape(node)[-2:], shape(operand)[-2:]):
                return node
            node = operand

    def _folded_heads(self, product: Node) -> Size:
        unfolded = [frame for frame in self.frames if len(frame) == 4]
        if len({len(self.frames[0]), rank(product)}) > 1:
            self.objections.append("its two products differ in rank")
        elif any(not same_sizes(frame[:3], unfolded[0][:3]) for frame in unfolded):
            self.objections.append("its scores are broadcast or regrouped midway")
        return unfolded[0][1] if unfolded else 1

    def _without_sinks(self, node: Node) -> Node | None:
        """One more column of scores, constant for each head, that takes its share of the softmax and is dropped."""
        cat = find(node, "cat")
        if not cat or not along_last_axis(cat) or len(nodes_in(cat.input)) != 2 or rank(cat.node) != 4:
            return None
        scores, column = cat.input
        self.sinks, heads = unexpanded(column), shape(scores)[1]
        if not (has_shape(self.sinks, 1, heads, 1, 1) or has_shape(self.sinks, heads, 1, 1)):
            self.objections.append("its sinks are not one number per head")
        return scores if same(shape(column)[-1], 1) else None

    def _without_masks(self, node: Node) -> tuple[Node, float]:
        """The scores before masking and scaling, and their scale. A factor applied after a mask scales that too."""
        scale = 1.0
        while True:
            node, factor = split_scale(self._unfolded(node))
            scale *= factor
            step = _masking(node := self._unfolded(node))
            if step:
                node = step[0]
                self.masks.append(step[1].scaled(scale))
            elif factor == 1:
                return node, scale

    def _take_baddbmm(self, product: Call, scale: float, *, capped: bool) -> float:
        alpha, beta = number(product["alpha"]), number(product["beta"])
        if alpha is None or beta is None:
            raise Decline("its scale is not a constant")
        if beta != 0:
            if capped:
                self.objections.append("it adds a bias before the softcap")
            self.masks.append(Mask.additive(product.input, product.node).scaled(scale * beta))
        return scale * alpha


def _without_max_shift(node: Node) -> Node:
    """`x`, if `node` is `x - x.max()`, which a softmax cannot tell apart."""
    shift = find(node, "sub")
    if not shift:
        return node
    detached = find(shift["other"], "detach")
    maximum = find_reduction(detached.input if detached else shift["other"], "amax")
    return shift.input if maximum and strip(maximum.input) is strip(shift.input) else node


def _masking(node: Node) -> tuple[Node, Mask] | None:
    """The scores and the mask, if `node` applies one."""

    def are_scores(operand: Any) -> bool:
        return is_float(operand) and same_shape(operand, node) and comes_from(operand, _PRODUCTS, _STEPS_TO_PRODUCT)

    if (call := find(node, "masked_fill")) and are_scores(call.input) and (fill := number(call["value"])) is not None:
        return call.input, Mask.boolean(call["mask"], node, keeps=False, fill=as_stored(fill, dtype(call.node)))
    if call := find(node, "where"):
        for scores, other, keeps in ((call.input, call["other"], True), (call["other"], call.input, False)):
            if are_scores(scores) and (fill := number(other)) is not None:
                fill = as_stored(fill, dtype(call.node))
                return scores, Mask.boolean(call["condition"], node, keeps=keeps, fill=fill)
    for scores, bias in either_order(find(node, "add")):
        if is_float(bias) and are_scores(scores):
            return scores, Mask.additive(bias, node)
    return None


def _without_scale(operand: Permuted) -> tuple[Permuted, float]:
    """Folds in `q * scale`, unless something else needs that product anyway."""
    scaled = split_constant(operand.node, "mul")
    if scaled and strip(operand.node) is operand.node and len(consumers(operand.node)) == 1:
        return Permuted.of(scaled[0], operand.order), scaled[1]
    return operand, 1.0


def _value_products(call: Call) -> list[tuple[Node, Permuted, tuple[int, ...]]]:
    """Each way to read `call` as `(weights @ v).permute(order)`."""
    if call.name == "matmul":
        if not is_float(call.node) or min(rank(call.input), rank(call["other"])) < 2:
            return []
        return [(call.input, Permuted.of(call["other"]), tuple(range(rank(call.node))))]
    readings = []
    inputs, output = _subscripts(call)
    for (weights, weight_axes), (v, v_axes) in (inputs, inputs[::-1]) if inputs else ():
        *batch, query, key = list(weight_axes)
        channel = [axis for axis in v_axes if axis not in weight_axes]
        canonical = [*batch, query, *channel]
        values = _arranged(v, v_axes, [*batch, key, *channel])
        if values and len(channel) == 1 and sorted(output) == sorted(canonical):
            readings.append((weights, values, tuple(canonical.index(axis) for axis in output)))
    return readings


def _score_operands(call: Call) -> tuple[Permuted, Permuted] | None:
    """`q` and `k`, if `call` multiplies `q @ k.mT`."""
    if call.name != "einsum":
        q, k = (call["batch1"], call["batch2"]) if call.name == "baddbmm" else (call.input, call["other"])
        return (Permuted.of(q), Permuted.of(k).transposed) if min(rank(q), rank(k)) >= 2 else None
    inputs, output = _subscripts(call)
    for (q, q_axes), (k, k_axes) in (inputs, inputs[::-1]) if inputs else ():
        *batch, query, key = list(output)
        channel = [axis for axis in q_axes if axis not in output]
        q_view, k_view = _arranged(q, q_axes, [*batch, query, *channel]), _arranged(k, k_axes, [*batch, key, *channel])
        if len(channel) == 1 and q_view and k_view:
            return q_view, k_view
    return None


def _arranged(node: Node, axes: str, wanted: list[str]) -> Permuted | None:
    return Permuted.of(node, [axes.index(axis) for axis in wanted]) if sorted(axes) == sorted(wanted) else None


def _subscripts(einsum: Call) -> tuple[list[tuple[Node, str]], str]:
    """The two operands of an einsum with a letter for each axis, and the output's letters. Empty if it is unusual."""
    equation, operands = einsum["equation"], einsum["operands"]
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return [], ""
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = []
    for term, node in zip(
        equation.replace(" ", "").replace("->", ",").split(","), (*operands, einsum.node), strict=True
    ):
        elided = rank(node) - len(term.replace("...", ""))
        terms.append(term.replace("...", spare[:elided][::-1]))
    if any(len(set(term)) != len(term) or len(term) < 2 for term in terms):
        return [], ""
    return list(zip(operands, terms, strict=False)), terms[2]
