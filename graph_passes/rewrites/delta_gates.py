"""The decay and the write strength of a gated delta net, with their two projections and a decode step's norm."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    either_order,
    find,
    find_softplus,
    is_channel_vector,
    next_call,
    source,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, hint, is_float, rank, same, same_shape, shape, tensor
from opweld.graph_passes.rewrites.surroundings import AUTOCAST, Surroundings, with_surroundings


@dataclass(frozen=True)
class _Gates:
    """`g = -exp(A_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`"""

    g: Node
    beta: Node
    a: Call
    b: Call
    A_log: Node
    dt_bias: Node


def _projection(node: object) -> Call | None:
    call = find(node, "linear")
    return call if call and call["bias"] is None and is_float(call["weight"]) and rank(call["weight"]) == 2 else None


def _log_of_rate(product: Call | None) -> Node | None:
    for factor, _ in either_order(product):
        if (negation := find(factor, "neg")) and (power := find(negation.input, "exp")):
            return source(power.input)
    return None


def _strength(a: Call) -> tuple[Call, Call] | None:
    """Another projection of the same input and to the same width, and the sigmoid that consumes it."""
    for b in map(_projection, a.input.users):
        alike = b and b.input is a.input and same_shape(b["weight"], a["weight"])
        if b and alike and (sigmoid := next_call(b.node, "sigmoid")):
            return b, sigmoid
    return None


def _read(softplus: Call) -> _Gates | None:
    product = next_call(softplus.node, "mul")
    log_of_rate = _log_of_rate(product)
    for projected, bias in either_order(find(softplus.input, "add")):
        a = _projection(projected)
        fits = a and is_channel_vector(bias, a.node) and is_channel_vector(log_of_rate, a.node)
        if a and fits and product and log_of_rate and (strength := _strength(a)):
            return _Gates(product.node, strength[1].node, a, strength[0], log_of_rate, source(bias))
    return None


def _as_match(site: _Gates, around: Surroundings) -> Match:
    weights = (site.a["weight"], site.b["weight"])
    if around.norm and around.norm.weight is None:
        around = Surroundings(around.x, around.result)

    def build(emit: Emitter) -> list[Node]:
        op = torch.ops.opweld.gdn_norm_gating_proj if around.norm else torch.ops.opweld.gdn_gating_proj
        operands = (around.rows(emit), *weights, emit.vector(site.A_log), emit.vector(site.dt_bias))
        return emit.outputs(emit(op.default, *operands, **around.norm_options(emit)))[-2:]

    streams = all(same(tensor(weight).stride(1), 1) for weight in weights)
    return Match(
        results=[site.g, site.beta],
        inputs=[*around.inputs, *weights, site.A_log, site.dt_bias],
        build=build,
        dtype=dtype(site.a.node),
        features=shape(weights[0]),
        profit=partial(policy.linear, streams=streams, inputs=hint(shape(weights[0])[1])),
        recomputed=around.recomputed,
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    call = find_softplus(anchor)
    site = call and _read(call)
    # As with other linear layers, those that are trained are no site.
    if not site or tensor(site.g).requires_grad or tensor(site.beta).requires_grad:
        return None
    if len({dtype(node) for layer in (site.a, site.b) for node in (layer.node, layer.input, layer["weight"])}) > 1:
        raise Decline(AUTOCAST)
    return with_surroundings(site.a.input, site.g, partial(_as_match, site), adds=False)


REWRITE = Rewrite("linear", {"softplus"}, _match)
