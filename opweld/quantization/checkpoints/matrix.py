"""One quantised matrix on its way from a checkpoint's tensors to a packed weight."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized.packing import reinterpret, split_fields
from opweld.custom_ops.gemm.quantized.rounding import Rounded
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.checks import FLOATS
from opweld.quantized_weight import QuantizedWeight

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


@dataclass(frozen=True)
class Codes:
    """The arguments of `QuantizedWeight.from_codes`, and the input that each column belongs to."""

    codes: Tensor
    kind: str
    scales: Tensor
    group_size: int | None = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    """One for each output."""
    order: Tensor | None = None
    input_kind: str | None = None
    """What the checkpoint rounds the layer's input to."""
    input_is_static: bool = False

    @property
    def rounded(self) -> Rounded:
        return Rounded(self.codes, self.kind, self.scales, self.group_size, self.zeros, self.global_scale)

    def pack(self, rounds_input: bool = False, input_scale: Tensor | None = None) -> QuantizedWeight:
        return QuantizedWeight.from_codes(*self.rounded, rounds_input, input_scale)

    def select(self, rows: Tensor) -> "Codes":
        return _by_rows([self], lambda parts: parts[0][rows])

    @staticmethod
    def join(parts: Sequence["Codes"]) -> "Codes":
        """One matrix with the rows of all."""
        if len({(part.kind, part.group_size, part.scales.dtype, part.zeros is None) for part in parts}) > 1:
            raise ValueError("gate and up are quantised in different ways")
        if len({part.order is None or tuple(part.order.tolist()) for part in parts}) > 1:
            raise ValueError("gate and up have their inputs in different groups")
        return _by_rows(parts, torch.cat)


class Packed(NamedTuple):
    """What goes into a slot."""

    weight: QuantizedWeight
    order: Tensor | None = None
    bias: Tensor | None = None
    """Where it does not come by way of the dense model."""


@dataclass
class Stored:
    """The tensors of one matrix, by the last part of their names. Each is removed as it is read."""

    name: str
    tensors: dict[str, Tensor]
    outputs: int
    inputs: int
    device: torch.device
    module_name: str = ""
    """The model's name for it, where that differs."""
    module_class: str = "Linear"

    def take(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        if part not in self.tensors:
            raise ValueError(f"{self.name}.{part} is missing")
        tensor = self.tensors.pop(part)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{self.name}.{part} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if tensor.shape not in shapes:
            needed = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise ValueError(f"{self.name}.{part} is of shape {list(tensor.shape)}, but must be of shape {needed}")
        return tensor.to(self.device)

    def groups(self, group_size: int | None) -> int:
        return ceil_div(self.inputs, group_size or self.inputs)

    def take_grid(
        self, part: str, height: int | None, width: int | None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> Tensor:
        """One number for each block of the matrix, as [outputs, groups]. None stands for its whole height or width."""
        height = height or self.outputs
        grid = (ceil_div(self.outputs, height), self.groups(width))
        squeezed = [grid[:1]] * (grid[1] == 1) + [()] * (grid == (1, 1))
        numbers = self.take(part, dtypes, grid, *squeezed).reshape(grid)
        rows = torch.arange(self.outputs, device=self.device) // height
        return reinterpret(_bytes(numbers)[rows], numbers.dtype)

    def grouped_by(self, part: str, codes: Codes) -> Codes:
        """Act-order: `part` has each input's group. Sorting the columns by it makes the groups consecutive."""
        groups, order = self.take(part, (torch.int32, torch.int64), (self.inputs,)).sort(stable=True)
        inputs = torch.arange(self.inputs, device=self.device)
        size = codes.group_size or self.inputs
        if (groups != inputs // size).any():
            raise ValueError(f"{self.name}.{part} does not put {size} inputs in each group")
        return codes if torch.equal(order, inputs) else replace(codes, codes=codes.codes[:, order], order=order)


Reader = Callable[[Stored], Codes]


def fields_of(words: Tensor, bits: int, count: int) -> Tensor:
    """The first fields of each row of words, from the lowest bits up, as uint8."""
    return split_fields(_bytes(words), bits)[:, :count]


def _bytes(tensor: Tensor) -> Tensor:
    """torch lacks some operations for 8-bit floats."""
    return tensor.contiguous().flatten().view(torch.uint8).view(len(tensor), -1)


def _by_rows(parts: Sequence[Codes], combine: Callable[[list[Tensor]], Tensor]) -> Codes:
    changed = {}
    for field in ("codes", "scales", "zeros", "global_scale"):
        tensors = [getattr(part, field) for part in parts]
        if tensors[0] is not None:
            changed[field] = combine([_bytes(tensor) for tensor in tensors]).view(tensors[0].dtype)
    return replace(parts[0], **changed)  # type: ignore[arg-type]
