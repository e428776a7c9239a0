"""Cuts a graph into pieces that pass only whole tensors to each other.

Views and sizes are derived again in each piece that needs them, so no two of its inputs share memory that it writes.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opweld.graph_passes.compat.torch_internals import OpOverloadPacket, expression, is_collective, is_plain
from opweld.graph_passes.matching.calls import spelling_of
from opweld.graph_passes.matching.effects import Effects, is_opaque
from opweld.graph_passes.matching.examples import frozen
from opweld.graph_passes.matching.values import is_tensor, value
from opweld.graph_passes.repeats.periods import viewed


class Indivisible(Exception):
    """The graph has to be compiled whole, for this reason."""


@dataclass
class Piece:
    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    stand_ins: dict[Node, Node] = field(default_factory=dict)
    """For a node of an earlier piece, the one here that has the same value."""

    def code(self) -> Hashable:
        """Equal for pieces that compute the same from equal inputs."""
        numbers = {node: number for number, node in enumerate((*self.inputs, *self.nodes))}
        numbers |= {node: numbers[other] for node, other in self.stand_ins.items()}
        calls = [(node.op, node.target, frozen((node.args, node.kwargs), numbers)) for node in self.nodes]
        return *calls, frozen(self.outputs, numbers)

    def module(self, root: GraphModule, examples: Sequence[object]) -> GraphModule:
        """Its names do not tell which layer it came from, so torch's caches serve a model of any depth."""
        graph, copies = Graph(), {}
        for number, (node, example) in enumerate(zip(self.inputs, examples, strict=True)):
            copies[node] = graph.placeholder(f"input_{number}")
            copies[node].meta["example_value"] = example
        for node in self.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), lambda used: copies[self.stand_ins.get(used, used)])
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
            copies[node].meta.update(node.meta)
        graph.output(tuple(copies[node] for node in self.outputs))
        return GraphModule(root, graph)


def check_divisible(graph: Graph, effects: Effects) -> None:
    (output,) = graph.find_nodes(op="output")
    if not isinstance(output.args[0], tuple | list) or not all(isinstance(each, Node) for each in output.args[0]):
        raise Indivisible("it returns a constant")
    for node in graph.nodes:
        example = value(node)
        if isinstance(example, torch.Tensor):
            if example.requires_grad and (torch.is_grad_enabled() or example.grad_fn is not None):
                raise Indivisible("it needs a gradient")
            if not is_plain(example):
                raise Indivisible("it works on a tensor subclass")
        elif node.op == "placeholder" and not isinstance(example, torch.SymInt):
            raise Indivisible("an input is neither a tensor nor a size")
        if is_opaque(node) or is_collective(node.target):
            raise Indivisible(f"it calls {spelling_of(node)}")
        if "unbacked_bindings" in node.meta or spelling_of(node) == "item":
            raise Indivisible("it reads a number from a tensor")
        if changes_layout(node):
            raise Indivisible("it changes a tensor's layout in place")
    inputs = graph.find_nodes(op="placeholder")
    for written in filter(effects.writers, inputs):
        if sum(alias.op == "placeholder" for alias in effects.aliases(written)) > 1:
            raise Indivisible("it writes to an input that shares its memory with another")


def changes_layout(node: Node) -> bool:
    """As `unsqueeze_` does."""
    op = getattr(torch.ops.aten, spelling_of(node), None) if spelling_of(node).endswith("_") else None
    overloads = op.overloads() if isinstance(op, OpOverloadPacket) else ()
    return any(torch.Tag.inplace_view in getattr(op, name).tags for name in overloads)


def cut(graph: Graph, nodes: Sequence[Node], cuts: Sequence[int], effects: Effects) -> list[Piece]:
    """`nodes` are all but the inputs and the output. Every piece takes all the sizes, which its layouts may hold."""
    sizes = [node for node in graph.find_nodes(op="placeholder") if not is_tensor(node)]
    by_expression = {expression(value(node)): node for node in sizes}
    pieces, homes = [Piece(list(sizes)) for _ in range(len(cuts) + 1)], dict[Node, int]()
    for number, (start, stop) in enumerate(zip((0, *cuts), (*cuts, len(nodes)), strict=True)):
        for node in nodes[start:stop]:
            source = node.args[0] if node.target is operator.getitem else None
            is_item = isinstance(source, Node) and effects.holds_tensors(source) and not is_tensor(source)
            homes[node] = homes[source] if is_item and not viewed(source, effects) else number  # type: ignore[index, arg-type]
    at_hand = [set(sizes) for _ in pieces]

    def provide(node: Node, number: int) -> None:
        piece = pieces[number]
        if node in at_hand[number]:
            return
        at_hand[number].add(node)
        example, base = value(node), viewed(node, effects)
        if isinstance(example, torch.SymInt) and expression(example) in by_expression:
            piece.stand_ins[node] = by_expression[expression(example)]
        elif base and effects.writes(node):
            provide(base, number)
            piece.stand_ins[node] = piece.stand_ins.get(base, base)
        elif base or node.op == "get_attr" or not effects.holds_tensors(node):
            add(node, number)
        else:
            piece.inputs.append(node)
            if node.op != "placeholder":
                export(node)

    def add(node: Node, number: int) -> None:
        for operand in node.all_input_nodes:
            provide(operand, number)
        pieces[number].nodes.append(node)
        at_hand[number].add(node)

    def export(node: Node) -> None:
        writes_later = any(homes[writer] > homes[node] for writer in effects.writers(node))
        if writes_later or not is_tensor(node) or _is_of_input(node, effects):
            raise Indivisible("its layers share memory in a way that cannot be passed on")
        if node not in pieces[homes[node]].outputs:
            pieces[homes[node]].outputs.append(node)

    for node in nodes:
        add(node, homes[node])
    for node in graph.find_nodes(op="output")[0].all_input_nodes:
        if node in homes and node not in pieces[homes[node]].outputs:
            if any(homes[writer] > homes[node] for writer in effects.writers(node)) and not _is_of_input(node, effects):
                raise Indivisible("a later layer writes to one of its results")
            pieces[homes[node]].outputs.append(node)
    for piece in pieces:  # In the order of their making, which is the same in every repeat.
        piece.outputs.sort()
    return pieces


def _is_of_input(node: Node, effects: Effects) -> bool:
    return any(alias.op == "placeholder" for alias in effects.aliases(node))
