"""The trace of one layer's call, and its copy for an equal layer.

The copy has the nodes, the inputs and the guards that tracing would have given. Dynamo guards every constant that a
trace depends on, so a trace that leaves the layer's index unguarded holds for any index.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opweld.graph_passes.compat import tracer_internals as dynamo
from opweld.graph_passes.compat.torch_internals import is_plain, tree_leaves
from opweld.graph_passes.compat.tracer_internals import Guard, Opaque, Source, Tracer
from opweld.graph_passes.matching.effects import nodes_in
from opweld.graph_passes.matching.examples import Copier, frozen, layouts_of, modes, tensors_in
from opweld.graph_passes.matching.values import tensor, value
from opweld.graph_passes.repeats.likeness import INDEX, Likeness
from opweld.graph_passes.repeats.pieces import changes_layout
from opweld.graph_passes.report import Report


class Unrepeatable(Exception):
    """The trace holds for its own layer alone, for this reason."""


class Lookup(NamedTuple):
    """`sequence[index]`, as a layer finds its part of a cache."""

    index: Source
    sequence: Opaque


class Comparison(NamedTuple):
    index: Source
    test: Callable[[int], bool]
    outcome: bool


class Call:
    """A layer, and what it is given."""

    def __init__(self, layer: Source, arguments: Any) -> None:
        self.layer = layer
        self.tensors = list(dict.fromkeys(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)))
        examples = list(map(tensor, self.tensors))
        if not all(map(is_plain, examples)):
            raise Unrepeatable("it is given a tensor subclass")
        self._layouts = layouts_of(examples)
        self._rest = frozen(arguments, {node: number for number, node in enumerate(self.tensors)}), modes()

    def is_like(self, other: "Call") -> bool:
        """Sizes are read anew, since Dynamo may have learnt in the meantime that two of them are equal."""
        return self._rest == other._rest and frozen(self._layouts) == frozen(other._layouts)


@dataclass
class Trace:
    """Its roots are the layer and what that looked up by its index. Their tensors are its `own` inputs."""

    call: Call
    lookups: list[Lookup] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    sites: Report = field(default_factory=Report)
    """Those that were captured or declined during the trace."""

    def close(self, tracer: Tracer, nodes: list[Node], result: Any) -> None:
        self.nodes, self.result = nodes, result
        _check_nodes(nodes, result)
        self.roots = self._roots_of(tracer, self.call.layer) or []
        self.likeness = _likeness(tracer, self.roots)
        used = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
        bound = {*nodes, *self.call.tensors}
        free = [node for node in used if node not in bound]
        self.own = [node for node in free if dynamo.is_under(dynamo.source_of_input(node), self.roots)]
        self.shared = [node for node in free if node not in self.own]
        inputs = map(dynamo.source_of_input, tracer.graph.find_nodes(op="placeholder"))
        if any(is_index(source) and dynamo.is_under(source, self.roots) for source in inputs):
            raise Unrepeatable("its index is an input of the graph")
        if not all(isinstance(value(node), Tensor) and is_plain(tensor(node)) for node in self.own):
            raise Unrepeatable("it holds a tensor subclass, or a number that varies")
        if not all(isinstance(tracer.value_at(dynamo.source_of_input(node)), Tensor) for node in self.own):
            raise Unrepeatable("it holds a float that varies")  # Dynamo passes that as a tensor.
        numbers = {node: n for n, node in enumerate((*self.call.tensors, *self.own, *self.shared, *nodes))}
        calls = [(node.op, node.target, frozen((node.args, node.kwargs), numbers)) for node in nodes]
        parts = [self.likeness.number_of(dynamo.value_of_input(node)) for node in self.own]
        self.code = calls, parts, self.shared, frozen(result, numbers), [lookup.sequence for lookup in self.lookups]
        self._take_guards(tracer)

    def _take_guards(self, tracer: Tracer) -> None:
        roots = set(self.roots)
        guards = [guard for guard in tracer.guards() if dynamo.is_under(guard.source, roots)]
        self.tensor_sources = [guard.source for guard in guards if guard.kind == "TENSOR_MATCH"]
        self.guards = [guard for guard in guards if guard.kind != "TENSOR_MATCH"]
        self.ordered = [source for source in tracer.ordered_dictionaries() if dynamo.is_under(source, roots)]
        compared = (guard.source for guard in self.guards if guard.kind in ("CONSTANT_MATCH", "EQUALS_MATCH"))
        values = {source: tracer.value_at(source) for source in compared}
        self.strings = {source: held for source, held in values.items() if isinstance(held, str | dict)}
        for guard in self.guards:
            if is_index(guard.source) and guard.kind != "TYPE_MATCH" and not guard.is_pin:
                raise Unrepeatable("it computes with its index")
            if not guard.can_be_moved:
                raise Unrepeatable(f"it has a guard of the kind {guard.kind}")

    def _roots_of(self, tracer: Tracer, layer: Source) -> list[Source] | None:
        """None if that layer's index would lead the trace another way."""
        paths = {self.call.layer: layer}
        for source, test, outcome in self.comparisons:
            if test(tracer.value_at(dynamo.moved(source, paths))) != outcome:
                return None
        roots = [layer]
        for source, sequence in self.lookups:
            items, index = dynamo.items_of(sequence.variable) or [], tracer.value_at(dynamo.moved(source, paths))
            if not 0 <= index < len(items) or not (root := dynamo.source_of(items[index])):
                return None
            roots.append(root)
        return roots

    def agrees_with(self, other: "Trace") -> bool:
        """What a layer reaches by a fixed path, such as a cache's first layer, is its own in at most one of the two."""
        is_alike = self.call.is_like(other.call) and self.code == other.code
        is_alike &= list(self.strings.values()) == list(other.strings.values())
        is_apart = set(self.roots).isdisjoint(other.roots)
        return is_alike and is_apart and self.likeness.description == other.likeness.description

    def paths_to(self, tracer: Tracer, call: Call, witness: "Trace") -> dict[Hashable, Source] | None:
        """From this trace's roots to those of the call, if the trace holds for it. `witness` agrees with the trace."""
        if not call.is_like(self.call):
            return None
        # A tensor that both traces were given might also have been reached in another way.
        given = zip(self.call.tensors, witness.call.tensors, call.tensors, strict=True)
        if any(first is second and new is not first for first, second, new in given):
            return None
        if Likeness(tracer.value_at(call.layer)).description[0] != self.likeness.description[0]:
            return None
        if not (roots := self._roots_of(tracer, call.layer)):
            return None
        likeness = _likeness(tracer, roots)
        if likeness.description != self.likeness.description:
            return None
        for node in self.shared:
            number = self.likeness.number_of(dynamo.value_of_input(node))
            if number is not None and likeness.parts[number] is not self.likeness.parts[number]:
                return None
        paths: dict[Hashable, Source] = dict(zip(self.roots, roots, strict=True))
        if any(tracer.value_at(dynamo.moved(source, paths)) != held for source, held in self.strings.items()):
            return None
        pairs = [(guard.source, guard.settings["source_b"]) for guard in self.guards if "source_b" in guard.settings]
        values = ([tracer.value_at(dynamo.moved(source, paths)) for source in pair] for pair in pairs)
        return paths if all(operator.is_(*pair) for pair in values) else None

    def repeat(self, tracer: Tracer, call: Call, paths: dict[Hashable, Source]) -> Any:
        """Adds the call to the graph, and returns its result."""
        for guard in self.guards:
            tracer.add_guard(_moved_guard(guard, paths))
        tracer.ordered_dictionaries().update(dynamo.moved(source, paths) for source in self.ordered)
        sources = dict.fromkeys((*map(dynamo.source_of_input, self.own), *self.tensor_sources))
        inputs = {source: tracer.input_at(dynamo.moved(source, paths)) for source in sources}
        copies = dict(zip(self.call.tensors, call.tensors, strict=True))
        for node in self.own:
            copies[node] = inputs[dynamo.source_of_input(node)]
            ours, theirs = ((*tensor(each).shape, *tensor(each).stride()) for each in (copies[node], node))
            for pair in zip(ours, theirs, strict=True):
                if frozen(pair[0]) != frozen(pair[1]):  # Comparing their expressions takes far longer.
                    dynamo.assume_equal(*pair)
        copies |= {node: node for node in self.shared}
        examples = ([each for node in side for each in tensors_in(value(node))] for side in (copies, copies.values()))
        copy_of = Copier(zip(*examples, strict=True))
        for node in self.nodes:
            # `node_copy` would count upwards from the node's own name, which takes longer with each layer.
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = tracer.graph.create_node(node.op, node.target, args, kwargs, type_expr=node.type)
            copies[node].meta.update(node.meta)
            if "example_value" in node.meta:
                copies[node].meta["example_value"] = copy_of(value(node))
        return map_arg(self.result, copies.__getitem__)


