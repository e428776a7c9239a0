"""The private torch APIs with which a graph is compiled and called in pieces."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden
from opweld.graph_passes.compat.torch_internals import enable_python_dispatcher

PIECES = Feature(
    "the compiling of equal layers once",
    "Inductor compiles each of them",
    "torch._guards:TracingContext.try_get",
)
UNWRAPPED_PIECES = Feature(
    "direct calls of a layer's code",
    "each layer takes some microseconds more of the host",
    "torch._inductor.output_code:CompiledFxGraph.__call__",
    "torch._C:_is_any_autocast_enabled",
)


def has_backend_fakes() -> bool:
    """False if the backend is called by hand."""
    return PIECES.is_on and getattr(torch._guards.TracingContext.try_get(), "fake_mode", None) is not None


@contextmanager
def backend_fakes() -> Iterator[None]:
    """Makes tensors that Inductor takes as examples. Those in Dynamo's graph are of an earlier mode."""
    context: Any = torch._guards.TracingContext.try_get()
    with context.fake_mode, enable_python_dispatcher():
        yield


def mark_static_inputs(piece: GraphModule, whole: GraphModule, are_static: Sequence[bool]) -> None:
    """As Dynamo marks weights, whose alignment Inductor's code then does not check in each call."""
    if "dynamo_compile_id" not in whole.meta:
        return
    piece.meta["dynamo_compile_id"] = whole.meta["dynamo_compile_id"]
    vars(piece)["_param_name_to_source"] = {}
    for node, is_static in zip(piece.graph.find_nodes(op="placeholder"), are_static, strict=True):
        vars(node)["_dynamo_source"] = None
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"} if is_static else {}


def run_and_unwrap(compiled: Callable[..., Any], arguments: list[Any]) -> tuple[Any, Callable[..., Any] | None]:
    """The results, and Inductor's own code if AOTAutograd's wrappers did nothing but call it.

    That code takes its arguments as a list, which it empties. It does not count the versions of what it writes.
    """
    if not UNWRAPPED_PIECES.is_on or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        return compiled(*arguments), None
    from torch._inductor.output_code import CompiledFxGraph

    seen = []

    def watch(call: Callable[..., Any], code: Any, inputs: list[Any]) -> Any:
        given = list(inputs)
        results = call(code, inputs)
        seen.append((code, given, list(results)))
        return results

    with overridden(CompiledFxGraph, "__call__", watch):
        results = compiled(*arguments)
    if len(seen) != 1:
        return results, None
    code, given, returned = seen[0]
    # A result that is an input, or an input given twice, might be another one in the next call.
    tensors = [id(each) for each in (*arguments, *results) if isinstance(each, torch.Tensor)]
    is_plain = _are_same(given, arguments) and _are_same(returned, results) and len(set(tensors)) == len(tensors)
    return results, getattr(code, "current_callable", None) if is_plain else None


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
