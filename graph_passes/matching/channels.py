"""Which channels of which tensor a node holds, however the last axis was sliced, split or unbound."""

from torch.fx import Node

from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.patterns import find, source
from opweld.graph_passes.matching.values import (
    axis,
    hint,
    is_tensor,
    rank,
    same,
    same_sizes,
    scalar,
    shape,
    value,
)
from opweld.graph_passes.matching.views import reshape_operand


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
    parent, dim, picked = _picked(node) or (None, None, None)
    if not parent or dim is None:
        return None
    from_end = dim - rank(parent)
    if isinstance(picked, slice):
        return (parent, _all_channels(parent)[picked]) if from_end == -1 else None
    # One of the two entries of an axis that was split off the channels.
    whole = reshape_operand(source(parent))
    if not whole or type(picked) is not int or from_end < -2 or not same(shape(parent)[dim], 2):
        return None
    if rank(parent) < 2 or not same_sizes(shape(parent)[:-2], shape(whole)[:-1]):
        return None
    every, which = _all_channels(whole), picked % 2
    return whole, every[which::2] if from_end == -1 else every[which * len(every) // 2 :][: len(every) // 2]


def _picked(node: Node) -> tuple[Node, int | None, slice | int | None] | None:
    """A tensor, one of its last two axes and a constant index, if `node` picks that and leaves the other axes whole."""
    call = parse(node)
    if not call or call.name not in ("narrow", "select", "getitem"):
        return None
    if call.name == "getitem" and is_tensor(call.input):
        index, last = call["index"], rank(call.input) - 1
        if isinstance(index, tuple) and len(index) > 1 and index[-1] == slice(None) and type(index[-2]) is int:
            index, last = index[:-1], last - 1
        return call.input, last, constant_index(last_axis_index(index, last + 1))
    if call.name == "getitem":
        return _piece(call)
    dim = axis(call["dim"], rank(call.input))
    if call.name == "select":
        return call.input, dim, constant_index(call["index"])
    start = scalar(call["start"])
    if type(start) is not int or dim is None:
        return None
    start += hint(shape(call.input)[dim]) if start < 0 else 0
    return call.input, dim, slice(start, start + hint(shape(node)[dim]))


def _piece(item: Call) -> tuple[Node, int, slice | int] | None:
    pieces, number = find(item.input, "split", "tensor_split", "unbind"), item["index"]
    dim = axis(pieces["dim"], rank(pieces.input)) if pieces else None
    if not pieces or dim is None or type(number) is not int:
        return None
    if pieces.name == "unbind":
        return pieces.input, dim, number
    widths = [hint(piece.shape[dim]) for piece in value(pieces.node)]
    start = sum(widths[:number])
    overlap = sum(widths) != hint(shape(pieces.input)[dim])
    return None if overlap else (pieces.input, dim, slice(start, start + widths[number]))


def _all_channels(node: Node) -> range:
    return range(hint(shape(node)[-1]))


def last_axis_index(index: object, ndim: int) -> object:
    """What `x[index]` picks from the last axis, if it leaves all others whole."""
    *leading, last = index if isinstance(index, tuple) and index else (index,)
    whole = all(item is ... or item == slice(None) for item in leading)
    return last if whole and (... in leading or len(leading) == ndim - 1) else None


def constant_index(last: object) -> slice | int | None:
    if not isinstance(last, slice):
        return last if type(last) is int else None
    bounds = (last.start, last.stop, last.step)
    return slice(*map(scalar, bounds)) if all(b is None or type(scalar(b)) is int for b in bounds) else None
