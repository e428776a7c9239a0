"""The private parts of Dynamo with which the trace of one layer is watched, and repeated for another."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Graph, Node

from opweld.custom_ops.runtime.features import Feature, Untested
from opweld.custom_ops.runtime.overrides import overridden

Source = Any
"""Dynamo's path from a frame's variables to a value."""
Variable = Any
"""What stands for a value while Dynamo traces."""

# What a guard promises, and what counts as a side effect, can change under the same names.
_KNOWN_RELEASES = ((2, 11), (2, 16))
_VARIABLES = ("Constant", "ConstDict", "List", "Tensor", "Tuple", "UserDefinedObject")
# The meta device allocates nothing, and no view can overrun this.
_ANY_SIZE = 1 << 56


def _check_release() -> None:
    oldest, newest = _KNOWN_RELEASES
    if not oldest <= tuple(map(int, torch.__version__.split(".")[:2])) <= newest:
        raise Untested(f"torch {torch.__version__} is not a release whose tracer opweld knows")


SHARED_TRACES = Feature(
    "the tracing of equal layers once",
    "Dynamo traces each of them",
    _check_release,
    "torch._dynamo.side_effects:SideEffects.check_allowed_side_effect",
    "torch._dynamo.side_effects:SideEffects.is_modified",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step",
    "torch._dynamo.variables:UnspecializedNNModuleVariable.call_function",
    "torch._dynamo.variables.base:MutationType",
    "torch._dynamo.variables.base:SourceType.New",
    "torch._dynamo.variables.builder:VariableBuilder",
    "torch._dynamo.variables.builder:handle_traced_output",
    "torch._dynamo.variables.lazy:LazyVariableTracker.peek_value",
    "torch._dynamo.variables.iter:IteratorVariable",
    *(f"torch._dynamo.variables:{name}Variable" for name in _VARIABLES),
    "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
    "torch._dynamo.source:NNModuleSource",
    "torch._guards:ChainedSource",
    "torch._guards:Source",
    "torch:_check",
    "torch._subclasses.fake_tensor:FakeTensor",
    "torch.utils._python_dispatch:_disable_current_modes",
)


class Watcher(Protocol):
    def call(self, tracer: "Tracer", module: Variable, arguments: Any, trace: Callable[[], Variable]) -> Variable:
        """In place of a module's call, which `trace` makes."""

    def step(self, instruction: Any, stack: list[Variable]) -> None:
        """Before each instruction."""

    def note_birth(self, identity: object) -> None:
        """A mutable object is made."""

    def note_mutation(self, identity: object, read_state: Callable[[], object]) -> None:
        """Before it. `identity` is that of `note_birth`. Two readings are equal only if the state is."""


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """What Dynamo traces in this block and thread."""
    from torch._dynamo import side_effects, symbolic_convert, variables
    from torch._dynamo.variables import base

    def call(original: Callable[..., Any], module: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        return watcher.call(Tracer(tx), module, (args, kwargs), lambda: original(module, tx, args, kwargs))

    def step(original: Callable[..., Any], tx: Any) -> Any:
        if tx.instruction_pointer is not None:
            watcher.step(tx.instructions[tx.instruction_pointer], tx.stack)
        return original(tx)

    def make(original: Callable[..., None], identity: Any, kind: Any) -> None:
        original(identity, kind)
        if kind is base.SourceType.New:
            watcher.note_birth(identity)

    def mutate(original: Callable[..., Any], effects: Any, variable: Variable) -> Any:
        # A loop over the layers advances an iterator of its own.
        is_loop = variable.source is None and _is_iterator(variable)
        # The copy of a tensor would lack its attributes, so even a new one counts as old.
        identity = variable if isinstance(variable, variables.TensorVariable) else variable.mutation_type
        if not is_loop:
            watcher.note_mutation(identity, lambda: _assigned_attributes(effects, variable))
        return original(effects, variable)

    with ExitStack() as stack:
        stack.enter_context(overridden(variables.UnspecializedNNModuleVariable, "call_function", call))
        stack.enter_context(overridden(symbolic_convert.InstructionTranslatorBase, "step", step))
        stack.enter_context(overridden(base.MutationType, "__init__", make))
        stack.enter_context(overridden(side_effects.SideEffects, "check_allowed_side_effect", mutate))
        yield


def _assigned_attributes(effects: Any, variable: Variable) -> object:
    """Any other kind of object may hold more than attributes, and equals nothing."""
    from torch._dynamo.variables import UserDefinedObjectVariable

    if type(variable) is not UserDefinedObjectVariable:
        return object()
    assigned = effects.store_attr_mutations.get(variable, {})
    return {name: _constant_or_opaque(held.realize()) for name, held in assigned.items()}


def _constant_or_opaque(variable: Variable) -> object:
    return repr(variable.value) if _is_constant(variable) else Opaque(variable)


def _is_constant(variable: Variable) -> bool:
    from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable

    return isinstance(variable, ConstantVariable) and not isinstance(variable, UserDefinedObjectVariable)


def _is_iterator(variable: Variable) -> bool:
    from torch._dynamo.variables.iter import IteratorVariable

    return isinstance(variable, IteratorVariable)


@dataclasses.dataclass(frozen=True)
class Guard:
    source: Source
    check: Any

    @property
    def kind(self) -> str:
        return getattr(self.check, "func", self.check).__name__

    @property
    def settings(self) -> dict[str, Any]:
        return getattr(self.check, "keywords", {})

    @property
    def is_pin(self) -> bool:
        """Whether `Tracer.pin` made it."""
        return self.check is _pin()

    @property
    def can_be_moved(self) -> bool:
        """Whether it learns what to expect from the value at its source, and holds nothing else of that value."""
        from torch._dynamo.guards import GuardBuilder
        from torch._guards import Source as AnySource

        is_method = getattr(GuardBuilder, self.kind, None) is getattr(self.check, "func", self.check)
        plain = (AnySource, str, int, type(None))
        return is_method and all(isinstance(each, plain) for each in self.settings.values())


@functools.cache
def _pin() -> Callable[..., None]:
    from torch._dynamo.guards import GuardBuilder

    return functools.partial(GuardBuilder.EQUALS_MATCH)


class Tracer:
    """One attempt at tracing a frame."""

    def __init__(self, tx: Any) -> None:
        self._tx, self._output = tx, tx.output
        self.graph: Graph = tx.output.graph

    @property
    def is_at_top_level(self) -> bool:
        """False within a higher-order op, and after a graph break."""
        return self._output.current_tracer is self._output.root_tracer and not self._output.should_exit

    def value_at(self, source: Source) -> Any:
        """As the frame found it, without what the trace has assigned since."""
        return eval(source.name, {"L": self._output.local_scope, "G": self._output.global_scope})

    def has_modified(self, value: object) -> bool:
        effects = self._output.side_effects
        return value in effects and effects.is_modified(effects[value])

    def guards(self) -> list[Guard]:
        return [Guard(guard.originating_source, guard.create_fn) for guard in self._output.guards]

    def ordered_dictionaries(self) -> set[Source]:
        """Those whose order of keys is guarded. Adding one guards it."""
        return self._output.guard_on_key_order

    def add_guard(self, guard: Guard) -> None:
        made = guard.source.make_guard(guard.check)
        made.user_stack = []  # Dynamo would walk the stack for each.
        self._output.guards.add(made, collect_debug_stack=False)

    def pin(self, source: Source) -> None:
        """Guards a constant, in a way that can be told from Dynamo's own guards."""
        self.add_guard(Guard(source, _pin()))

    def input_at(self, source: Source) -> Node:
        """Makes a tensor an input of the graph, with its guards."""
        from torch._dynamo.variables.builder import VariableBuilder

        return VariableBuilder(self._tx, source)(self.value_at(source)).as_proxy().node

    def variable_of(self, result: Any) -> Variable:
        """Of a node that has its example value, None, or a tuple of those."""
        from torch._dynamo import variables
        from torch._dynamo.variables.builder import handle_traced_output

        if isinstance(result, tuple):
            return variables.TupleVariable([self.variable_of(item) for item in result])
        if result is None:
            return constant(None)
        proxy = self._output.current_tracer.proxy(result)
        return handle_traced_output(result.meta["example_value"], self._tx, proxy, {}, None, variables.TensorVariable)


def constant(value: object) -> Variable:
    from torch._dynamo.variables import ConstantVariable

    return ConstantVariable.create(value)


def source_of(variable: Variable) -> Source | None:
    """Adds no guard."""
    from torch._dynamo.source import NNModuleSource

    source = vars(variable).get("source")
    while isinstance(source, NNModuleSource):
        source = source.base
    return source


def source_of_input(node: Node) -> Source | None:
    return node.meta["grapharg"].source if "grapharg" in node.meta else None


def value_of_input(node: Node) -> object:
    return node.meta["grapharg"].example if "grapharg" in node.meta else None


def unread_integer(variable: Variable) -> int | None:
    """Dynamo guards a constant when the program first looks at it, and not while it is only passed along."""
    from torch._dynamo.variables.lazy import LazyVariableTracker

    if not issubclass(type(variable), LazyVariableTracker) or variable.is_realized() or not source_of(variable):
        return None
    return variable.peek_value() if type(variable.peek_value()) is int else None


def items_of(variable: Variable) -> list[Variable] | None:
    """None unless it is a plain list or tuple."""
    from torch._dynamo.variables import ListVariable, TupleVariable

    return variable.realize().items if type(variable.realize()) in (ListVariable, TupleVariable) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """Equal only for the same object."""

    variable: Variable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.variable is other.variable

    def __hash__(self) -> int:
        return id(self.variable)


def contents(given: Any) -> Any:
    """Variables as Python's own containers and constants, with a node for each tensor."""
    from torch._dynamo import variables

    if type(given) in (list, tuple):
        return type(given)(map(contents, given))
    if type(given) is dict:
        return {key: contents(item) for key, item in given.items()}
    variable = given.realize()
    kind = type(variable)
    if kind is variables.TensorVariable:
        return variable.as_proxy().node
    if _is_constant(variable):
        return variable.as_python_constant()
    if kind in (variables.ListVariable, variables.TupleVariable):
        return variable.python_type()(map(contents, variable.items))
    if kind is variables.ConstDictVariable and all(key.vt.is_python_constant() for key in variable.items):
        return {key.vt.as_python_constant(): contents(item) for key, item in variable.items.items()}
    return Opaque(variable)


def is_under(source: Source, roots: Any) -> bool:
    while source is not None and source not in roots:
        source = getattr(source, "base", None)
    return source is not None


def moved(source: Any, roots: dict[Hashable, Source]) -> Any:
    """The same path from another root. `roots` also remembers the paths that have been moved."""
    from torch import _guards

    if not isinstance(source, _guards.Source):
        return source
    if source not in roots:
        names = ("base", "index") if isinstance(source, _guards.ChainedSource) else ()
        parts = {name: moved(vars(source)[name], roots) for name in names if name in vars(source)}
        is_same = all(part is getattr(source, name) for name, part in parts.items())
        roots[source] = source if is_same else dataclasses.replace(source, **parts)
    return roots[source]


def assume_equal(ours: int | torch.SymInt, theirs: int | torch.SymInt) -> None:
    """For sizes that are equal in the traced call. It adds a guard if they need not be."""
    torch._check(ours == theirs)


def new_memory() -> torch.UntypedStorage:
    return torch.UntypedStorage(_ANY_SIZE, device="meta")


def fake_like(example: Any, memory: torch.UntypedStorage) -> Tensor:
    """The same layout in other memory. Running the op again would take ten times as long."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch.inference_mode(False):
        whole = torch.empty(0, dtype=example.dtype, device="meta").set_(memory, 0, (0,), (1,))
        view = whole.as_strided(example.shape, example.stride(), example.storage_offset())
        return FakeTensor(example.fake_mode, view.requires_grad_(example.requires_grad), example.device)
