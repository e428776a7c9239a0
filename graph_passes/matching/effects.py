"""What a Dynamo graph does besides passing values along its edges: aliasing, mutation and changes of mode.

Only the order of nodes records these. A KV cache, for one, is written by a node with no users and read through
its placeholder.
"""

import bisect
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from opweld.graph_passes.compat.torch_internals import (
    HigherOrderOperator,
    Symbolic,
    declares_mutation,
    mutated_parameters,
    parameters_of,
    registered_op,
    storage_ids,
)
from opweld.graph_passes.matching.calls import AUGMENTED_OPERATORS, spelling_of
from opweld.graph_passes.matching.values import is_tensor, rank, tensor, value

_TRUSTED_MODULES = frozenset({"torch", "_operator", "operator", "builtins", "math"})
_NOT_IN_PLACE = frozenset({"and_", "or_", "not_", "is_"})
_KEEP_RUNNING_STATISTICS = ("batch_norm", "instance_norm", "batch_norm_update_stats", "_batch_norm_with_update")
_NO_EFFECT_ON_MODE = ("_log_api_usage", "_assert", "_check", "sym_constrain_range")


class Effects:
    """Kept current by the editor as nodes come and go. Nodes compare by their position in the graph."""

    def __init__(self, graph: Graph, autocast: frozenset[str]) -> None:
        self._storages: dict[Node, set[int]] = {}
        self._holders: defaultdict[int, set[Node]] = defaultdict(set)
        self._written: dict[Node, set[int]] = {}
        self._writers: defaultdict[int, set[Node]] = defaultdict(set)
        self._switches = [node for node in graph.nodes if _switches_mode(node)]
        self._autocast = list(_autocast_states(self._switches, autocast))
        for node in graph.nodes:
            self.add(node)

    def __contains__(self, node: Node) -> bool:
        return node in self._storages

    def add(self, node: Node) -> None:
        self._storages[node] = _storages_of(value(node))
        self._written[node] = _storages_of([value(operand) for operand in written_operands(node)])
        for storage in self._storages[node]:
            self._holders[storage].add(node)
        for storage in self._written[node]:
            self._writers[storage].add(node)

    def remove(self, node: Node) -> None:
        for storage in self._storages.pop(node):
            self._holders[storage].remove(node)
        for storage in self._written.pop(node):
            self._writers[storage].remove(node)

    def aliases(self, node: Node) -> set[Node]:
        """The nodes whose value shares memory with this one's, itself included."""
        return {alias for storage in self._storages[node] for alias in self._holders[storage]}

    def overlap(self, a: Node, b: Node) -> bool:
        return not self._storages[a].isdisjoint(self._storages[b])

    def holds_tensors(self, node: Node) -> bool:
        return bool(self._storages[node])

    def writers(self, node: Node) -> set[Node]:
        """The nodes that may write to this one's memory, through any alias and at any time."""
        return {writer for storage in self._storages[node] for writer in self._writers[storage]}

    def writes(self, node: Node) -> bool:
        return bool(self._written[node])

    def returns_what_it_writes(self, node: Node) -> bool:
        return not self._written[node].isdisjoint(self._storages[node])

    def is_write_seen(self, writer: Node, ignored: Callable[[Node], bool]) -> bool:
        """Whether an in-place call can be observed other than through its own node, and by a node not `ignored`."""
        return any(
            alias.op in ("placeholder", "get_attr")
            or is_opaque(alias)
            or any(user > writer and not ignored(user) for user in alias.users)
            for alias in self.aliases(writer)
            if alias < writer
        )

    def region(self, node: Node) -> int:
        """Nodes of one region run under the same grad, autocast and inference modes."""
        return bisect.bisect_left(self._switches, node)

    def has_same_modes(self, a: Node, b: Node) -> bool:
        """Also across whole blocks of `no_grad`. Dynamo records a setting of the grad mode only if that changes it."""
        first, last = sorted(map(self.region, (a, b)))
        between = self._switches[first:last]
        return len(between) % 2 == 0 and all(
            spelling_of(enter) == spelling_of(leave) == "_set_grad_enabled" and enter.args != leave.args
            for enter, leave in zip(between[::2], between[1::2], strict=True)
        )

    def end_of_region(self, node: Node) -> Node:
        """The first node past this one's region."""
        following = self._switches[self.region(node) :]
        return following[0] if following else node.graph.find_nodes(op="output")[0]

    def autocast_devices(self, node: Node) -> frozenset[str]:
        return self._autocast[self.region(node)]


