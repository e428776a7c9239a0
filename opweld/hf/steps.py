"""How the steps of `accelerate` and `speculate` are compiled, and how their callers take turns."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from opweld.graph_passes.torch_internals import cuda_graphs_in_this_thread, options_of_mode, without_recompile_limit

_ONE_AT_A_TIME = threading.RLock()


def prefill_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Never with a CUDA graph, which would be recorded again for each length."""
    return {**options, "triton.cudagraphs": False}


def decode_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options_of_mode("reduce-overhead"), **options}


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """A device's CUDA graphs share their memory, so one call at a time may replay them."""
    with _ONE_AT_A_TIME, without_recompile_limit():
        cuda_graphs_in_this_thread()
        yield
