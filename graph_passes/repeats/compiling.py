"""Compiles each distinct piece of a graph once, and calls the pieces in turn."""

import logging
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opweld.graph_passes.compat.cuda_graph_internals import keeps_its_address
from opweld.graph_passes.compat.piece_internals import (
    PIECES,
    backend_fakes,
    has_backend_fakes,
    mark_static_inputs,
    run_and_unwrap,
)
from opweld.graph_passes.compat.torch_internals import Compiler, is_contiguous
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.examples import frozen
from opweld.graph_passes.matching.values import hint, is_tensor, value
from opweld.graph_passes.matching.views import inverse
from opweld.graph_passes.repeats.periods import find_cuts
from opweld.graph_passes.repeats.pieces import Indivisible, Piece, check_divisible, cut

_ALIGNMENT = 16

log = logging.getLogger("opweld")


def compile_in_pieces(compiler: Compiler, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph in which too little repeats is compiled whole."""
    if not has_backend_fakes():
        return compiler(module, inputs)
    graph, programs = module.graph, []
    with PIECES.attempt():
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        effects = Effects(graph, frozenset())
        try:
            if cuts := find_cuts(nodes, effects):
                check_divisible(graph, effects)
                pieces = cut(graph, nodes, cuts, effects)
                programs = _plan(module, pieces)
        except Indivisible as reason:
            log.info("compiles each of a graph's equal layers, since %s", reason)
    if not programs:
        return compiler(module, inputs)
    distinct = list(dict.fromkeys(programs))
    log.info("compiles %d pieces of a graph, for %d calls", len(distinct), len(programs))
    for program in distinct:
        program.compile(compiler, is_last=program is programs[-1])
    return _chain(module, pieces, programs, effects)


class _Program:
    """The code of all the pieces that are equal."""

    def __init__(self, module: GraphModule, examples: list[Any], passed_on: list[int]) -> None:
        self._module, self._examples = module, examples
        with backend_fakes():
            results = module(*examples) if passed_on else ()
        self._orders = {index: _order_in_memory(results[index]) for index in passed_on}
        self.layouts = {index: _Layout.dense(results[index], order) for index, order in self._orders.items()}
        self._plain = [index for index, order in self._orders.items() if order is None]
        self._permuted = [(index, order, inverse(order)) for index, order in self._orders.items() if order]

    def compile(self, compiler: Compiler, is_last: bool) -> None:
        """AOTAutograd's wrapper stays around the last piece, since it marks which sizes of the results vary."""
        compiled = compiler(self._module, self._examples)
        del self._module, self._examples

        def wrapped(arguments: list[Any]) -> Sequence[Any]:
            return compiled(*arguments)

        def first(arguments: list[Any]) -> Sequence[Any]:
            results, unwrapped = run_and_unwrap(compiled, arguments)
            self._call = unwrapped or wrapped
            return results

        self._call = wrapped if is_last else first

    def run(self, arguments: list[Any]) -> list[Any]:
        """Inductor keeps the order of a result's strides but may pad them, which the next piece would not expect."""
        results = list(self._call(arguments))
        for index in self._plain:
            results[index] = results[index].contiguous()
        for index, order, back in self._permuted:
            results[index] = results[index].permute(order).contiguous().permute(back)
        return results


class _Layout:
    """All that Inductor's code assumes of a tensor."""

    def __init__(self, example: Tensor) -> None:
        offset = example.storage_offset()
        self._offset = offset % max(_ALIGNMENT // example.itemsize, 1) if isinstance(offset, int) else 0
        self._example = example
        self.key = frozen((example.shape, example.stride(), self._offset, example.dtype, example.device))

    @classmethod
    def dense(cls, example: Tensor, order: list[int] | None) -> "_Layout":
        """Axes of size 1 get the same strides, whichever piece made the tensor."""
        with backend_fakes():
            fresh = example.new_empty([example.shape[axis] for axis in order or range(example.dim())])
            return cls(fresh.permute(inverse(order)) if order else fresh)

    def example(self) -> Tensor:
        like = self._example
        with backend_fakes():
            fresh = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
            if not self._offset:
                return fresh
            memory = fresh.new_empty(fresh.untyped_storage().nbytes() // like.itemsize + self._offset)
            return memory.as_strided(like.shape, like.stride(), self._offset).detach()


def _order_in_memory(example: Tensor) -> list[int] | None:
    """None if it is contiguous."""
    if is_contiguous(example):
        return None
    order = sorted(range(example.dim()), key=lambda axis: -hint(example.stride()[axis]))
    with backend_fakes():
        if not is_contiguous(example.permute(order)):
            raise Indivisible("a tensor that its layers share has gaps")
    return order


def _plan(module: GraphModule, pieces: Sequence[Piece]) -> list[_Program]:
    layouts = {node: _Layout(value(node)) for node in module.graph.find_nodes(op="placeholder") if is_tensor(node)}
    consumed = {node for piece in pieces for node in piece.inputs}
    known: dict[Hashable, _Program] = {}
    programs = []
    for piece in pieces:
        passed_on = [index for index, node in enumerate(piece.outputs) if node in consumed]
        are_static = tuple(map(keeps_its_address, piece.inputs))
        given = tuple(layouts[node].key for node in piece.inputs if node in layouts)
        key = piece.code(), given, are_static, tuple(passed_on)
        if key not in known:
            examples = [layouts[node].example() if node in layouts else value(node) for node in piece.inputs]
            part = piece.module(module, examples)
            mark_static_inputs(part, module, are_static)
            known[key] = _Program(part, examples, passed_on)
        programs.append(known[key])
        layouts |= {piece.outputs[index]: layout for index, layout in known[key].layouts.items()}
    if 2 * len(known) > len(pieces) + 2:
        raise Indivisible("they are not wired alike")
    return programs


def _chain(
    module: GraphModule, pieces: Sequence[Piece], programs: Sequence[_Program], effects: Effects
) -> Callable[..., Any]:
    """A value is dropped before the last piece that reads it runs, so that the piece can free it."""
    inputs, (output,) = module.graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="output")
    returned: Any = output.args[0]
    slots = {node: slot for slot, node in enumerate((*inputs, *(node for piece in pieces for node in piece.outputs)))}
    last_readers = {node: piece for piece in pieces for node in piece.inputs if node.op != "placeholder"}
    calls = []
    for piece, program in zip(pieces, programs, strict=True):
        spent = [slots[node] for node in piece.inputs if last_readers.get(node) is piece and node not in returned]
        calls.append((_getter(piece.inputs, slots), spent, program.run))
    results, written = _getter(returned, slots), _getter(list(filter(effects.writers, inputs)), slots)

    def run(*given: Any) -> Sequence[Any]:
        values = list(given)
        for fetch, spent, call in calls:
            arguments = list(fetch(values))
            for slot in spent:
                values[slot] = None
            values += call(arguments)
        torch.autograd.graph.increment_version(written(values))
        return results(values)

    return run


def _getter(nodes: Sequence[Node], slots: dict[Node, int]) -> Callable[[list[Any]], Sequence[Any]]:
    places = [slots[node] for node in nodes]
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]