def is_opaque(node: Node) -> bool:
    """Whether the node runs code that we cannot see, which may write to its operands or depend on their strides."""
    if node.op != "call_function" or registered_op(node.target):
        return node.op == "call_module"
    module = getattr(node.target, "__module__", None) or "torch"
    return isinstance(node.target, HigherOrderOperator) or module.partition(".")[0] not in _TRUSTED_MODULES


def written_operands(node: Node) -> list[Node]:
    op = registered_op(node.target)
    if op and op[0] == "opweld":
        arguments = named_arguments(node)
        return nodes_in([arguments.get(name) for name in mutated_parameters(node.target)])
    if is_opaque(node) or (op and op[0] != "aten" and declares_mutation(node.target)):
        return node.all_input_nodes
    if _is_in_place(node):
        return nodes_in(node.args[0]) if node.args else node.all_input_nodes
    return nodes_in(node.kwargs.get("out")) + _written_on_the_side(node)


def _written_on_the_side(node: Node) -> list[Node]:
    """A few of torch's functions update an operand, though neither their name nor their schema says so."""
    spelling = spelling_of(node)
    if spelling.endswith(_KEEP_RUNNING_STATISTICS):
        # Their parameters come in several orders, but the statistics are vectors that need no gradient.
        operands = [operand for operand in node.all_input_nodes if is_tensor(operand)]
        return [operand for operand in operands if rank(operand) == 1 and not tensor(operand).requires_grad]
    if (
        spelling in ("embedding", "embedding_bag")
        and (arguments := _python_arguments(node)).get("max_norm") is not None
    ):
        return nodes_in(arguments["weight"])
    return []


def _python_arguments(node: Node) -> dict[str, Any]:
    """By parameter, for a function that is written in Python."""
    names = node.target.__code__.co_varnames if inspect.isfunction(node.target) else ()
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def named_arguments(node: Node) -> dict[str, Any]:
    """What a call of an opweld op passes, by parameter."""
    return dict(zip(parameters_of(node.target), node.args, strict=False)) | node.kwargs


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def _is_in_place(node: Node) -> bool:
    spelling = spelling_of(node)
    if spelling.strip("_") in AUGMENTED_OPERATORS or spelling.strip("_") == "setitem":
        return True
    if spelling.endswith("_"):
        return not spelling.endswith("__") and spelling not in _NOT_IN_PLACE
    return bool(_python_arguments(node).get("inplace"))  # F.relu(x, True)


def _storages_of(example: object) -> set[int]:
    if isinstance(example, list | tuple):
        return {storage for item in example for storage in _storages_of(item)}
    return storage_ids(example) if isinstance(example, torch.Tensor) else set()


def _switches_mode(node: Node) -> bool:
    """Any call that takes no tensor and gives no tensor or answer can only be there to change global state."""
    return (
        node.op == "call_function"
        and not _is_answer(value(node))
        and not any(_storages_of(value(operand)) for operand in (node, *node.all_input_nodes))
        and spelling_of(node) != "getitem"
        and not spelling_of(node).startswith(_NO_EFFECT_ON_MODE)
    )


def _is_answer(example: object) -> bool:
    """What a query such as `torch.cuda.get_device_capability()` returns."""
    if isinstance(example, tuple | list):
        return bool(example) and all(map(_is_answer, example))
    return isinstance(example, Symbolic | int | float | str | torch.dtype | torch.device)


def _autocast_states(switches: list[Node], initial: frozenset[str]) -> Iterator[frozenset[str]]:
    """The device types under autocast, in each region."""
    stack = [initial]
    yield initial
    for switch in switches:
        if spelling_of(switch) == "_enter_autocast":
            device, enabled = {str(switch.args[0])}, len(switch.args) < 3 or switch.args[2]
            stack.append(stack[-1] | device if enabled else stack[-1] - device)
        elif spelling_of(switch) == "_exit_autocast" and len(stack) > 1:
            stack.pop()
        yield stack[-1]
