"""The vocabulary of matchers: find a call behind the no-ops and casts around it, and read its operands."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import Call, name_of, parse, spelling_of
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.values import (
    axis,
    dtype,
    is_float,
    is_tensor,
    rank,
    same,
    same_shape,
    scalar,
    shape,
    tensor,
)
from opweld.graph_passes.matching.values import value as example

_COPIES = frozenset({"cast", "contiguous", "clone", "reshape", "expand"})
_MAY_CONVERT = _COPIES | {"dropout", "getitem"}
_REPEATABLE = _COPIES | {"getitem", "transpose", "permute", "mT", "invert", "logical_not", "eq", "ne", "add", "where"}
_FINGERPRINT_DEPTH = 8


def is_basic_index(index: object) -> bool:
    """Whether `x[index]` is a view."""
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is ... or type(example(item)) in (slice, int, torch.SymInt) for item in items)


def _parse_if(argument: object, names: Collection[str]) -> Call | None:
    """Most calls have another name, which is far quicker to tell than their arguments."""
    return parse(argument) if isinstance(argument, Node) and name_of(argument) in names else None


def _converted(node: object) -> Node | None:
    """The operand of a call that keeps every element in its place, at most changing the dtype."""
    call = _parse_if(node, _MAY_CONVERT)
    if not call or not is_tensor(call.node) or not is_tensor(operand := call.arguments.get("input")):
        return None
    if call.name == "dropout":
        keeps = scalar(call["training"]) is False or scalar(call["p"]) == 0
    elif call.name == "getitem":
        keeps = is_basic_index(call["index"])
    else:
        keeps = call.name == "cast" or dtype(call.node) == dtype(operand)
    keeps = keeps and same_shape(call.node, operand) and tensor(call.node).device == tensor(operand).device
    return operand if keeps else None


def is_identity(node: Node) -> bool:
    operand = _converted(node)
    return operand is not None and dtype(operand) == dtype(node)


def strip(argument: Any) -> Any:
    """Looks through no-ops and casts between floats. For steps inside a site."""
    while (operand := _converted(argument)) and (
        dtype(operand) == dtype(argument) or (is_float(operand) and is_float(argument))
    ):
        argument = operand
    return argument


def source(argument: Any) -> Any:
    """Looks through no-ops and upcasts, so to the cheapest tensor with the very same values. For a site's inputs."""
    while (operand := _converted(argument)) and (
        dtype(operand) == dtype(argument)
        or (dtype(operand) in (torch.float16, torch.bfloat16) and dtype(argument) == torch.float32)
    ):
        argument = operand
    return argument


def row_source(node: Node) -> Node:
    """Like `source`, but not past a copy that makes rows contiguous. For an op that reads whole rows."""
    base = source(node)
    while node is not base and (operand := _converted(node)):
        if _has_contiguous_rows(node) and not _has_contiguous_rows(operand):
            break
        node = operand
    return node


def _has_contiguous_rows(node: Node) -> bool:
    return rank(node) == 0 or same(tensor(node).stride(-1), 1)


def find(argument: object, *names: str) -> Call | None:
    """The call behind `argument`, if it has one of these names."""
    return _parse_if(strip(argument), names)


def find_output(argument: object, index: int, *names: str) -> Call | None:
    """The call whose `index`th output `argument` is."""
    item = find(argument, "getitem")
    return find(item.input, *names) if item and item["index"] == index and not is_tensor(item.input) else None


def along_last_axis(call: Call) -> bool:
    """Whether a call with a `dim` works on the last axis of its input, and on no other."""
    operand = call.node if call.name in ("cat", "stack") else call.input
    return is_tensor(operand) and axis(call["dim"], rank(operand)) == rank(operand) - 1


def find_reduction(argument: object, *names: str, keepdim: bool = True) -> Call | None:
    """A reduction over the last axis. "amax" also stands for the values of `max`."""
    call = find(argument, *names) or ("amax" in names and find_output(argument, 0, "max"))
    if not call or not along_last_axis(call) or call["keepdim"] != keepdim:
        return None
    return call if is_float(call.input) and is_float(argument) else None


def counts_from_zero(argument: object) -> bool:
    """Whether `argument` is `arange(n)`."""
    call = find(argument, "arange")
    if not call or not call.arguments.keys().isdisjoint(("start", "end", "step")):
        return False
    bounds = call["bounds"]
    return len(bounds) == 1 or (len(bounds) == 2 and type(bounds[0]) is int and bounds[0] == 0)


def find_softplus(argument: object) -> Call | None:
    """A softplus with torch's default settings, which are the ops' too."""
    call = find(argument, "softplus")
    return call if call and (number(call["beta"]), number(call["threshold"])) == (1, 20) else None


