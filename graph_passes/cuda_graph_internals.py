"""The private torch APIs with which the backend records a CUDA graph itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx import Node


@contextmanager
def recording_left_to_us() -> Iterator[list[Callable[..., Any]]]:
    """Inductor judges whether what it compiles can be recorded whole. If so it is listed here, and left unrecorded."""
    from torch._inductor import compile_fx, config

    cudagraphify, approved = compile_fx.cudagraphify, []

    def note(code: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        if config.graph_partition:  # The user's options, or another thread's, ask for parts.
            return cudagraphify(code, *args, **kwargs)
        approved.append(code)
        return code

    with config.patch(graph_partition=False), mock.patch.object(compile_fx, "cudagraphify", note):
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
