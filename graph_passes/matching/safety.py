"""The one check that every match passes before the graph changes. No rewrite has guards of its own for these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from opweld.graph_passes.compat.torch_internals import (
    Symbolic,
    awaited,
    is_plain,
    is_setting,
    is_sharded,
    symbols,
    traced_value,
)
from opweld.graph_passes.matching.calls import name_of, parse, spelling_of
from opweld.graph_passes.matching.effects import Effects, nodes_in
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import is_identity
from opweld.graph_passes.matching.values import dtype, is_float, is_tensor, rank, source_line, tensor, value

# Calls that only move data or make constants. One that has users outside the span can stay for them.
_CHEAP = frozenset(
    {"cast", "contiguous", "clone", "detach", "reshape", "expand", "transpose", "permute", "mT", "getitem", "narrow"}
    | {"select", "split", "tensor_split", "unbind", "repeat_interleave", "view_as_complex", "invert", "logical_not"}
    | {"eq", "ne", "tensor", "full", "zeros", "arange"}
)
# Calls whose other arguments give no more than a shape or dtype, which matchers read off the result.
_SHAPED_BY_ARGUMENTS = frozenset({"cast", "reshape", "expand", "repeat", "arange", "zeros", "zeros_like", "empty_like"})
# After one of these, the example values of earlier nodes show the tensor as it ends up, not as they made it.
_METADATA_WRITERS = frozenset(
    {"squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_", "as_strided_", "resize_", "resize_as_"}
    | {"set_", "detach_", "requires_grad_"}
)


@dataclass(frozen=True)
class Plan:
    match: Match
    span: set[Node]
    dead: set[Node]  # to erase
    before: Node  # where the replacement goes
    constants: list[Symbolic]  # to guard on


def graph_obstacle(graph: Graph) -> str | None:
    if any(spelling_of(node) == "_make_dual" for node in graph.nodes):
        return "the ops have no forward-mode derivative"
    return None


def plan(match: Match, effects: Effects) -> Plan:
    """Plans the replacement of `match` or else of its fallback. Raises Decline if neither would be faithful."""
    inputs = {node for node in match.inputs if node is not None}
    span = _span(match.results, inputs)
    try:
        _check_tensors(match, span, inputs, effects)
        _check_precision(match, span, inputs)
        dead = _dead_nodes(match, span, _span(match.recomputed, inputs), effects)
        before = _insertion_point(match, dead, inputs)
        _check_modes(span, before, effects)
        _check_mutation(match, span, dead, inputs, before, effects)
        _check_updates(match, dead, inputs, before, effects)
        return Plan(match, span, dead, before, _constants(match, span))
    except Decline:
        if match.fallback is None:
            raise
        return plan(match.fallback, effects)


def _span(results: Sequence[Node], inputs: set[Node]) -> set[Node]:
    span: set[Node] = set()
    pending = list(results)
    while pending:
        if (node := pending.pop()) not in span:
            span.add(node)
            pending += (operand for operand in _data_operands(node) if operand not in inputs)
    return span


def _data_operands(node: Node) -> list[Node]:
    """The operands whose elements the node reads: `x.type_as(y)` reads those of `x` alone."""
    call = parse(node)
    if call and call.name in _SHAPED_BY_ARGUMENTS:
        return nodes_in(call.arguments.get("input"))
    operands = nodes_in(call["fill_value"]) if call and call.name == "full_like" else node.all_input_nodes
    return [operand for operand in operands if not _is_scalar(operand)]


def _is_scalar(node: Node) -> bool:
    return isinstance(value(node), Symbolic | torch.Size | int | float)


def _check_tensors(match: Match, span: set[Node], inputs: set[Node], effects: Effects) -> None:
    device = tensor(match.results[0]).device
    tensors = list(filter(is_tensor, (span | inputs) - set(match.unwrapped)))
    if len({is_sharded(tensor(node)) for node in tensors if node in inputs or rank(node) > 0}) > 1:
        raise Decline("it mixes DTensors with other tensors")
    for node in tensors:
        if not is_plain(awaited(tensor(node))) and not is_sharded(tensor(node)):
            raise Decline("it works on a tensor subclass, a sparse tensor, or under a torch.func transform")
        if tensor(node).device != device and (node in inputs or rank(node) > 0):
            raise Decline("its tensors are on different devices")
        if changes_metadata(node, effects):
            raise Decline("the shape or autograd state of one of its tensors is changed in place")


def changes_metadata(node: Node, effects: Effects) -> bool:
    return any(spelling_of(writer) in _METADATA_WRITERS for writer in effects.writers(node))


def _check_precision(match: Match, span: set[Node], inputs: set[Node]) -> None:
    """The ops compute in float32. Like Inductor, they may skip a rounding to the dtype of their input or output.

    A rounding to any other dtype is there on purpose, as in fake quantisation, and must not be lost.
    """
    if any(dtype(node) == torch.float64 for node in filter(is_float, span | inputs) if rank(node) > 0):
        raise Decline("there is no float64 kernel")
    if match.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise Decline(f"there is no {match.dtype} kernel")
    expected = {torch.float32, match.dtype, *map(dtype, filter(is_tensor, match.results))}
    for node in sorted(filter(is_float, span)):
        rounds = dtype(node) not in map(dtype, filter(is_tensor, _data_operands(node)))
        if rounds and rank(node) > 0 and dtype(node) not in expected and name_of(node) != "getitem":
            raise Decline(f"it rounds to {dtype(node)} midway, at {source_line(node)}")


def _dead_nodes(match: Match, span: set[Node], recomputed: set[Node], effects: Effects) -> set[Node]:
    """The nodes that lose their last user: most of the span, and the sizes that were read for it."""
    fates = dict.fromkeys(match.results, True)

    def dies(node: Node) -> bool:
        if node not in fates:
            removable = node in span or (_is_scalar(node) and bool(node.users) and parse(node) is not None)
            fates[node] = removable and all(map(dies, node.users))
        return fates[node]

    for node in sorted(span, reverse=True):
        if not dies(node) and (effects.writes(node) or not (_is_cheap(node) or node in recomputed)):
            raise Decline(f"the result of its `{spelling_of(node)}` is also used elsewhere")
    # Sizes of a result may have been read for the span alone.
    for result in match.results:
        for user in result.users:
            dies(user)
    return {node for node, fate in fates.items() if fate}


def _insertion_point(match: Match, dead: set[Node], inputs: set[Node]) -> Node:
    """After the last result, unless an earlier result is needed sooner."""
    users = [user for result in match.results for user in result.users if user not in dead]
    before = min([max(match.results).next, *users])
    if any(node >= before or node in dead for node in inputs):
        raise Decline("one of its results is needed before all of its operands are ready")
    return before


def _check_modes(span: set[Node], before: Node, effects: Effects) -> None:
    """The op runs in one mode. Moving data is the same in all of them, unless it cuts off a gradient."""
    for node in span:
        if not effects.has_same_modes(node, before) and (not _is_cheap(node) or _cuts_gradient(node)):
            raise Decline("the grad, autocast or inference mode changes within it")


def _is_cheap(node: Node) -> bool:
    return name_of(node) in _CHEAP or is_identity(node)


def _cuts_gradient(node: Node) -> bool:
    operands = [tensor(operand) for operand in filter(is_tensor, _data_operands(node))]
    sources = [operand for operand in operands if operand.requires_grad and operand is not value(node)]
    return bool(sources) and (not is_tensor(node) or tensor(node).grad_fn is None)


def _check_mutation(
    match: Match, span: set[Node], dead: set[Node], inputs: set[Node], before: Node, effects: Effects
) -> None:
    """Each operand must hold what its node computed when the span reads it, and inputs also when the op does."""
    for node in match.unwritten:
        if writers := effects.writers(node):
            raise Decline(f"one of its tensors is modified midway, at {source_line(min(writers))}")
    for node in sorted(span):
        if effects.writes(node) and node not in match.updates and effects.is_write_seen(node, dead.__contains__):
            raise Decline(f"its `{spelling_of(node)}` updates a tensor that is used elsewhere")
        for operand in _data_operands(node):
            for writer in effects.writers(operand):
                if operand not in inputs or writer in span:
                    interferes = operand < writer < node
                else:
                    interferes = node < writer < before or before <= writer < node
                if interferes:
                    raise Decline(f"one of its tensors is modified midway, at {source_line(writer)}")


def _check_updates(match: Match, dead: set[Node], inputs: set[Node], before: Node, effects: Effects) -> None:
    """The op makes these writes where it stands, while it reads its other inputs."""
    for update in match.updates:
        for target in _written_by(update, effects):
            if sum(effects.overlap(target, node) for node in inputs) > 1:
                raise Decline("it reads the tensor that it writes")
            for user in {user for alias in effects.aliases(target) for user in alias.users} - dead:
                if (update < user < before or before <= user < update) and not _is_scalar(user):
                    raise Decline(f"the tensor that it writes is used midway, at {source_line(user)}")


def _written_by(update: Node, effects: Effects) -> list[Node]:
    if is_tensor(update):
        return [update]
    return [operand for operand in update.all_input_nodes if update in effects.writers(operand)]


def _constants(match: Match, span: set[Node]) -> list[Symbolic]:
    """The symbolic numbers that the matcher read as constants. Guarding on one that varies would recompile."""
    features = [size for size in match.features if isinstance(size, torch.SymInt)]
    fixed = {symbol for size in features for symbol in symbols(size)}
    constants = [*features, *_symbolic_arguments(span - set(match.any_size))]
    for constant in constants:
        if traced_value(constant) is None:
            raise Decline("one of its constants depends on data")
        if not all(is_setting(constant, symbol) for symbol in symbols(constant) - fixed):
            raise Decline("one of its constants changes from call to call")
    return constants


def _symbolic_arguments(span: set[Node]) -> Iterator[Symbolic]:
    for node in sorted(span):
        only_shapes = name_of(node) in _SHAPED_BY_ARGUMENTS or (name_of(node) == "getitem" and is_identity(node))
        if not only_shapes:
            yield from (value(operand) for operand in node.all_input_nodes if isinstance(value(operand), Symbolic))