def either_order(call: Call | None) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative call, both ways round."""
    if call:
        yield call.input, call["other"]
        yield call["other"], call.input


def number(argument: object) -> float | None:
    """The value of a Python number, or of a 0-d tensor that the graph makes from one."""
    if not is_tensor(argument):
        known = scalar(argument)
        return float(known) if type(known) in (int, float) else None
    call = parse(argument)
    if not call or rank(argument) > 0:
        return None
    if call.name in ("zeros", "zeros_like"):
        return 0.0
    parameter = {"tensor": "data", "full": "fill_value", "cast": "input", "sqrt": "input"}.get(call.name)
    known = number(call[parameter]) if parameter else None
    if known is None or (call.name == "sqrt" and known < 0) or dtype(argument).is_complex:
        return None
    return float(
        torch.tensor(math.sqrt(known) if call.name == "sqrt" else known, dtype=torch.float64).to(dtype(argument))
    )


def split_constant(argument: object, name: str) -> tuple[Node, float] | None:
    """`x` and `c`, if `argument` is `x + c` or `x * c` as `name` says. Subtraction and division count too."""
    for operand, other in either_order(find(argument, name)):
        if is_float(operand) and (constant := number(other)) is not None:
            return operand, constant
    undo = find(argument, "sub" if name == "add" else "div")
    if undo and is_float(undo.input) and (constant := number(undo["other"])):
        return undo.input, -constant if name == "add" else 1 / constant
    return None


def split_scale(node: Node) -> tuple[Node, float]:
    """`x` and `c` such that `node` is `x * c`, with all constant factors in `c`."""
    scale = 1.0
    while step := split_constant(node, "mul"):
        node, scale = step[0], scale * step[1]
    return node, scale


def consumers(node: Node) -> list[Node]:
    """The users that read the node's elements, not only its shape or dtype."""
    return [
        user
        for user in node.users
        if not (call := parse(user)) or not (call.name == "size" or (call.name in _COPIES and call.input is not node))
    ]


def next_call(node: Node, *names: str) -> Call | None:
    """The one call that consumes `node`, past no-ops and casts between floats, if it has one of these names."""
    while len(users := consumers(node)) == 1:
        if strip(users[0]) is not strip(node):
            call = parse(users[0])
            return call if call and call.name in names else None
        node = users[0]
    return None


def rounded(node: Node) -> Node:
    """The cast to a 16-bit dtype that is all that consumes a float32 `node`, which an op can do as it stores."""
    last = node
    while dtype(last) == torch.float32 and len(users := consumers(last)) == 1 and _converted(users[0]) is last:
        last = users[0]
    return last if dtype(last) in (torch.float16, torch.bfloat16) else node


def is_channel_vector(argument: object, like: Node) -> bool:
    """Whether `argument` holds one float for each channel of `like`, to broadcast over all other axes."""
    if not is_float(argument) or not 0 < rank(argument) <= rank(like):
        return False
    *leading, width = tensor(argument).shape
    return same(width, tensor(like).shape[-1]) and all(same(size, 1) for size in leading)


def broadcasts_over_rows(operand: Any, x: Node) -> bool:
    """Whether `operand` is a float tensor that holds whole rows of x's width, and broadcasts to x."""
    if not is_float(operand) or not 0 < rank(operand) <= rank(x) or not same(shape(operand)[-1], shape(x)[-1]):
        return False
    pairs = zip(shape(operand), shape(x)[-rank(operand) :], strict=True)
    return all(same(size, 1) or same(size, whole) for size, whole in pairs)


def comes_from(argument: object, names: tuple[str, ...], within: int) -> bool:
    """Whether one of these calls lies at most `within` steps upstream. Tells a near miss from an unrelated node."""
    if not isinstance(argument, Node):
        return False
    if find(argument, *names):
        return True
    return within > 0 and any(comes_from(operand, names, within - 1) for operand in strip(argument).all_input_nodes)


def upstream(node: Node, within: int) -> list[Node]:
    """The node and those at most `within` steps before it, the latest first."""
    return sorted(_reachable(node, within, lambda node: node.all_input_nodes), reverse=True)


def downstream(node: Node, within: int, stop: Collection[str]) -> list[Node]:
    """The node and those at most `within` steps after it, in order, short of the calls named in `stop`."""
    return sorted(_reachable(node, within, lambda node: [user for user in node.users if name_of(user) not in stop]))


def _reachable(node: Node, within: int, steps: Callable[[Node], list[Node]]) -> set[Node]:
    found, frontier = {node}, {node}
    for _ in range(within):
        frontier = {step for reached in frontier for step in steps(reached)} - found
        found |= frontier
    return found


def neighbours(node: Node, distance: int) -> Iterator[Node]:
    """The nodes that stand within `distance` of this one, the nearest first. The bound keeps matching linear."""
    earlier = later = node
    for _ in range(distance):
        if earlier.prev.op != "root":
            yield (earlier := earlier.prev)
        if later.op != "output":
            yield (later := later.next)


def fingerprint(argument: object, at: Node, effects: Effects, depth: int = _FINGERPRINT_DEPTH) -> Hashable:
    """Equal for two tensors only if they hold the same values, each as seen from its `at`.

    Models derive the same mask or table again in every layer; this sees through that.
    """
    if isinstance(argument, list | tuple):
        return tuple(fingerprint(item, at, effects, depth) for item in argument)
    if isinstance(argument, slice):
        return ("slice", fingerprint((argument.start, argument.stop, argument.step), at, effects, depth))
    if not is_tensor(argument):
        known = example(argument)
        return repr(known) if isinstance(known, torch.SymInt) or not isinstance(argument, Node) else argument
    version = sum(writer < at for writer in effects.writers(argument))
    call = parse(argument)
    if not depth or not call or call.name not in _REPEATABLE or effects.writes(argument):
        return argument, version
    # A view shows what its base holds now. Any other result shows what its operands held when it was computed.
    if not (is_tensor(call.input) and effects.overlap(argument, call.input)):
        if version:
            return argument, version
        at = argument
    if is_identity(argument):
        return fingerprint(call.input, at, effects, depth)
    operands = fingerprint((argument.args, tuple(argument.kwargs.items())), at, effects, depth - 1)
    return spelling_of(argument), operands
