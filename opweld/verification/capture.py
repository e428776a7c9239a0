"""An op in a CUDA graph."""

import os
import warnings

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.custom_ops.runtime.registration import as_tuple
from opweld.verification.accuracy import results_of, with_values


def rolled(name: str, tensor: Tensor) -> Tensor:
    """Other data of the same kind, as `with_values` takes it."""
    return tensor.flatten().roll(1).view(tensor.shape)


def can_capture(device: torch.device | str) -> bool:
    """A memory checker needs torch's caching allocator off, and a capture cannot allocate without it."""
    return torch.device(device).type == "cuda" and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"


def assert_replays(case: OpCase, arguments: Arguments) -> None:
    """A graph replayed on new data gives the bits of a plain call."""
    arguments = with_values(arguments, lambda name, tensor: tensor)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.current_blas_handle()  # Some ops call cuBLAS, which cannot start during a capture.
    with warnings.catch_warnings(), torch.cuda.graph(graph):
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # As it is for a call on empty tensors.
        captured = case.op(**arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            value.copy_(rolled(name, value))
    expected = results_of(case.op, case, arguments, False)
    graph.replay()
    for index, output in enumerate((*as_tuple(captured), *map(arguments.get, case.mutates))):
        if (name := f"output {index}") in expected:
            message = f"{name}: a CUDA graph gives other bits"
            torch.testing.assert_close(output, expected[name], rtol=0, atol=0, equal_nan=True, msg=message)
