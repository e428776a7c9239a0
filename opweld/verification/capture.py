"""An op in a CUDA graph."""

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.verification.accuracy import as_tuple, results_of


def rolled(name: str, tensor: Tensor) -> Tensor:
    """Other data of the same kind, as `with_values` takes it."""
    return tensor.flatten().roll(1).view(tensor.shape)


def assert_replays(case: OpCase, arguments: Arguments) -> None:
    """A graph replayed on new data gives the bits of a plain call. This overwrites the arguments."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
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
