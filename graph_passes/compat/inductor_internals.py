"""The private torch APIs with which Inductor is set up and called."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden
from opweld.custom_ops.runtime.torch_internals import DIRECT_CALLS, OpOverload
from opweld.graph_passes.compat.torch_internals import InductorWrapper, parameters_of, wraps_inductor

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
    "torch._inductor.ir:FallbackKernel.get_name",
    "torch._inductor.ir:FallbackKernel.codegen_args",
    "torch._inductor.ir:FallbackKernel.codegen_kwargs",
    "torch._inductor.virtualized:V.graph",
)
EARLY_HASHES = Feature(
    "the early hashing of torch and Triton",
    "a process's first graph waits for it",
    "torch._inductor.codecache:torch_key",
    "torch._inductor.runtime.triton_compat:triton_key",
)


class Inductor:
    """Inductor as `torch.compile` sets it up for a mode and options. Raises RuntimeError for unknown ones."""

    def __init__(self, mode: str | None, options: dict[str, Any]) -> None:
        self._compiler: Any
        if wraps_inductor:
            self._compiler = InductorWrapper(mode, options, None)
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
def start_hashing_libraries(own_key: Callable[[], str]) -> None:
    """The keys of torch's caches hold digests of torch, Triton and opweld, which can be taken while Dynamo traces."""
    if EARLY_HASHES.is_on:
        from torch._inductor.codecache import torch_key
        from torch._inductor.runtime.triton_compat import triton_key

        threads = ThreadPoolExecutor(1)  # It keeps an error to itself, which torch will meet again.
        for digest in (own_key, triton_key, torch_key):
            threads.submit(digest)
        threads.shutdown(wait=False)


def call_directly(ops: Iterable[OpOverload]) -> None:
    """Have Inductor's code call `op.direct` in place of each op.

    That code holds plain tensors and records no gradients, so the dispatcher has nothing to decide, and yet would take
    longer than the launch. Where no size varies, each call gets a `CallSite` of its own.
    """
    if not (DIRECT_CALLS.is_on and DIRECT_CODE.is_on):
        return
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.virtualized import V

    def write_call(node: Any, writeline: object) -> None:
        code, keywords = V.graph.wrapper_code, node.codegen_kwargs()
        if (rest := _by_position(node, keywords)) is not None and not V.graph.sizevars.shape_env.var_to_range:
            site = f"{node.op_overload.name().replace('::', '_')}_at_{node.get_name()}"
            code.header.writeline(f"{site} = {node.python_kernel_name}.call_site()")
            node.python_kernel_name = site
        node.python_kernel_name += ".direct"
        node.codegen_kwargs = lambda: keywords if rest is None else rest
        code.generate_fallback_kernel(node)

    with DIRECT_CODE.attempt():
        CUSTOM_EXTERN_KERNEL_CODEGEN.update({f"torch.ops.{op}": CustomCodegen(python=write_call) for op in ops})


def _by_position(call: Any, keywords: list[str]) -> list[str] | None:
    """Inductor names each argument that has a default, and the op would put them back in order in every call."""
    rest = parameters_of(call.op_overload)[len(call.codegen_args()) :]
    written = dict(keyword.split("=", 1) for keyword in keywords)
    return [written[name] for name in rest] if written.keys() == set(rest) else None
