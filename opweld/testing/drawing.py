"""Drawing a call's arguments, with awkward strides and alignments."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, Option


class TensorDraw(ABC):
    """A `Draw` that makes its tensors from the choices that a subclass takes."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.dtype, self.device = dtype, device
        self.answers: list[int] = []
        self.floats_drawn = 0
        self.generator = torch.Generator().manual_seed(self.integer(0, 2**16))
        # Half the calls are wholly regular, or hardly any would reach the paths that need every operand aligned.
        self.regular = self.choice(True, False)

    @abstractmethod
    def _answer(self, lowest: int, highest: int) -> int: ...

    def integer(self, lowest: int, highest: int) -> int:
        self.answers.append(self._answer(lowest, highest))
        return self.answers[-1]

    def choice(self, *options: Option) -> Option:
        return options[self.integer(0, len(options) - 1)]

    def floats(self, shape: Sequence[int], dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        values = self._changed(torch.randn(shape, generator=self.generator) * scale)
        self.floats_drawn += 1
        return self.lay_out(values.to(dtype or self.dtype))

    def _changed(self, values: Tensor) -> Tensor:
        return values

    def integers(self, shape: Sequence[int], lowest: int, highest: int) -> Tensor:
        dtype = self.choice(torch.int64, torch.int32)
        return self.lay_out(torch.randint(lowest, highest + 1, tuple(shape), generator=self.generator, dtype=dtype))

    def lay_out(self, values: Tensor) -> Tensor:
        layouts = (
            ("contiguous", "swapped") if self.regular else ("contiguous", "padded", "offset", "stepped", "reversed")
        )
        return with_layout(values.to(self.device, non_blocking=True), self.choice(*layouts))


class SeededDraw(TensorDraw):
    def __init__(self, seed: str, dtype: torch.dtype, device: torch.device | str) -> None:
        self._random = random.Random(seed)
        super().__init__(dtype, device)

    def _answer(self, lowest: int, highest: int) -> int:
        return self._random.randint(lowest, highest)


class Redraw(TensorDraw):
    """Repeats a draw, with `change` made to one of its `floats`. What a sample derives from those follows them.

    A `salt` gives every tensor other random values.
    """

    def __init__(self, first: TensorDraw, position: int, change: Callable[[Tensor], Tensor], salt: int = 0) -> None:
        seed, *choices = first.answers
        self._earlier, self._position, self._change = iter((seed + salt, *choices)), position, change
        super().__init__(first.dtype, first.device)

    def _answer(self, lowest: int, highest: int) -> int:
        return next(self._earlier)

    def _changed(self, values: Tensor) -> Tensor:
        return self._change(values) if self.floats_drawn == self._position and values.numel() else values


def with_layout(values: Tensor, layout: str) -> Tensor:
    """The same values with other strides. Gaps hold NaN, so that reading one shows."""
    if layout == "contiguous" or values.dim() == 0:
        return values.contiguous()
    if layout == "swapped":
        return values.transpose(1, 2).contiguous().transpose(1, 2) if values.dim() == 4 else values.contiguous()
    if layout == "reversed":
        order = list(reversed(range(values.dim())))
        return values.permute(order).contiguous().permute(order)
    width = values.shape[-1]
    wider, columns = {
        "padded": (width + 16, slice(width)),
        "offset": (width + 1, slice(1, None)),
        "stepped": (2 * width, slice(None, None, 2)),
    }[layout]
    storage = values.new_full((*values.shape[:-1], wider), torch.nan if values.is_floating_point() else 1)
    return storage[..., columns].copy_(values)


def describe(arguments: Arguments) -> str:
    return ", ".join(
        f"{name}={value.dtype}{list(value.shape)}/{list(value.stride())}"
        if torch.is_tensor(value)
        else f"{name}={value}"
        for name, value in arguments.items()
    )
