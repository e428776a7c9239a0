"""Reading and writing 2-D tiles of a tensor: through the tensor memory accelerator (TMA), or through pointers.

A strided tensor reaches a kernel as the tuple that `launch.strided` makes. Offsets are 64-bit throughout.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from opweld.custom_ops.runtime.launch import strided

TMA_ALIGNMENT = 16


def tma_can_read(*tensors: Tensor) -> bool:
    """Whether each tensor has contiguous rows that start on 16-byte boundaries."""
    for tensor in tensors:
        *outer, inner = tensor.stride()
        if inner != 1 or tensor.data_ptr() % TMA_ALIGNMENT or tensor.numel() == 0:
            return False
        step = TMA_ALIGNMENT // tensor.element_size()
        if any(size > 1 and (stride == 0 or stride % step) for size, stride in zip(tensor.shape, outer, strict=False)):
            return False
    return True


def tile_source(tensor: Tensor, block_m: int, block_n: int, tma: bool) -> Any:
    """The argument through which `load_tile` reads tiles of a 4-D tensor's last two dimensions."""
    if not tma:
        return strided(tensor)
    shape = list(tensor.shape)
    strides = [stride if size > 1 else TMA_ALIGNMENT for size, stride in zip(shape[:3], tensor.stride(), strict=False)]
    return TensorDescriptor(tensor, shape, [*strides, 1], [1, 1, block_m, block_n])


@triton.jit
def load_tile(
    source: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """A tile of the matrix `source[outer, inner]`, with zeros past its M x N extent."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([outer, inner, start_m, start_n]).reshape(BLOCK_M, BLOCK_N)
    else:
        offs_m, offs_n = start_m + tl.arange(0, BLOCK_M)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :]
        mask = (offs_m < M) & (offs_n < N)
        tile = tl.load(address_4d(source, outer, inner, offs_m, offs_n), mask, 0.0)
    return tile


@triton.jit
def store_tile(
    target: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    start_m: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    tile: tl.tensor,
    start_n: tl.tensor = 0,
) -> None:
    """Write a tile of the matrix `target[outer, inner]`, rounding to its dtype."""
    offs_m = start_m + tl.arange(0, tile.shape[0])[:, None]
    offs_n = start_n + tl.arange(0, tile.shape[1])[None, :]
    tl.store(address_4d(target, outer, inner, offs_m, offs_n), tile, (offs_m < M) & (offs_n < N))


@triton.jit
def address_2d(tensor: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return tensor[0] + tl.cast(i, tl.int64) * tensor[1] + tl.cast(j, tl.int64) * tensor[2]


@triton.jit
def address_3d(tensor: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    return address_2d(tensor, i, j) + tl.cast(k, tl.int64) * tensor[3]


@triton.jit
def address_4d(tensor: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor, m: tl.tensor) -> tl.tensor:
    return address_3d(tensor, i, j, k) + tl.cast(m, tl.int64) * tensor[4]


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Values widened to float32, and zeros where `mask` is false."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)
