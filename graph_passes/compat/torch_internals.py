"""The private or experimental torch APIs for what Dynamo traces: tensors, sizes, ops and modules."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature, Missing
from opweld.custom_ops.runtime.torch_internals import OpOverload

if TYPE_CHECKING:
    from torch._ops import OpOverloadPacket
else:
    OpOverloadPacket = type(torch.ops.aten.add)

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

_SHAPES = "torch.fx.experimental.symbolic_shapes"
_FAKES = "torch._subclasses.fake_tensor"


def _assert_on_host(condition: torch.Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def leave_unmarked(*args: Any, **kwargs: Any) -> None:
    pass


def _read_attributes_of_instances() -> object:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    op: Any = torch.ops.aten.add_
    return op._qualified_op_name, op.Tensor._schema.arguments[0].alias_info.is_write, ShapeEnv().var_to_sources


_SHARDED = (
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed._functional_collectives:AsyncCollectiveTensor.elem",
)
REWRITING = Feature(
    "the rewrites",
    "Inductor compiles each graph as it is",
    "torch:UntypedStorage._cdata",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_functorch.get_unwrapped",
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    "torch._dynamo:config.assume_static_by_default",
    "torch._inductor.config:fallback_random",
    "torch._inductor.config:freezing",
    "torch._inductor.config:patch",
    "torch._inductor.config:triton.cudagraphs",
    "torch._inductor.inductor_prims:force_stride_order",
    "torch._prims_common:is_contiguous_or_false",
    "torch.autograd.forward_ad:_current_level",
    "torch.fx.experimental.sym_node:SymNode.expr",
    "torch.fx.experimental.sym_node:SymNode.hint",
    f"{_SHAPES}:ShapeEnv",
    *(_SHARDED if torch.distributed.is_available() else ()),
    _read_attributes_of_instances,
)
AttrSource = REWRITING.get("torch._dynamo.source:AttrSource")
ChainedSource = REWRITING.get("torch._dynamo.source:ChainedSource")
FakeTensor = REWRITING.get(f"{_FAKES}:FakeTensor")
GuardOnDataDependentSymNode = REWRITING.get(f"{_SHAPES}:GuardOnDataDependentSymNode")
HigherOrderOperator = REWRITING.get("torch._ops:HigherOrderOperator")
LocalSource = REWRITING.get("torch._dynamo.source:LocalSource")
TypeSource = REWRITING.get("torch._dynamo.source:TypeSource")
add_to_each = REWRITING.get("torch:_foreach_add_")
current_trace = REWRITING.get("torch._guards:TracingContext.get")
"""Its result stands for one graph, from the start of its tracing until its backend returns."""
enable_python_dispatcher = REWRITING.get("torch._dispatch.python:enable_python_dispatcher")
is_traceable_wrapper_subclass = REWRITING.get("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
maybe_get_fake_mode = REWRITING.get(f"{_FAKES}:maybe_get_fake_mode")
tree_leaves = REWRITING.get("torch.utils._pytree:tree_leaves")
InductorWrapper = REWRITING.get("torch:_TorchCompileInductorWrapper")
wraps_inductor = False
with REWRITING.attempt():
    inspect.signature(InductorWrapper).bind("mode", "options", "dynamic")
    wraps_inductor = not issubclass(InductorWrapper, Missing)
# Code that runs without the rewrites calls these too.
assert_on_device = REWRITING.get("torch:_assert_async", _assert_on_host)
guard_scalar = REWRITING.get(f"{_SHAPES}:guard_scalar", lambda value: value)
statically_known_true = REWRITING.get(f"{_SHAPES}:statically_known_true", bool)


SHAPE_HINTS = Feature("marking lengths as dynamic", "a second length compiles once more")
maybe_mark_dynamic = SHAPE_HINTS.get("torch._dynamo:maybe_mark_dynamic", leave_unmarked)
mark_static = SHAPE_HINTS.get("torch._dynamo:mark_static", leave_unmarked)

SEEING_HOOKS = Feature(
    "the search for a module's hooks",
    "every module is taken to have some",
    lambda: (torch.nn.Module()._forward_hooks, torch.nn.Module()._forward_pre_hooks),
)
_SEES_HOOKS = SEEING_HOOKS.is_on  # A constant, since Dynamo traces `has_hooks`.


def storing_op() -> OpOverload:
    """`op(tensor, strides)` has the tensor's values, which Inductor has to write to memory."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order


