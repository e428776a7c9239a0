"""The private or experimental torch APIs that the graph passes use, under the features that need them."""

import ctypes
import functools
import inspect
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature, Missing
from opweld.custom_ops.runtime.overrides import overridden
from opweld.custom_ops.runtime.torch_internals import DIRECT_CALLS, OpOverload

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


def _leave_unmarked(*args: Any, **kwargs: Any) -> None:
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
_InductorWrapper = REWRITING.get("torch:_TorchCompileInductorWrapper")
_wraps_inductor = False
with REWRITING.attempt():
    inspect.signature(_InductorWrapper).bind("mode", "options", "dynamic")
    _wraps_inductor = not issubclass(_InductorWrapper, Missing)
# Code that runs without the rewrites calls these too.
assert_on_device = REWRITING.get("torch:_assert_async", _assert_on_host)
guard_scalar = REWRITING.get(f"{_SHAPES}:guard_scalar", lambda value: value)
statically_known_true = REWRITING.get(f"{_SHAPES}:statically_known_true", bool)

SEEING_THE_TRACER = Feature(
    "what acts while Dynamo traces",
    "transformers' loops are traced as they are, and DistributedDataParallel cuts a graph before it is rewritten",
    "torch:_TorchCompileWrapper",
    "torch._dynamo.symbolic_convert:tls",
)
QUIET_FALLBACKS = Feature(
    "the shortening of Inductor's log",
    "a deep model may take longer to compile",
    "torch._inductor.exc:OperatorIssue.operator_str",
)
DIRECT_CODE = Feature(
    "direct calls in Inductor's code",
    "it calls the ops through the dispatcher",
    "torch._inductor.codegen.custom_extern_kernel_codegen:CUSTOM_EXTERN_KERNEL_CODEGEN",
    "torch._inductor.codegen.custom_extern_kernel_codegen:CustomCodegen",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_fallback_kernel",
    "torch._inductor.ir:FallbackKernel.codegen_args",
    "torch._inductor.ir:FallbackKernel.codegen_kwargs",
    "torch._inductor.virtualized:V.graph",
)
GRAPHS_OF_STEPS = Feature(
    "the CUDA graphs of decode steps",
    "accelerate and speculate launch each kernel by itself",
    "torch._inductor:list_mode_options",
    "torch._inductor.cudagraph_trees:local",
    "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
)
mark_static_address = GRAPHS_OF_STEPS.get("torch._dynamo:mark_static_address", _leave_unmarked)

EARLY_HASHES = Feature(
    "the early hashing of torch and Triton",
    "a process's first graph waits for it",
    "torch._inductor.codecache:torch_key",
    "torch._inductor.runtime.triton_compat:triton_key",
)

SHAPE_HINTS = Feature("marking lengths as dynamic", "a second length compiles once more")
maybe_mark_dynamic = SHAPE_HINTS.get("torch._dynamo:maybe_mark_dynamic", _leave_unmarked)
mark_static = SHAPE_HINTS.get("torch._dynamo:mark_static", _leave_unmarked)

SCRATCH = Feature(
    "the tidying up after explain",
    "explain ends with torch.compiler.reset()",
    "torch._dynamo:OptimizedModule",
    "torch._dynamo:reset_code",
    "torch._dynamo.convert_frame:input_codes.seen",
    "torch._dynamo.convert_frame:input_codes.seen_ids",
    "torch._dynamo.eval_frame:innermost_fn",
    "torch._dynamo.pgo:_CODE_STATE",
)
META_CONSTANTS = Feature(
    "explain's help with constants on the meta device",
    "a model that calls torch.tensor there must be explained on another device",
    "torch._dynamo.utils:run_node",
)
SEEING_HOOKS = Feature(
    "the search for a module's hooks",
    "every module is taken to have some",
    lambda: (torch.nn.Module()._forward_hooks, torch.nn.Module()._forward_pre_hooks),
)
_SEES_HOOKS = SEEING_HOOKS.is_on  # A constant, since Dynamo traces `has_hooks`.

