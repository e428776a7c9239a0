"""Gluon's tensor descriptors, which also say how a block lies in shared memory."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from opweld.custom_ops.common.tiles import TMA_ALIGNMENT

_WIDEST_SWIZZLE = 128


def descriptor(tensor: Tensor, *block: int) -> TensorDescriptor:
    """For a tensor that `tma_can_read`. A block has size 1 in the outer dimensions that are left out."""
    steps = (stride if size > 1 else TMA_ALIGNMENT for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _described(tensor, tensor.shape, [*list(steps)[:-1], 1], [*[1] * (tensor.dim() - len(block)), *block])


def with_layout(plain: Any) -> TensorDescriptor:
    """From one of Triton's own descriptors."""
    return _described(plain.base, plain.shape, plain.strides, plain.block_shape)


def _described(base: Tensor, shape: Sequence[int], strides: list[int], block: list[int]) -> TensorDescriptor:
    layout = NVMMASharedLayout(min(block[-1] * base.itemsize, _WIDEST_SWIZZLE), 8 * base.itemsize, rank=len(block))
    return TensorDescriptor(base, list(shape), strides, block, layout)
