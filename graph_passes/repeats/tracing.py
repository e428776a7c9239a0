"""While Dynamo traces a model, two of its equal layers are traced, and the others become copies of those."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph

from opweld.graph_passes import capture
from opweld.graph_passes.compat import tracer_internals as dynamo
from opweld.graph_passes.compat.tracer_internals import SHARED_TRACES, Opaque, Source, Tracer, Variable
from opweld.graph_passes.matching.examples import modes
from opweld.graph_passes.repeats.traces import Call, Comparison, Lookup, Trace, Unrepeatable, is_index

# For a test `a < b`, the one that takes b first.
_REFLECTED = {
    "<": operator.gt,
    "<=": operator.ge,
    ">": operator.lt,
    ">=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}

log = logging.getLogger("opweld")


@contextmanager
def equal_layers_traced_once() -> Iterator[None]:
    """For what is traced for the backend in this block and thread."""
    if not SHARED_TRACES.is_on:
        yield
        return
    with dynamo.watching(_Watcher()):
        yield


@contextmanager
def _judging(layer: Source) -> Iterator[None]:
    """The block adds no call to the graph, so the layer can still be traced if it fails."""
    with SHARED_TRACES.attempt():
        try:
            yield
        except Unrepeatable as reason:
            log.debug("traces %s by itself, since %s", layer.name, reason)


class _Watcher:
    def __init__(self) -> None:
        self._graph: Graph | None = None
        self._shares_layers = False
        self._traces: list[Trace] = []
        self._agreed: list[tuple[Trace, Trace]] = []
        self._open: tuple[Tracer, Trace] | None = None
        self._born: dict[int, object] = {}
        """Since the latest trace began. No finished trace has been given any of these."""
        self._earlier_states: dict[int, tuple[Callable[[], object], object]] = {}
        """Of the older objects that the open trace has assigned to, which it may yet put back."""

    def call(self, tracer: Tracer, module: Variable, arguments: Any, trace: Callable[[], Variable]) -> Variable:
        source = dynamo.source_of(module)
        is_in_a_list = str(getattr(source, "index", "")).isdigit()
        if self._open or not is_in_a_list or not tracer.is_at_top_level:
            return trace()
        if tracer.graph is not self._graph:
            self._graph, self._shares_layers = tracer.graph, capture.shares_layers()
            self._forget()
        if not self._shares_layers:
            return trace()
        call = known = paths = None
        with _judging(source):
            call = Call(source, dynamo.contents(arguments))
            found = ((known, known.paths_to(tracer, call, witness)) for known, witness in self._agreed)
            known, paths = next((pair for pair in found if pair[1]), (None, None))
        if call is None or not SHARED_TRACES.is_on:
            return trace()
        if known is None or paths is None:
            return self._record(tracer, call, trace)
        capture.repeat(known.sites)
        return tracer.variable_of(known.repeat(tracer, call, paths))

    def _record(self, tracer: Tracer, call: Call, trace: Callable[[], Variable]) -> Variable:
        new, last, before = Trace(call), next(iter(reversed(tracer.graph.nodes)), None), modes()
        self._open, self._earlier_states = (tracer, new), {}
        self._born.clear()
        try:
            with capture.noting(new.sites):
                result = trace()
        finally:
            self._open = None
        added = list(itertools.takewhile(lambda node: node is not last, reversed(tracer.graph.nodes)))
        with _judging(call.layer):
            is_restored = all(read() == state for read, state in self._earlier_states.values())
            if not is_restored or modes() != before or not tracer.is_at_top_level:
                self._forget()
                raise Unrepeatable("it has an effect outside the graph")
            new.close(tracer, [node for node in added[::-1] if node.op != "placeholder"], dynamo.contents(result))
            if witness := next(filter(new.agrees_with, self._traces), None):
                self._agreed.append((new, witness))
            self._traces.append(new)
        return result

    def step(self, instruction: Any, stack: list[Variable]) -> None:
        """Notes the uses of the index that can be checked for another layer, and keeps Dynamo from guarding those."""
        if not self._open:
            return
        tracer, trace = self._open
        name = instruction.opname
        is_lookup = name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]")
        if is_lookup or (name.startswith("POP_JUMP") and name.endswith("NONE")):
            place = -1
        elif name in ("COMPARE_OP", "IS_OP"):
            place = -2
        else:
            return
        source = dynamo.source_of(stack[place])
        if not is_index(source) or not dynamo.is_under(source, [trace.call.layer]):
            return
        if (index := dynamo.unread_integer(stack[place])) is None:
            return
        if is_lookup:
            if dynamo.items_of(stack[-2]) is None:
                return
            if (lookup := Lookup(source, Opaque(stack[-2].realize()))) not in trace.lookups:
                trace.lookups.append(lookup)
        elif name == "IS_OP":
            if dynamo.contents(stack[-1]) is not None:
                return
        elif name == "COMPARE_OP":
            if type(other := dynamo.contents(stack[-1])) is not int or instruction.argval not in _REFLECTED:
                return
            test = functools.partial(_REFLECTED[instruction.argval], other)
            trace.comparisons.append(Comparison(source, test, test(index)))
        tracer.pin(source)
        stack[place] = dynamo.constant(index)

    def note_birth(self, identity: object) -> None:
        self._born[id(identity)] = identity

    def note_mutation(self, identity: object, read_state: Callable[[], object]) -> None:
        """A known trace may have read what is changed."""
        if id(identity) in self._born:
            return
        if not self._open:
            self._forget()
        elif id(identity) not in self._earlier_states:
            self._earlier_states[id(identity)] = read_state, read_state()

    def _forget(self) -> None:
        self._traces.clear()
        self._agreed.clear()
