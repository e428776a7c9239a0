"""The mixing of residual streams after a block: `post[..., None] * update[..., None, :] + comb.mT @ streams`."""

from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import either_order, find, source
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, has_shape, is_float, rank, same_shape, shape, tensor
from opweld.graph_passes.matching.views import permutation, reshape_operand


def _untransposed(node: Node) -> Node | None:
    operand, order = permutation(source(node)) or (None, [])
    *leading, rows, columns = range(rank(node))
    return operand if order == [*leading, columns, rows] else None


def _unsqueezed(node: Node) -> Node | None:
    """The tensor that `node` gives a last axis of size one."""
    operand = reshape_operand(source(node))
    return operand if operand and has_shape(operand, *shape(node)[:-1]) else None


def _unrounded(node: Node, precision: torch.dtype) -> Node:
    """A cast to the streams' dtype and back would be a launch between two ops."""
    cast = parse(node)
    is_round_trip = cast and cast.name == "cast" and dtype(source(cast.input)) == dtype(node) == precision
    return source(cast.input) if cast and is_round_trip else source(node)


def _fits(node: Any, *sizes: Any) -> bool:
    return is_float(node) and has_shape(node, *sizes)


def _match(anchor: Node, effects: Effects) -> Match | None:
    for spread, mixed in either_order(parse(anchor)):
        product, outer = find(mixed, "matmul"), find(spread, "mul")
        if not product or not outer or not is_float(anchor) or rank(anchor) < 3:
            continue
        *tokens, count, channels = shape(anchor)
        streams = product["other"]
        if not same_shape(streams, anchor) or not _fits(product.input, *tokens, count, count):
            continue
        for post, update in either_order(outer):
            fits = _fits(post, *tokens, count, 1) and _fits(update, *tokens, 1, channels)
            if fits and (match := _as_match(anchor, source(streams), source(update), post, product.input)):
                return match
    return None


def _as_match(result: Node, streams: Node, update: Node, post: Node, mixing: Node) -> Match | None:
    comb, gates = _untransposed(mixing), _unsqueezed(post)
    if comb is None or gates is None:
        return None
    if tensor(result).requires_grad:
        raise Decline(policy.NEEDS_GRADIENT)
    comb, gates = (_unrounded(node, dtype(result)) for node in (comb, gates))

    def build(emit: Emitter) -> list[Node]:
        operands = (emit.cast(streams, dtype(result)), emit("squeeze", update, -2), gates, comb)
        return [emit(torch.ops.opweld.hyper_mix.default, *operands)]

    return Match(
        results=[result],
        inputs=[streams, update, gates, comb],
        build=build,
        dtype=dtype(streams),
        features=shape(result)[-2:],
        profit=policy.saves_launches,
    )


REWRITE = Rewrite("hyper_connection", ("add",), _match)
