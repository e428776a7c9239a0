"""The private torch APIs for CUDA graphs: those that Inductor records, and those that the backend records itself."""

import ctypes
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden
from opweld.graph_passes.compat.torch_internals import leave_unmarked

Pool = Any
"""What `torch.cuda.graph_pool_handle` returns."""

_WITH_CUDA = ("clearCublasWorkspaces", "beginAllocateCurrentStreamToPool", "endAllocateToPool", "releasePool")
OWN_GRAPHS = Feature(
    "the backend's own CUDA graphs",
    "decode steps are left to torch's, and accelerate and speculate use none",
    "torch._inductor.compile_fx:cudagraphify",
    "torch._inductor:config.graph_partition",
    *(f"torch._C:_cuda_{name}" for name in _WITH_CUDA if torch.backends.cuda.is_built()),
)
GRAPHS_OF_STEPS = Feature(
    "the CUDA graphs of decode steps",
    "accelerate and speculate launch each kernel by itself",
    "torch._inductor:list_mode_options",
    "torch._inductor.cudagraph_trees:local",
    "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
)
mark_static_address = GRAPHS_OF_STEPS.get("torch._dynamo:mark_static_address", leave_unmarked)
_CUDA_GRAPH_STATE: dict[str, Any] = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}


def options_of_mode(mode: str) -> dict[str, Any]:
    """`torch.compile` takes a mode or options but not both. This spells a mode out as options."""
    return dict(torch._inductor.list_mode_options(mode)) if GRAPHS_OF_STEPS.is_on else {}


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


@contextmanager
def recording_left_to_us() -> Iterator[list[Callable[..., Any]]]:
    """Inductor judges whether what it compiles can be recorded whole. If so it is listed here, and left unrecorded."""
    from torch._inductor import compile_fx, config

    approved = []

    def note(cudagraphify: Callable[..., Any], code: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if config.graph_partition:  # The user's options ask for parts.
            return cudagraphify(code, *args, **kwargs)
        approved.append(code)
        return code

    with config.patch(graph_partition=False), overridden(compile_fx, "cudagraphify", note):
        yield approved


def keeps_its_address(placeholder: Node) -> bool:
    """True of parameters, buffers and what `mark_static_address` was called on."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """A recording must not keep the address of the shared workspace, which torch frees whenever it records."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def allocating_from(pool: Pool, device_index: int) -> Iterator[None]:
    """The current stream allocates from the pool, which keeps that memory until a `release_pool`."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device_index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device_index, pool)


def release_pool(pool: Pool, device_index: int) -> None:
    torch._C._cuda_releasePool(device_index, pool)
