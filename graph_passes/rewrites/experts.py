"""MoE experts in the two loop-free forms, from tokens, expert ids and weights to the weighted sum.

Both work on one row per (token, choice) pair. The grouped form sorts the rows by expert, runs `grouped_mm` twice and
undoes the sort. The batched form gathers each row's weight matrices and runs `bmm` twice.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.channels import common_channels, pairing
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    comes_from,
    either_order,
    find,
    find_output,
    number,
    rounded,
    source,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import (
    Size,
    axis,
    dtype,
    has_shape,
    hint,
    is_float,
    rank,
    same,
    shape,
)
from opweld.graph_passes.matching.views import Permuted, unrepeated, unreshaped
from opweld.graph_passes.rewrites.expert_ids import (
    batched_ids,
    find_lookup,
    inverted,
    may_stray,
    origin,
    sorted_by,
    sorted_by_call,
    uncast,
)
from opweld.graph_passes.rewrites.glu import Gating, find_gating
from opweld.graph_passes.rewrites.range_check import assert_in_range
from opweld.graph_passes.rewrites.surroundings import Surroundings, is_decode_step, with_surroundings


class _Mismatch(Exception):
    """The graph departs from both forms. The message names the step."""


@dataclass(frozen=True)
class _Projection:
    """`rows @ weight[expert].T + bias[expert]`, each row with its own expert."""

    node: Node
    rows: Node
    weight: Permuted
    bias: Node | None


class _Reader:
    """Reads one layer backwards from its sum, checking that every step agrees on the ids and on the order of rows."""

    def __init__(self, terms: Node) -> None:
        self.tokens, self.top_k, self.hidden = shape(terms)
        self.pairs = self.tokens * self.top_k
        self.order: Node | None = None  # the permutation that sorts the rows, in the grouped form
        self.ids: Node | None = None
        self.indexes_bias = False  # whether the grouped form looks up a bias by ids that it has not clamped
        self._expert_counts: list[Size | float | None] = []  # every statement of how many experts there are

        rows, self.weights = self._weighting(self._unsort(terms))
        rows = self._rows(self._unsort(rows))
        self._zeroes_remote = find(rows, "masked_fill") is not None
        self.down = self._projection(rows)
        self.gating = self._gating(self.down.rows)
        projected, self.interleaved = ungated(self.gating, ndim=2)
        self.gate_up = self._projection(projected)
        self.x = self._tokens(self.gate_up.rows)
        if not all(count is not None and count == hint(self.down.weight.shape[0]) for count in self._expert_counts):
            raise _Mismatch("the number of experts")

    def _rows(self, node: Any) -> Node:
        """Looks through reshapes between [pairs, width] and [tokens, top_k, width]."""
        rows = unreshaped(node)
        if not is_float(rows):
            raise _Mismatch("the shape of the rows")
        return rows

    def _unsort(self, node: Node) -> Node:
        call = find(self._rows(node), "index_copy", "getitem", "index_select")
        if not call or self.order or rank(call.node) != 2 or not has_shape(call.node, self.pairs, self.hidden):
            return node
        if call.name == "index_copy":
            fresh = find(call.input, "empty_like", "zeros_like") and axis(call["dim"], 2) == 0
            rows, order = call["source"], call["index"] if fresh else None
        else:
            rows, inverse = find_lookup(call.node) or (node, None)
            order = inverted(inverse)
        self.ids = sorted_by(order)
        if not self.ids or not has_shape(source(order), self.pairs):
            raise _Mismatch("the way the rows are put back in order")
        self.order = source(order)
        return rows

    def _weighting(self, node: Node) -> tuple[Node, Node]:
        product = find(self._rows(node), "mul")
        for rows, weights in either_order(product):
            if not product or not is_float(rows) or not is_float(weights) or not rank(product.node):
                continue
            *leading, width = shape(product.node)
            if same(width, self.hidden) and has_shape(rows, *leading, width) and has_shape(weights, *leading, 1):
                if not self.order:
                    return rows, unreshaped(weights)
                unsorted, index = find_lookup(unreshaped(weights)) or (None, None)
                if unsorted and rank(unsorted) == 1 and source(index) is self.order:
                    return rows, unreshaped(unsorted)
        raise _Mismatch("the weighting")

    def _without_remote(self, node: Node) -> Node:
        """Takes off the zeroing of rows whose id is past the last expert, as the op skips those itself."""
        masking = find(node, "masked_fill")
        if not masking:
            return node
        beyond = find(unreshaped(masking["mask"]), "ge")
        is_zeroing = number(masking["value"]) == 0 and has_shape(masking["mask"], self.pairs, 1)
        if not self.order or not beyond or not is_zeroing or not self._is_sorted_ids(beyond.input):
            raise _Mismatch("the masking of rows")
        self._expert_counts.append(number(beyond["other"]))
        return masking.input

    def _projection(self, node: Node) -> _Projection:
        node = self._without_remote(self._rows(node))
        bias = None
        for product, addend in either_order(find(node, "add")):
            if (lookup := find_lookup(addend)) and rank(lookup[0]) == 2 and has_shape(addend, *shape(node)):
                self._check_row_ids(lookup[1])
                node, bias = product, source(lookup[0])
                break
        call = find(unreshaped(node), "grouped_mm" if self.order else "matmul")
        if not call:
            raise _Mismatch("the step after a projection")
        rows, weight = self._grouped(call) if self.order else self._batched(call)
        self._expert_counts.append(hint(weight.shape[0]))
        if not has_shape(node, self.pairs, weight.shape[1]) and not has_shape(node, *shape(call.node)):
            raise _Mismatch("the shape of a projection")
        return _Projection(call.node, rows, weight, bias)

    def _grouped(self, call: Call) -> tuple[Node, Permuted]:
        ends = find(call["offs"], "cumsum")
        counts = ends and find(uncast(ends.input), "histc")
        if not counts or call["bias"] is not None or rank(call.input) != 2 or rank(call["other"]) != 3:
            raise _Mismatch("the offsets of `grouped_mm`")
        counted = uncast(counts.input)
        last = number(counts["max"])
        if not (self._is_ids(counted) or self._is_sorted_ids(counted)) or number(counts["min"]) != 0 or last is None:
            raise _Mismatch("the count of rows per expert")
        self._expert_counts += [number(counts["bins"]), last + 1]
        return call.input, Permuted.of(call["other"]).transposed

    def _batched(self, call: Call) -> tuple[Node, Permuted]:
        for gathered, column, transposed in ((call.input, call["other"], False), (call["other"], call.input, True)):
            matrices = Permuted.of(gathered)
            lookup = find_lookup(matrices.node)
            if not lookup or rank(lookup[0]) != 3 or matrices.order[0] != 0:
                continue
            weight = Permuted.of(lookup[0], matrices.order)
            weight = weight.transposed if transposed else weight
            width = weight.shape[2]
            rows = _with_shape(column, self.pairs, width)
            if rows and has_shape(column, self.pairs, *((1, width) if transposed else (width, 1))):
                self._check_row_ids(lookup[1])
                return rows, weight
        raise _Mismatch("the operands of `bmm`")

    def _is_ids(self, node: Node) -> bool:
        return self.ids is not None and origin(node) is origin(self.ids) and has_shape(node, self.pairs)

    def _is_sorted_ids(self, node: Any) -> bool:
        sort = find_output(node, 0, "sort")
        if sort:
            return sorted_by_call(sort) is self.ids
        lookup = find_lookup(node)
        return lookup is not None and self._is_ids(lookup[0]) and source(lookup[1]) is self.order

    def _check_row_ids(self, node: Node) -> None:
        """`node` must give each row's expert."""
        if not self.order:
            self.ids = self.ids or source(node)
            if source(node) is not self.ids or not has_shape(node, self.pairs):
                raise _Mismatch("the ids that select the weights")
            return
        clamp = find(node, "clamp")
        if clamp and clamp["min"] is None and self._zeroes_remote:  # it keeps the lookup for those rows in bounds
            last = number(clamp["max"])
            self._expert_counts.append(None if last is None else last + 1)
            node = clamp.input
        else:
            self.indexes_bias = True
        if not self._is_sorted_ids(node):
            raise _Mismatch("the ids that select the bias")

    def _gating(self, node: Node) -> Gating:
        if gating := find_gating(node):
            return gating
        raise Decline("the experts' activation is not a gated SiLU or GELU")

    def _tokens(self, node: Node) -> Node:
        rows = self._without_remote(node)
        if self.order:
            x, index = find_lookup(rows) or (None, None)
            token = find(index, "floordiv")
            if not token or source(token.input) is not self.order or number(token["other"]) != hint(self.top_k):
                x = None
        else:
            x = unrepeated(rows, 0) or rows
        if not x or not has_shape(x, self.tokens, self.gate_up.weight.shape[2]):
            raise _Mismatch("the way the tokens are copied to rows")
        return source(x)


