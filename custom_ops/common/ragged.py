"""Reading tiles of one run of a tensor's rows, such as a sequence's or an expert's, with zeros past its end.

Kernels address a ragged (varlen) tensor as a dense one whose batch stride is one token: its origin is a sequence's
first token, where a dense tensor's is its index in the batch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.tiles import TMA_ALIGNMENT, load_tile
from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.launch import strided

RAGGED_TMA = Feature("TMA for varlen tensors", "their tiles are read through pointers")
create_ragged_descriptor = RAGGED_TMA.get("triton.tools.ragged_tma:create_ragged_descriptor")
to_ragged_indices = RAGGED_TMA.get("triton.tools.ragged_tma:to_ragged_indices")


def strided_by_token(tensor: Tensor) -> tuple[Any, ...] | None:
    """A ragged [1, heads, tokens, D] tensor as a kernel argument."""
    argument = strided(tensor)
    return argument and (tensor, argument[3], *argument[2:])


def has_ragged_descriptor(tensor: Tensor) -> bool:
    """Beyond `tma_can_read`: a ragged descriptor keeps the strides of dimensions of size 1."""
    steps = (stride * tensor.element_size() for stride in tensor.stride()[1:3])
    return RAGGED_TMA.is_on and all(step and step % TMA_ALIGNMENT == 0 for step in steps)


def ragged_source(tensor: Tensor, block_m: int, block_n: int, tma: bool) -> Any:
    """`tile_source` for `load_rows` of a ragged tensor."""
    return create_ragged_descriptor(tensor[0], [1, block_m, block_n], ragged_dim=1) if tma else strided_by_token(tensor)


@triton.jit
def load_rows(
    source: tl.tuple,
    origin: tl.tensor,
    head: tl.tensor,
    start_m: tl.tensor,
    length: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    start_n: tl.tensor = 0,
) -> tl.tensor:
    """A tile of one sequence, with zeros past its end. A weight of 0 would not hide a NaN in the next one."""
    if isinstance(source, tl.tensor_descriptor) and len(source.block_shape) == 5:
        wrap, end, row = to_ragged_indices(origin, length, start_m)
        tile = source.load([wrap, end, head, row, start_n]).reshape(BLOCK_M, BLOCK_N)
    else:
        tile = load_tile(source, origin, head, start_m, start_n, length, N, BLOCK_M, BLOCK_N)
    return tile
