"""An op that is repeated: by its own replay, and in a CUDA graph."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.custom_ops.runtime.registration import as_tuple
from opweld.testing.accuracy import poisoned_allocations, results_of, with_values


def rolled(name: str, tensor: Tensor) -> Tensor:
    """Other data of the same kind, as `with_values` takes it. A GPU has no `roll` for FP8."""
    values = tensor.flatten()
    return torch.cat((values[-1:], values[:-1])).view(tensor.shape)


def assert_repeats(case: OpCase, arguments: Arguments) -> None:
    """The first call with a signature is worked out, the second is watched, and the third is replayed if it can be."""
    with poisoned_allocations():  # Such a call is always worked out, and does not count.
        expected = results_of(case.op, case, arguments, True)
    others = with_values(arguments, rolled)
    for _ in range(2):
        results_of(case.op, case, others, True)
    _assert_same_bits(results_of(case.op, case, arguments, True), expected, "a repeated call")


def _assert_same_bits(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: str) -> None:
    same = [((found[name] == x) | (found[name].isnan() & x.isnan())).all() for name, x in expected.items()]
    for name, is_same in zip(expected, torch.stack(same).tolist() if same else (), strict=True):
        assert is_same, f"{name}: {source} gives other bits"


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
    returned = case.decode(*as_tuple(captured)) if case.decode else as_tuple(captured)
    outputs: tuple[Any, ...] = (*returned, *map(arguments.get, case.mutates))
    _assert_same_bits({f"output {index}": output for index, output in enumerate(outputs)}, expected, "a CUDA graph")