_CUDA_GRAPH_STATE: dict[str, Any] = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}


class Inductor:
    """Inductor as `torch.compile` sets it up for a mode and options. Raises RuntimeError for unknown ones."""

    def __init__(self, mode: str | None, options: dict[str, Any]) -> None:
        self._compiler: Any
        if _wraps_inductor:
            self._compiler = _InductorWrapper(mode, options, None)
        else:  # Dynamo then traces the graph once more.
            self._compiler = lambda module, inputs: torch.compile(module, mode=mode, options=options or None)

    @property
    def records_cuda_graphs(self) -> bool:
        return self._is_set("triton.cudagraphs")

    @property
    def draws_as_eager_does(self) -> bool:
        return self._is_set("fallback_random")

    @property
    def needs_whole_graphs(self) -> bool:
        """Freezing folds a layer's weights into its code, and partitions are recorded one graph at a time."""
        return self._is_set("freezing") or bool(self._compiler.config.get("graph_partition"))

    def _is_set(self, option: str) -> bool:
        from torch._inductor import config

        return self._compiler.config.get(option, operator.attrgetter(option)(config))

    def compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with _quiet_fallbacks():
            return self._compiler(module, inputs)


def _quiet_fallbacks() -> AbstractContextManager[None]:
    """On first meeting a custom op, torch 2.11 prints its operands for a log that is off, and theirs in turn.

    After a chain of ops with no kernel of Inductor's between them, that takes time exponential in the number of layers.
    """
    if not QUIET_FALLBACKS.is_on:
        return nullcontext()
    from torch._inductor.exc import OperatorIssue

    return overridden(OperatorIssue, "operator_str", lambda original, target, *_: f"  target: {target}")


@functools.cache
def start_hashing_libraries() -> None:
    """The keys of torch's caches hold digests of torch and Triton, which can be taken while Dynamo traces."""
    if EARLY_HASHES.is_on:
        from torch._inductor.codecache import torch_key
        from torch._inductor.runtime.triton_compat import triton_key

        threads = ThreadPoolExecutor(1)  # It keeps an error to itself, which torch will meet again.
        for digest in (triton_key, torch_key):
            threads.submit(digest)
        threads.shutdown(wait=False)


