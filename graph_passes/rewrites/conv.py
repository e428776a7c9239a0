"""The short depthwise causal convolution of linear attention, with its SiLU and the history that a cache keeps."""

import operator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.channels import last_axis_index
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.layouts import observes_layout
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import along_last_axis, find, next_call, rounded, source, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import (
    Size,
    at_most,
    dtype,
    has_shape,
    hint,
    is_float,
    rank,
    same,
    scalar,
    shape,
    tensor,
)

_ops = torch.ops.opweld


@dataclass(frozen=True)
class _Conv:
    """`result` is the causal convolution of `x`, less its first `skipped` columns. `cuts` are the slices on the way."""

    call: Call
    x: Node
    result: Node
    skipped: Size
    activation: str | None = None
    cuts: tuple[Node, ...] = ()

    @property
    def ends_with_x(self) -> bool:
        return same(self.skipped + shape(self.result)[2], shape(self.x)[2])

    @property
    def precision(self) -> torch.dtype:
        if dtype(self.x) == dtype(self.result):
            return dtype(self.x)
        return torch.promote_types(dtype(self.call.node), dtype(self.result))

    def filter(self, emit: Emitter) -> tuple[Node, Node | None]:
        return emit("squeeze", self.call["weight"], 1), self.call["bias"]


def _single(argument: object) -> object:
    """A convolution takes each of its settings alone, or in a list with one for each axis."""
    return scalar(argument[0] if isinstance(argument, list | tuple) and len(argument) == 1 else argument)


def _dropped_columns(node: Node) -> Size | None:
    """How many of its operand's first columns a slice leaves out, if it takes the first or the last ones."""
    call = parse(node)
    picked = last_axis_index(call["index"], 3) if call and call.name == "getitem" and is_float(call.input) else None
    if not call or not isinstance(picked, slice) or picked.step is not None:
        return None
    if picked.start in (None, 0):
        return 0
    return shape(call.input)[2] - shape(node)[2] if picked.stop is None else None


def _shows_gaps(site: _Conv, effects: Effects) -> bool:
    """Whether the result is a slice whose strides the program can see. The op's result is dense."""
    views = [alias for alias in effects.aliases(site.result) if alias >= site.result]
    return site.result in site.cuts and any(observes_layout(user) for view in views for user in view.users)


def _read(call: Call, effects: Effects) -> _Conv | None:
    x, weight = source(call.input), call["weight"]
    if not is_float(x) or rank(x) != 3 or not has_shape(weight, shape(x)[1], 1, shape(weight)[2]):
        return None
    reach, padding = shape(weight)[2] - 1, _single(call["padding"])
    if [_single(call[name]) for name in ("stride", "dilation", "groups")] != [1, 1, hint(shape(x)[1])]:
        return None
    if padding not in (0, hint(reach)):
        return None
    site, found = _Conv(call, x, call.node, reach if padding == 0 else 0), None
    while True:
        found = site if site.ends_with_x and not _shows_gaps(site, effects) else found
        step = next_call(site.result, "getitem", "silu")
        if step and step.name == "silu" and not site.activation:
            site = replace(site, result=step.node, activation="silu")
        elif step and (dropped := _dropped_columns(step.node)) is not None:
            site = replace(site, result=step.node, skipped=site.skipped + dropped, cuts=(*site.cuts, step.node))
        else:
            break
    return replace(found, result=rounded(found.result)) if found and dtype(rounded(found.result)) == dtype(x) else found


def _history_and_tokens(site: _Conv) -> tuple[Node, Node] | None:
    """The parts of `cat((history, x))`, if the convolution is kept for the columns of `x` alone."""
    joined = find(site.x, "cat")
    if (
        not joined
        or joined.node is not site.x
        or not along_last_axis(joined)
        or not isinstance(joined.input, list | tuple)
    ):
        return None
    if [(rank(part), dtype(part)) for part in joined.input] != [(3, site.precision)] * 2:
        return None
    history, x = joined.input
    reaches = hint(shape(site.call["weight"])[2]) - 1 <= hint(site.skipped)
    return (history, x) if reaches and same(shape(history)[2], site.skipped) else None


def _write_back(site: _Conv, history: Node, effects: Effects) -> Call | None:
    """`history.copy_(joined[..., -columns:])`"""
    for copy in map(parse, history.users):
        if copy and copy.name == "copy" and copy.input is history and effects.writes(copy.node):
            tail = find(copy["value"], "getitem")
            dropped = _dropped_columns(tail.node) if tail and strip(tail.input) is strip(site.x) else None
            if tail and dropped is not None and same(dropped + shape(history)[2], shape(site.x)[2]):
                return copy if has_shape(tail.node, *shape(history)) else None
    return None


def _latest_columns(emit: Emitter, history: Node, x: Node) -> Node:
    """The end of `cat((history, x))`. That would copy all of `x`, and slicing `x` would compile anew for few tokens."""
    columns = hint(shape(history)[2])
    places = emit(operator.add, emit(torch.arange, columns, device=tensor(x).device), emit.size(x, 2))
    old = emit("index_select", history, 2, emit("clamp", places, max=columns - 1))
    new = emit("index_select", x, 2, emit("clamp", emit("sub", places, columns), min=0))
    return emit(torch.where, emit("lt", places, columns), old, new)


def _build(site: _Conv, x: Node, history: Node | None, emit: Emitter) -> list[Node]:
    y = emit(_ops.causal_conv1d.default, emit.cast(x, site.precision), *site.filter(emit), history, site.activation)
    skipped = 0 if history else hint(site.skipped)
    return [emit(operator.getitem, y, (..., slice(skipped, None))) if skipped else y]


def _build_update(site: _Conv, x: Node, history: Node, emit: Emitter) -> list[Node]:
    if at_most(shape(x)[2], policy.FEW_QUERIES):  # It takes a sequence's tokens one after another.
        y = emit.keep(emit(_ops.causal_conv1d_update.default, x, history, *site.filter(emit), site.activation))
    else:
        (y,) = _build(site, x, history, emit)
        emit.keep(emit("copy_", history, _latest_columns(emit, history, x)))
    return [y, history]


def _as_match(site: _Conv, x: Node, history: Node | None = None) -> Match:
    weight = site.call["weight"]
    by_token = same(tensor(x).stride(1), 1) or at_most(shape(x)[2], policy.FEW_QUERIES)
    return Match(
        results=[site.result],
        inputs=[x, history, weight, site.call["bias"]],
        build=partial(_build, site, x, history),
        dtype=site.precision,
        features=[*shape(weight), shape(x)[1], site.skipped],
        profit=partial(policy.conv, by_token=by_token),
        recomputed=[site.x] if history else (),
        any_size=site.cuts,
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    call = parse(anchor)
    site = call and _read(call, effects)
    if not site:
        return None
    whole, parts = _as_match(site, site.x), _history_and_tokens(site)
    if not parts:
        return whole if _single(site.call["padding"]) and same(site.skipped, hint(site.skipped)) else None
    history, x = parts
    reading = _as_match(site, x, history).or_else(whole)
    copy = _write_back(site, history, effects)
    if not copy or tensor(site.result).requires_grad:
        return reading
    return replace(
        reading,
        results=[site.result, copy.node],
        build=partial(_build_update, site, x, history),
        fallback=reading,
        updates=[copy.node],
        any_size=[*site.cuts, strip(copy["value"])],
    )


REWRITE = Rewrite("conv", {"conv1d"}, _match)
