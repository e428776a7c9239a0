"""Tensors of any rank and strides as a stack of matrices, which a kernel reads in place by 2-D tiles.

Dimensions that are evenly spaced in every tensor are merged, so contiguous tensors become a single row. Two of those
that remain are the rows and columns. A program works within one matrix, so the others cost it a few scalar divisions.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above, strided


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each tensor."""

    def crosses(self, columns: "Axis") -> bool:
        """Whether some tensor is contiguous along this axis, and scattered along `columns`."""
        return any(own == 1 and other > 1 for own, other in zip(self.strides, columns.strides, strict=True))


def axes_of(shape: Sequence[int], *tensors: Tensor | None) -> list[Axis]:
    """The dimensions of `shape`, to which the tensors broadcast. A scalar has one, of size 1."""
    sizes = shape or (1,)
    _, *by_dimension = zip(*(strided(tensor, len(sizes)) or (0,) * (len(sizes) + 1) for tensor in tensors), strict=True)
    return [Axis(size, strides) for size, strides in zip(sizes, by_dimension, strict=True)]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same elements in the same order, along the fewest axes."""
    fewest: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if fewest and fewest[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = Axis(fewest.pop().size * axis.size, axis.strides)
        fewest.append(axis)
    return fewest


class Matrices(NamedTuple):
    rows: Axis
    columns: Axis
    stack: Sequence[Axis]

    @staticmethod
    def along(columns: Axis, others: Iterable[Axis]) -> "Matrices":
        """The rows are the axis that a tile must span to coalesce its accesses, or else the longest."""
        stack = merged(others) or [Axis(1, (0,) * len(columns.strides))]
        rows = max(stack, key=lambda axis: (axis.crosses(columns), axis.size))
        stack.remove(rows)
        return Matrices(rows, columns, stack[::-1])

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.rows, self.columns, *self.stack

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def is_crossed(self) -> bool:
        return self.rows.crosses(self.columns)

    def operands(self, **tensors: Tensor | None) -> dict[str, Any]:
        """The tensors, in the order that `axes_of` had them, as kernel arguments: a pointer and then strides."""
        return {
            name: None if tensor is None else (tensor, *(axis.strides[position] for axis in self.axes))
            for position, (name, tensor) in enumerate(tensors.items())
        }

    def tile(self, elements: int, crossed_rows: int) -> tuple[int, int]:
        """BLOCK_M and BLOCK_N: as wide as can be, but of `crossed_rows` rows if a tensor is contiguous down them."""
        block_m, block_n = power_of_two_above(self.rows.size), power_of_two_above(self.columns.size)
        block_n = min(block_n, elements // min(block_m, crossed_rows if self.is_crossed else 1))
        return min(block_m, elements // block_n), block_n

    def row_blocks(self, block_m: int) -> int:
        """How many blocks of `block_m` rows cover the stack."""
        return ceil_div(self.rows.size, block_m) * math.prod(axis.size for axis in self.stack)


@triton.jit
def tiles_over(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For a size of 1 or more. `tl.cdiv` adds before it divides, which overflows just below 2^31."""
    return (size - 1) // BLOCK + 1


@triton.jit
def locate_row_block(row_block: tl.tensor, sizes: tl.tuple, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row block's matrix, and its rows there."""
    num_pid_m = tiles_over(sizes[0], BLOCK_M)
    return row_block // num_pid_m, (row_block % num_pid_m).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]


@triton.jit
def locate_tile(sizes: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's matrix, its rows and columns there, and which of its elements exist."""
    num_pid_n = tiles_over(sizes[1], BLOCK_N)
    matrix, offs_m = locate_row_block(tl.program_id(0) // num_pid_n, sizes, BLOCK_M)
    offs_n = (tl.program_id(0) % num_pid_n).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return matrix, offs_m, offs_n, (offs_m < sizes[0]) & (offs_n < sizes[1])


@triton.jit
def address(tensor: tl.tuple, sizes: tl.tuple, matrix: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(2, len(sizes)):
        offset += (matrix % sizes[axis]).to(tl.int64) * tensor[axis + 1]
        matrix //= sizes[axis]
    return address_2d(tensor, offs_m, offs_n) + offset