def without_recompile_limit() -> AbstractContextManager[Any]:
    settings: Any = torch.compiler.config
    return settings.patch(recompile_limit=settings.accumulated_recompile_limit)


def is_tracing_a_transform() -> bool:
    """Whether Dynamo is within `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs more than its class's `forward`."""
    if not _SEES_HOOKS:
        return True
    return bool(module._forward_hooks) or bool(module._forward_pre_hooks) or "forward" in module.__dict__


def registered_op(target: object) -> tuple[str, str] | None:
    """The namespace and name of a `torch.ops` operator, whichever overload it is."""
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    if not isinstance(packet, OpOverloadPacket):
        return None
    namespace, name = packet._qualified_op_name.split("::")
    return namespace, name


def declares_mutation(target: object) -> bool:
    if isinstance(target, OpOverloadPacket):
        return any(declares_mutation(getattr(target, overload)) for overload in target.overloads())
    return isinstance(target, OpOverload) and target._schema.is_mutable


def parameters_of(op: Any) -> list[str]:
    return [parameter.name for parameter in _parameters(op)]


def mutated_parameters(op: Any) -> list[str]:
    return [parameter.name for parameter in _parameters(op) if parameter.alias_info and parameter.alias_info.is_write]


def _parameters(op: OpOverload | OpOverloadPacket) -> list[Any]:
    return (op.default if isinstance(op, OpOverloadPacket) else op)._schema.arguments


def is_plain(value: torch.Tensor) -> bool:
    """False for tensor subclasses, sparse and nested tensors, and the wrappers of `torch.func`."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor of plain tensors."""
    if not torch.distributed.is_available():
        return False
    from torch.distributed.tensor import DTensor

    return type(value) is DTensor and is_plain(awaited(value._local_tensor))


def awaited(value: torch.Tensor) -> torch.Tensor:
    """The tensor inside the result of a collective that is still running, which any op waits for. Else `value`."""
    if not torch.distributed.is_available():
        return value
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return value.elem if type(value) is AsyncCollectiveTensor else value


def is_collective(target: object) -> bool:
    op = registered_op(target)
    return op is not None and "c10d" in op[0]


def is_contiguous(value: torch.Tensor) -> bool:
    """False where that depends on data."""
    return torch._prims_common.is_contiguous_or_false(value)


def storage_ids(value: Any) -> set[int]:
    """Fake tensors share a storage exactly where real ones would."""
    if is_traceable_wrapper_subclass(value):
        parts = (getattr(value, name) for name in value.__tensor_flatten__()[0])
        return {key for part in parts if isinstance(part, torch.Tensor) for key in storage_ids(part)}
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        return storage_ids(torch._C._functorch.get_unwrapped(value))
    return {value.untyped_storage()._cdata if value.layout == torch.strided else id(value)}


@contextmanager
def fake_execution(like: torch.Tensor) -> Iterator[None]:
    mode = maybe_get_fake_mode(like)
    assert mode is not None
    with mode, enable_python_dispatcher():
        yield


def traced_value(value: Symbolic) -> Any:
    """The value in the call being compiled, or None if it depends on data. Adds no guard."""
    return value.node.hint


def expression(value: Symbolic) -> Hashable:
    """Equal for values that are equal in every call. Adds no guard."""
    return value.node.expr


def symbols(value: object) -> set[Any]:
    return set(value.node.expr.free_symbols) if isinstance(value, Symbolic) else set()


def is_setting(value: Symbolic, symbol: Any) -> bool:
    """Whether a symbol of `value` is a float like `self.eps`, which is symbolic only because of `dynamic=True`.

    Without `dynamic=True`, Dynamo makes a float symbolic only after seeing it change.
    """
    if symbol.is_integer or torch._dynamo.config.assume_static_by_default:
        return False
    source = value.node.shape_env.var_to_sources[symbol][0]
    while isinstance(source, ChainedSource) and not isinstance(source, AttrSource | TypeSource):
        source = source.base
    return not (isinstance(source, LocalSource) and source.is_input)
