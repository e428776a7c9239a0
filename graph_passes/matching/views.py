"""Sees through the calls that rearrange a tensor: reshapes, permutations, broadcasts, repeats and channel slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import along_last_axis, find, is_basic_index, source, strip
from opweld.graph_passes.matching.values import (
    Size,
    axis,
    dtype,
    has_shape,
    hint,
    is_tensor,
    rank,
    same,
    same_sizes,
    scalar,
    shape,
    tensor,
    value,
)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def reshape_operand(node: object) -> Node | None:
    """The operand of a call that keeps all elements in their order: a view, an unsqueeze, `x[:, None]`..."""
    call = parse(node)
    if not call or not is_tensor(call.node) or not is_tensor(operand := call.arguments.get("input")):
        return None
    if call.name == "reshape":
        keeps = dtype(call.node) == dtype(operand)
    else:
        keeps = call.name == "getitem" and is_basic_index(call["index"])
        keeps = keeps and same(tensor(call.node).numel(), tensor(operand).numel())
    return operand if keeps else None


def unreshaped(argument: Any) -> Any:
    """Like `strip`, and through reshapes too. The caller compares shapes to learn what those did."""
    while operand := reshape_operand(strip(argument)):
        argument = operand
    return strip(argument)


def unexpanded(node: Node) -> Node:
    """The smallest tensor that broadcasts to `node`."""
    while (call := parse(node := source(node))) and call.name == "expand":
        node = call.input
    return node


@dataclass(frozen=True)
class Permuted:
    """`node.permute(order)`, not yet emitted."""

    node: Node
    order: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, order: Sequence[int] | None = None) -> "Permuted":
        """Folds in the permutations and upcasts that made `node`."""
        order = range(rank(node)) if order is None else order
        while step := _permutation(node := source(node)):
            node, order = step[0], [step[1][dim] for dim in order]
        return cls(node, tuple(order))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(shape(self.node)[dim] for dim in self.order)

    @property
    def transposed(self) -> "Permuted":
        return Permuted(self.node, (*self.order[:-2], self.order[-1], self.order[-2]))

    def build(self, emit: Emitter, to: torch.dtype) -> Node:
        return emit.permute(emit.cast(self.node, to), self.order)


def _permutation(node: Node) -> tuple[Node, list[int]] | None:
    call = parse(node)
    if not call or call.name not in ("transpose", "mT", "permute"):
        return None
    ndim = rank(node)
    if call.name == "permute":
        dims = [axis(dim, ndim) for dim in call["dims"]]
    else:
        dims = [axis(dim, ndim) for dim in ((-2, -1) if call.name == "mT" else (call["dim0"], call["dim1"]))]
    known = [dim for dim in dims if dim is not None]
    if len(known) < len(dims):
        return None
    if call.name == "permute":
        return call.input, known
    order = list(range(ndim))
    order[known[0]], order[known[1]] = known[1], known[0]
    return call.input, order


def unrepeated(node: Node, dim: int) -> Node | None:
    """`x`, if `node` repeats each slice of `x` along `dim` in place, as `repeat_interleave` does."""
    node = source(node)
    outer, inner = shape(node)[:dim], shape(node)[dim + 1 :]
    call = parse(node)
    if call and call.name == "repeat_interleave":
        uniform = isinstance(value(call["repeats"]), int | torch.SymInt)
        return call.input if uniform and axis(call["dim"], rank(node)) == dim else None
    if call and call.name == "expand":
        return call.input if has_shape(call.input, *outer, 1, *inner) else None

    # x[:, :, None].expand(...).reshape(...)
    expand = parse(source(reshape_operand(node)))
    if not expand or expand.name != "expand" or rank(expand.node) != rank(node) + 1:
        return None
    count, repeats = shape(expand.node)[dim : dim + 2]
    if not has_shape(expand.node, *outer, count, repeats, *inner):
        return None
    original = reshape_operand(source(expand.input))
    fits = original and has_shape(expand.input, *outer, count, 1, *inner) and has_shape(original, *outer, count, *inner)
    return original if fits else None


def channels(node: Node) -> dict[Node, range]:
    """Every tensor that `node` is a slice of along the last axis, nearest first, and which of its channels."""
    node = source(node)
    picked = range(hint(shape(node)[-1]))
    found = {node: picked}
    while step := _channel_slice(node):
        node, window = source(step[0]), step[1]
        picked = window[picked.start : picked.stop : picked.step]
        found[node] = picked
    return found


def common_channels(*nodes: Node) -> tuple[Node, list[range]] | None:
    """The nearest tensor that all of `nodes` are slices of, and the channels of each."""
    first, *others = lineages = [channels(node) for node in nodes]
    base = next((base for base in first if all(base in other for other in others)), None)
    return (base, [lineage[base] for lineage in lineages]) if base else None


def pairing(first: range, second: range) -> tuple[str, range] | None:
    """How two slices divide the run of channels that they cover: into "half"s, or "interleaved"."""
    whole = range(first.start, first.start + 2 * len(first))
    if (first, second) == (whole[: len(first)], whole[len(first) :]):
        return "half", whole
    return ("interleaved", whole) if (first, second) == (whole[::2], whole[1::2]) else None


def as_pairs(node: Node) -> Node | None:
    """`x`, if `node` is `x.reshape(..., -1, 2)`."""
    operand = reshape_operand(source(node))
    fits = operand and rank(node) > 1 and same(shape(node)[-1], 2) and same_sizes(shape(node)[:-2], shape(operand)[:-1])
    return operand if fits else None


def _channel_slice(node: Node) -> tuple[Node, range] | None:
    call = parse(node)
    if call and call.name == "narrow" and along_last_axis(call):
        start = scalar(call["start"])
        return (call.input, _all_channels(call.input)[start:][: hint(shape(node)[-1])]) if type(start) is int else None
    if not call or call.name != "getitem":
        return None
    if is_tensor(call.input):
        parent, picked = call.input, _constant_index(last_axis_index(call["index"], rank(call.input)))
    elif (pieces := find(call.input, "split", "unbind")) and along_last_axis(pieces) and type(call["index"]) is int:
        parent, picked = pieces.input, call["index"]
        if pieces.name == "split":
            widths = [hint(piece.shape[-1]) for piece in value(pieces.node)]
            start = sum(widths[:picked])
            picked = slice(start, start + widths[picked])
    else:
        return None
    if isinstance(picked, slice):
        return parent, _all_channels(parent)[picked]
    unpaired = as_pairs(parent) if picked is not None else None
    return (unpaired, _all_channels(unpaired)[picked % 2 :: 2]) if unpaired and picked is not None else None


def _all_channels(node: Node) -> range:
    return range(hint(shape(node)[-1]))


def last_axis_index(index: object, ndim: int) -> object:
    """What `x[index]` picks from the last axis, if it leaves all others whole."""
    *leading, last = index if isinstance(index, tuple) and index else (index,)
    whole = all(item is ... or item == slice(None) for item in leading)
    return last if whole and (... in leading or len(leading) == ndim - 1) else None


def _constant_index(last: object) -> slice | int | None:
    if not isinstance(last, slice):
        return last if type(last) is int else None
    bounds = (last.start, last.stop, last.step)
    return slice(*map(scalar, bounds)) if all(b is None or type(scalar(b)) is int for b in bounds) else None
