"""The operands of a product as the kernels see them. They are described without views, so a call can be replayed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from opweld.custom_ops.common.matrices import Axis, axes_of, merged
from opweld.custom_ops.common.tiles import TMA_ALIGNMENT
from opweld.custom_ops.runtime.interpreter_internals import interpreting
from opweld.custom_ops.runtime.triton_internals import rounding_to_tf32

_TMA_STRIDE_LIMIT = 1 << 40
_NO_AXIS = Axis(1, (0, 0))


class Operand(NamedTuple):
    """[outer, inner, lines, K] from the start of `base`. A batch dimension that is broadcast has size 1."""

    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(base: Tensor, shape: Sequence[int], strides: Sequence[int]) -> "Operand":
        """Missing batch dimensions are broadcast. The stride of a dimension of size 1 becomes 0."""
        missing = 4 - len(shape)
        shape, strides = (*[1] * missing, *shape), (*[0] * missing, *strides)
        sizes = (*(size if stride else 1 for size, stride in zip(shape[:2], strides, strict=False)), *shape[2:])
        return Operand(base, sizes, tuple(stride * (size > 1) for size, stride in zip(sizes, strides, strict=True)))

    @property
    def transposed(self) -> bool:
        """Whether it is contiguous across its lines, and not along them."""
        return self.strides[2] == 1 and self.strides[3] != 1

    @property
    def suits_tma(self) -> bool:
        _, (*sizes, _), (*strides, last) = self._as_stored()
        steps = (stride * self.base.element_size() for size, stride in zip(sizes, strides, strict=True) if size > 1)
        aligned = all(0 < step < _TMA_STRIDE_LIMIT and step % TMA_ALIGNMENT == 0 for step in steps)
        return aligned and last == 1 and self.base.data_ptr() % TMA_ALIGNMENT == 0

    def pointers(self) -> tuple[Any, ...]:
        return self.base, *self.strides

    def argument(self, parts: int, block: int, block_k: int, tma: bool, is_tf32: bool = False) -> Any:
        """What a kernel takes for tiles that span `parts` inner matrices. TMA sees the dimensions as stored."""
        if not tma:
            return self.pointers()
        _, shape, strides = self._as_stored()
        tile = (block_k, block) if self.transposed else (block, block_k)
        source = TensorDescriptor(self.base, [*shape], [each or TMA_ALIGNMENT for each in strides], [1, parts, *tile])
        return rounding_to_tf32(source) if is_tf32 else source

    def swapped(self) -> "Operand":
        return Operand(self.base, *((*each[:2], each[3], each[2]) for each in (self.shape, self.strides)))

    def _as_stored(self) -> "Operand":
        return self.swapped() if self.transposed else self


def pair_up(a: Tensor, b: Tensor) -> tuple[Operand, Operand, tuple[int, int]]:
    """[..., M, K] and [..., N, K], and the two dimensions that their batches merge into.

    Batches that share their `b` become more rows. Only strides that leave a third dimension need a copy.
    """
    rank = max(a.dim(), b.dim())
    shapes = ((*[1] * (rank - each.dim()), *each.shape[:-2]) for each in (a, b))
    batch = [max(sizes) for sizes in zip(*shapes, strict=True)]
    axes = merged([*axes_of((*batch, 1, 1), a, b)[:-2], Axis(a.shape[-2], (a.stride(-2), 0))])
    rows = axes.pop() if axes and axes[-1].strides[1] == 0 else _NO_AXIS
    if len(axes) > 2:
        return pair_up(*(each.expand(*batch, -1, -1).flatten(0, -3) for each in (a, b)))
    outer, inner = [_NO_AXIS, _NO_AXIS, *axes][-2:]
    sizes, (a_strides, b_strides) = (outer.size, inner.size), zip(outer.strides, inner.strides, strict=True)
    return (
        Operand.of(a, (*sizes, rows.size, a.shape[-1]), (*a_strides, rows.strides[0], a.stride(-1))),
        Operand.of(b, (*sizes, *b.shape[-2:]), (*b_strides, *b.stride()[-2:])),
        sizes,
    )


def side_by_side(gate: Tensor, up: Tensor) -> tuple[Operand, int]:
    """Two weights as the inner matrices of one operand, with their distance for a stride, and which is the gate.

    One load then brings a tile of each, and one product takes both. With a product for each, Triton's persistent loop
    waits twice before its epilogue, to which the assembler answers by serialising every product of the kernel.
    """
    gate_at, up_at = map(_address_of, (gate, up))
    # The interpreter runs on its own copy of a GPU's tensor, from which no other can be reached.
    if gate.stride() != up.stride() or gate_at == up_at or (gate.is_cuda and interpreting()):
        both = torch.stack([gate, up])
        return Operand.of(both, both.shape, both.stride()), 0
    strides = (abs(up_at - gate_at) // gate.itemsize, *gate.stride())
    return Operand.of(gate if gate_at < up_at else up, (2, *gate.shape), strides), int(up_at < gate_at)


def _address_of(tensor: Tensor) -> int:
    """Unlike `data_ptr`, asking for the storage keeps a call from being replayed, as it must if it uses an address."""
    return tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
