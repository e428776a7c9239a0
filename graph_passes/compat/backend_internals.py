"""The private torch APIs that tell which backend Dynamo is tracing for."""

from typing import Any

import torch

from opweld.custom_ops.runtime.features import Feature

SEEING_THE_TRACER = Feature(
    "what acts while Dynamo traces",
    "transformers' loops are traced as they are, and DistributedDataParallel cuts a graph before it is rewritten",
    "torch:_TorchCompileWrapper",
    "torch._dynamo.symbolic_convert:tls",
)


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
