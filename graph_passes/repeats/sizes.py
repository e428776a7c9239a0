"""Lets one graph serve caches and batches of many sizes, and still have equal layers."""

from collections.abc import Sequence

from torch import Tensor

from opweld.graph_passes.compat.cuda_graph_internals import mark_static_address
from opweld.graph_passes.compat.torch_internals import mark_static, maybe_mark_dynamic
from opweld.graph_passes.policy import FEW_ROWS


def resident(tensor: Tensor, varying: Sequence[int] = (0,)) -> Tensor:
    """A CUDA graph may read it in place. Other sizes along the `varying` axes compile nothing."""
    mark_static_address(tensor)
    for axis in range(tensor.dim()):
        (maybe_mark_dynamic if axis in varying else mark_static)(tensor, axis)
    return tensor


def tie_sizes(tensors: Sequence[Tensor], axis: int = 0) -> None:
    """Comparing sizes makes the equal ones one symbol, without which no two layers would compile alike."""
    sizes = [tensor.size(axis) for tensor in tensors]  # For `shape`, Dynamo would make a node of every axis.
    for size in sizes[1:]:
        if size == sizes[0]:
            pass


def set_few_rows_apart(rows: int) -> None:
    """This guard gives steps of few rows a graph of their own, whose linear layers take in the norms."""
    if rows <= FEW_ROWS:
        pass
