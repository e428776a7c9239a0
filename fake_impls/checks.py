"""The checks that all families share. Each error names the op, the argument, what came and what is needed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


@dataclass(slots=True)
class Checks:
    """Checks on the arguments of one call. An optional argument that is None passes them all."""

    op: str
    device: torch.device

    def refuse(self, name: str, came: object, needed: str) -> ValueError:
        return ValueError(f"opweld.{self.op}: {name} is {came}, but must be {needed}")

    def tensor(
        self,
        name: str,
        tensor: Tensor | None,
        dtypes: Collection[torch.dtype] = FLOATS,
        shape: Sequence[int | str] | None = None,
    ) -> None:
        """Check device, dtype and shape. A string in `shape` names a dimension of any size."""
        if tensor is None:
            return
        if tensor.device != self.device:
            raise self.refuse(name, f"on {tensor.device}", f"on {self.device}, like the first argument")
        self.dtype(name, tensor.dtype, dtypes)
        if shape is not None and not _fits(tensor.shape, shape):
            raise self.refuse(name, f"of shape {list(tensor.shape)}", f"of shape [{', '.join(map(str, shape))}]")

    def writable(self, name: str, tensor: Tensor | None) -> None:
        if tensor is None or not tensor.numel():
            return
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise self.refuse(name, "an expanded tensor", "one whose elements each have memory of their own")

    def dtype(self, name: str, dtype: torch.dtype | None, allowed: Collection[torch.dtype] = FLOATS) -> None:
        if dtype is not None and dtype not in allowed:
            raise TypeError(f"opweld.{self.op}: {name} is {dtype}, but must be {' or '.join(map(str, allowed))}")

    def choice(self, name: str, value: str, allowed: Collection[str]) -> None:
        if value not in allowed:
            raise self.refuse(name, repr(value), " or ".join(map(repr, allowed)))

    def between(self, name: str, value: int, lowest: int, highest: int) -> None:
        if value < lowest or value > highest:
            raise self.refuse(name, value, f"from {lowest} to {highest}")

    def not_negative(self, name: str, value: float | None) -> None:
        # A symbolic float is passed over: comparing it would add a guard, and the real call checks it anyway.
        if isinstance(value, int | float) and not value >= 0:
            raise self.refuse(name, value, "0 or more")

    def share(self, name: str, value: float) -> None:
        if isinstance(value, int | float) and not 0 <= value <= 1:
            raise self.refuse(name, value, "from 0 to 1")


def _fits(shape: Sequence[int], needed: Sequence[int | str]) -> bool:
    return len(shape) == len(needed) and all(
        isinstance(want, str) or size == want for size, want in zip(shape, needed, strict=True)
    )


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    return all(size in (1, full) for size, full in zip(shape, target, strict=True))


def broadcasts_over_rows(operand: Tensor, x: Tensor) -> bool:
    """Whether `operand` holds whole rows of x's width, and broadcasts to x."""
    return (
        0 < operand.dim() <= x.dim()
        and operand.shape[-1] == x.shape[-1]
        and broadcasts(operand.shape, x.shape[-operand.dim() :])
    )


def empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor on `like`'s device, by default with its shape and dtype."""
    return torch.empty(like.shape if shape is None else shape, dtype=dtype or like.dtype, device=like.device)


def absent(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What stands for an output that this call does not produce: compiled graphs need a tensor in every slot."""
    return empty(like, (0,), dtype)


def empty_heads(like: Tensor, width: int | None = None) -> Tensor:
    """A [B, H, S, width] tensor stored as [B, S, H, width], so that merging or splitting heads is a view."""
    batch, heads, length, own_width = like.shape
    width = own_width if width is None else width
    strides = (length * heads * width, width, heads * width, 1)
    return torch.empty_strided((batch, heads, length, width), strides, dtype=like.dtype, device=like.device)


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