def ungated(gating: Gating, ndim: int) -> tuple[Node, bool]:
    """The projection that gate and up are cut from, and whether they alternate in it."""
    base, parts = common_channels(gating.gate, gating.up) or (None, [])
    layout, covered = (base and pairing(*parts)) or (None, None)
    if not base or rank(base) != ndim or covered != range(hint(shape(base)[-1])):
        raise Decline("gate and up are not the two halves of one projection, gate first")
    return base, layout == "interleaved"


def _with_shape(node: Node, *sizes: Size) -> Node | None:
    """The tensor of this shape that `node` is a reshape of."""
    while not has_shape(node, *sizes):
        call = find(node, "reshape", "getitem")
        if not call or unreshaped(call.input) is not unreshaped(node):
            return None
        node = call.input
    return node


def _match(anchor: Node, effects: Effects) -> Match | None:
    total = parse(anchor)
    if not total or not is_float(total.input) or rank(total.input) != 3 or rank(anchor) != 2:
        return None
    if axis(total["dim"], 3) != 1 or not is_float(anchor):
        return None
    try:
        layer = _Reader(total.input)
    except _Mismatch as mismatch:
        if comes_from(total.input, ("grouped_mm",), within=7):
            raise Decline(f"{mismatch} is not in a form that opweld knows") from None
        return None
    assert layer.ids is not None
    experts, _, width = layer.down.weight.shape
    ids = origin(layer.ids)
    if layer.order:
        strays = layer.indexes_bias and may_stray(ids, experts, effects)
    else:
        ids, strays = batched_ids(ids, experts, effects)
    precision = dtype(layer.down.node)  # under autocast, not that of the operands
    if dtype(layer.gate_up.node) != precision:
        raise Decline("its two projections differ in dtype")
    projections = (layer.gate_up, layer.down)

    def operands(emit: Emitter) -> tuple[Any, ...]:
        def by_token(node: Node) -> Node:
            return node if has_shape(node, layer.tokens, layer.top_k) else emit("reshape", node, -1, hint(layer.top_k))

        if strays:
            assert_in_range(emit, ids, hint(experts), "the id of an expert", start=-hint(experts))
        return (
            *(projection.weight.build(emit, precision) for projection in projections),
            by_token(layer.weights),
            by_token(emit("remainder", ids, hint(experts)) if strays and not layer.order else ids),
            *(projection.bias and emit.cast(projection.bias, precision) for projection in projections),
            *layer.gating.options,
            layer.interleaved,
        )

    def build(around: Surroundings, emit: Emitter) -> list[Node]:
        if not around.norm and not around.residual:
            return [emit(torch.ops.opweld.fused_moe.default, emit.cast(layer.x, precision), *operands(emit))]
        step = (around.rows(emit), *operands(emit), around.residual and emit.reshape(around.residual, layer.x))
        out = emit(torch.ops.opweld.fused_moe_step.default, *step, **around.norm_options(emit))
        return [emit.reshape(out, around.result)]

    def match(around: Surroundings) -> Match:
        parameters = [node for projection in projections for node in (projection.weight.node, projection.bias)]
        inputs, features = (
            [*around.inputs, layer.weights, ids, *parameters],
            (layer.top_k, experts, layer.hidden, width),
        )
        rule = policy.saves_launches
        return Match(
            [around.result], inputs, partial(build, around), precision, features, rule, recomputed=around.recomputed
        )

    result = rounded(anchor)
    if is_decode_step(layer.x, result) and dtype(layer.x) == dtype(result) == precision:
        return with_surroundings(layer.x, result, match, adds=True)
    return match(Surroundings(layer.x, result))


REWRITE = Rewrite("moe", {"sum"}, _match)
