"""Integers that only ever meet tensors as values are passed as tensors, so that one CUDA graph serves them all.

torch records a CUDA graph for each value of a graph's integer inputs, since any of them might be a size. A
sliding-window cache keeps its length in a Python integer, which is new at every step and is only added to positions.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opweld.graph_passes.compat.torch_internals import Compiler, fake_execution, symbols, tree_leaves
from opweld.graph_passes.matching.effects import nodes_in
from opweld.graph_passes.matching.values import dtype, hint, is_tensor, rank, tensor, value

# Arithmetic on integers, and the function that does the same where an operand is a tensor.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.neg)},
    torch.sym_max: torch.clamp_min,
    torch.sym_min: torch.clamp_max,
}
_POINTWISE = frozenset(getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"))


@dataclass(frozen=True)
class _Integer:
    """An input, and all that is computed from it alone."""

    position: int
    derived: list[Node]
    """In order, the input first."""
    readers: list[Node]
    """The calls on tensors that read any of those."""


def compile_with_lifted_integers(module: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Callable[..., Any]:
    graph = module.graph
    sizes = {symbol for node in graph.nodes for symbol in _symbols_in_layouts(value(node))}
    found = (_follow(position, node, sizes) for position, node in enumerate(graph.find_nodes(op="placeholder")))
    integers = [integer for integer in found if integer]
    (output,) = graph.find_nodes(op="output")
    tensors = sorted(map(tensor, filter(is_tensor, graph.nodes)), key=lambda example: example.is_cpu)
    if not integers or not tensors or not isinstance(output.args[0], tuple | list):
        return compiler(module, inputs)

    derived = {node for integer in integers for node in integer.derived}
    on_host = [position for position, result in enumerate(output.args[0]) if nodes_in(result) and result in derived]
    host_part = _host_part(integers, [output.args[0][position] for position in on_host])
    output.args = (tuple(result for position, result in enumerate(output.args[0]) if position not in on_host),)
    devices = {integer.position: _lift(integer, tensors[0]) for integer in integers}
    # Dynamo has fixed the inputs, so one that is no longer read stays. As a plain number it would rule CUDA graphs out.
    unread = torch.zeros((), dtype=torch.int64, device=tensors[0].device)
    module.recompile()

    def lifted(arguments: Sequence[Any]) -> list[Any]:
        converted = list(arguments)
        for position, device in devices.items():
            converted[position] = torch.full((), hint(arguments[position]), device=device) if device else unread
        return converted

    compiled = compiler(module, lifted(inputs))

    def run(*arguments: Any) -> list[Any]:
        results = list(compiled(*lifted(arguments)))
        host_results = host_part(*(arguments[integer.position] for integer in integers))
        for position, result in zip(on_host, host_results, strict=True):
            results.insert(position, result)
        return results

    return run


def _symbols_in_layouts(example: object) -> set[Any]:
    tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
    strided = [leaf for leaf in tensors if leaf.layout == torch.strided]
    sizes = [size for leaf in tensors for size in leaf.shape]
    strides = [step for leaf in strided for step in (*leaf.stride(), leaf.storage_offset())]
    return {symbol for size in (*sizes, *strides) for symbol in symbols(size)}


def _follow(position: int, placeholder: Node, sizes: set[Any]) -> _Integer | None:
    """None if the input is no integer, or if any use of it needs a number on the host."""
    if not isinstance(value(placeholder), torch.SymInt) or symbols(value(placeholder)) & sizes:
        return None
    derived, readers = [placeholder], set()
    for node in derived:
        for user in node.users:
            if user in derived or user.op == "output":
                continue
            others = [operand for operand in user.args if operand is not node]
            if user.op != "call_function" or user.kwargs:
                return None
            if user.target in _ARITHMETIC and all(type(other) is int for other in others):
                derived.append(user)
            elif user.target in _POINTWISE and len(others) == 1 and _holds_positions(others[0]):
                readers.add(user)
            else:
                return None
    if len({tensor(reader).device for reader in readers}) > 1:
        return None
    return _Integer(position, sorted(derived), sorted(readers))


def _holds_positions(operand: object) -> bool:
    """With any other tensor, a 0-d tensor and a number may round, wrap or promote differently."""
    return is_tensor(operand) and dtype(operand) == torch.int64 and rank(operand) > 0


def _host_part(integers: list[_Integer], results: list[Node]) -> Callable[..., Any]:
    graph, copies = Graph(), {}
    for integer in integers:
        copies[integer.derived[0]] = graph.placeholder(integer.derived[0].name)
    for node in (node for integer in integers for node in integer.derived[1:]):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[result] for result in results])
    graph.eliminate_dead_code()
    return GraphModule(torch.nn.Module(), graph).forward


def _lift(integer: _Integer, any_tensor: torch.Tensor) -> torch.device | None:
    """Turns the integer's nodes into tensors. Returns the device on which they are read, if they are."""
    placeholder, *computed = integer.derived
    for node in reversed(computed):
        if not node.users:
            node.graph.erase_node(node)
    like = tensor(integer.readers[0]) if integer.readers else any_tensor
    for node in (placeholder, *(node for node in computed if node.users)):
        with fake_execution(like):
            node.meta["example_value"] = like.new_empty((), dtype=torch.int64)
        node.type = None
        if node.target in (torch.sym_max, torch.sym_min):
            node.args = tuple(sorted(node.args, key=lambda operand: not isinstance(operand, Node)))
        node.target = _ARITHMETIC.get(node.target, node.target)
    return like.device if integer.readers else None