def storing_op() -> OpOverload:
    """`op(tensor, strides)` has the tensor's values, which Inductor has to write to memory."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order


def options_of_mode(mode: str) -> dict[str, Any]:
    """`torch.compile` takes a mode or options but not both. This spells a mode out as options."""
    return dict(torch._inductor.list_mode_options(mode)) if GRAPHS_OF_STEPS.is_on else {}


def call_directly(ops: Iterable[OpOverload]) -> None:
    """Have Inductor's code call `op.direct` in place of each op.

    That code holds plain tensors and records no gradients, so the dispatcher has nothing to decide, and yet would take
    longer than the launch.
    """
    if not (DIRECT_CALLS.is_on and DIRECT_CODE.is_on):
        return
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.virtualized import V

    def write_call(node: Any, writeline: object) -> None:
        node.python_kernel_name += ".direct"
        node.codegen_kwargs = functools.partial(_by_position, node, node.codegen_kwargs)
        V.graph.wrapper_code.generate_fallback_kernel(node)

    with DIRECT_CODE.attempt():
        CUSTOM_EXTERN_KERNEL_CODEGEN.update({f"torch.ops.{op}": CustomCodegen(python=write_call) for op in ops})


def _by_position(call: Any, write_keywords: Callable[[], list[str]]) -> list[str]:
    """Inductor names each argument that has a default, and the op would put them back in order in every call."""
    rest, keywords = parameters_of(call.op_overload)[len(call.codegen_args()) :], write_keywords()
    written = dict(keyword.split("=", 1) for keyword in keywords)
    return [written[name] for name in rest] if written.keys() == set(rest) else keywords


def reset_cuda_graphs() -> None:
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) and GRAPHS_OF_STEPS.is_on:
        trees.reset_cudagraph_trees()


def cuda_graphs_in_this_thread() -> None:
    """Inductor sets its CUDA graphs up only for the thread that first imports them. The callers must take turns."""
    if not GRAPHS_OF_STEPS.is_on:
        return
    from torch._inductor.cudagraph_trees import local

    for name, state in _CUDA_GRAPH_STATE.items():
        _CUDA_GRAPH_STATE[name] = found = vars(local).setdefault(name, state)
        if found is not state:  # When the thread that made it ends, torch drops a reference that it never took.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(found))


def without_recompile_limit() -> AbstractContextManager[Any]:
    settings: Any = torch.compiler.config
    return settings.patch(recompile_limit=settings.accumulated_recompile_limit)


@contextmanager
def scratch_compilation() -> Iterator[None]:
    """Dynamo forgets the shapes it sees in this block, and the code it compiles for the first time."""
    if not SCRATCH.is_on:
        with without_recompile_limit(), ExitStack() as afterwards:
            afterwards.callback(torch.compiler.reset)
            yield
        return
    from torch._dynamo import convert_frame, pgo

    known_code = len(convert_frame.input_codes.seen)
    known_shapes, pgo._CODE_STATE = pgo._CODE_STATE, None
    try:
        with without_recompile_limit():
            yield
    finally:
        pgo._CODE_STATE = known_shapes
        tracker = convert_frame.input_codes
        for reference in tracker.seen[known_code:]:
            if code := reference():
                torch._dynamo.reset_code(code)
                tracker.seen_ids.discard(id(code))
        del tracker.seen[known_code:]


def fake_meta_constants() -> AbstractContextManager[None]:
    """On the meta device, `torch.tensor(0.0)` would come out of tracing as a real tensor among the fake ones."""
    if not META_CONSTANTS.is_on:
        return nullcontext()
    from torch._dynamo import utils

    def run_node(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if type(result) is not torch.Tensor or not result.is_meta:
            return result
        return torch.empty(result.shape, dtype=result.dtype, device="meta", requires_grad=result.requires_grad)

    return overridden(utils, "run_node", run_node)


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """What was given to `torch.compile`, if `model` came from there."""
    if not SCRATCH.is_on:
        return model
    if isinstance(model, torch._dynamo.OptimizedModule):
        return getattr(model, "_orig_mod", model)
    return torch._dynamo.eval_frame.innermost_fn(model)


def tracing_compiler() -> tuple[object, dict[str, Any]]:
    """The backend that Dynamo is tracing for, and the `mode` or `options` that it will be called with."""
    if SEEING_THE_TRACER.is_on:
        with SEEING_THE_TRACER.attempt():
            splitter = ddp_splitter()
            compiler = _unwrapped(splitter.backend_compile_fn) if splitter else _outermost_compiler()
            is_wrapped = isinstance(compiler, torch._TorchCompileWrapper)
            return (compiler.compiler_fn, compiler.kwargs) if is_wrapped else (compiler, {})
    return None, {}


def confirm_tracing_for(backend: object) -> None:
    """If torch has wrapped the backend in a new way, `tracing_compiler` would miss it without a word."""
    if tracing_compiler()[0] is not backend:
        SEEING_THE_TRACER.turn_off("the backend is not where Dynamo used to keep it")


def ddp_splitter() -> Any:
    """What stands between Dynamo and the backend within a DistributedDataParallel module, or None."""
    owner = getattr(_outermost_compiler(), "__self__", None)
    return owner if hasattr(owner, "backend_compile_fn") else None


def _outermost_compiler() -> Any:
    if SEEING_THE_TRACER.is_on:
        from torch._dynamo import symbolic_convert

        with SEEING_THE_TRACER.attempt():
            tracer = getattr(symbolic_convert.tls, "current_tx", None)  # None if the backend is called by hand
            return _unwrapped(tracer.output.compiler_fn) if tracer else None
    return None


def _unwrapped(compiler: Any) -> Any:
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return compiler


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