def is_index(source: Source | None) -> bool:
    return source is not None and INDEX in (getattr(source, "member", None), getattr(source, "index", None))


def _likeness(tracer: Tracer, roots: list[Source]) -> Likeness:
    likeness = Likeness(*map(tracer.value_at, roots))
    if not roots or any(map(tracer.has_modified, likeness.parts)):
        raise Unrepeatable("the call has assigned to its state")
    return likeness


def _check_nodes(nodes: list[Node], result: Any) -> None:
    leaves = result if type(result) is tuple else (result,)
    if not all(leaf is None or isinstance(leaf, Node) for leaf in leaves) or not set(nodes_in(result)) <= set(nodes):
        raise Unrepeatable("it returns more than new tensors")
    for node in nodes:
        examples = tensors_in(value(node))
        if not all(is_plain(each) and each.grad_fn is None and not each.is_conj() for each in examples):
            raise Unrepeatable("it needs a gradient, or works on a tensor subclass")
        if "unbacked_bindings" in node.meta or changes_layout(node):
            raise Unrepeatable("a layout in it depends on data, or changes in place")


def _moved_guard(guard: Guard, paths: dict[Hashable, Source]) -> Guard:
    settings = {name: dynamo.moved(setting, paths) for name, setting in guard.settings.items()}
    check = guard.check if settings == guard.settings else functools.partial(guard.check, **settings)
    return Guard(dynamo.moved(guard.source, paths), check)
