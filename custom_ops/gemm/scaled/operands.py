"""The operands of a scaled product, as its launchers hand them to one another."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING


class Scaled(NamedTuple):
    """Codes [..., K] and their scales, in any of the shapes that the ops take."""

    codes: Tensor
    scales: Tensor

    def as_matrix(self) -> "Scaled":
        """Rows [M, K], and scales [M, 1] or [M, blocks]."""
        codes = self.codes.reshape(-1, self.codes.shape[-1])
        count = self.scales.shape[-1] if self.scales.dim() else 1
        return Scaled(codes, self.scales.reshape(-1, count).expand(len(codes), count))


class Layer(NamedTuple):
    """A weight [E, N, K], its scales [E, ., .] and its bias [E, N]. A dense layer is one expert."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None

    @staticmethod
    def of(codes: Tensor, scales: Tensor, bias: Tensor | None) -> "Layer":
        if codes.dim() == 3:
            return Layer(codes, scales, bias)
        return Layer(codes[None], scales[(None,) * (3 - scales.dim())], None if bias is None else bias[None])

    @property
    def width(self) -> int:
        return self.codes.shape[1]

    @property
    def by_blocks(self) -> bool:
        return self.scales.shape[2] > 1 or self.scales.shape[1] not in (1, self.width)

    def halves(self) -> tuple["Layer", "Layer"]:
        """The gate and the up layer. Scales by blocks must part where the codes do."""

        def half(tensor: Tensor, index: int) -> Tensor:
            size = tensor.shape[1] // 2
            return tensor[:, index * size : (index + 1) * size] if size else tensor

        gate, up = (Layer(*(None if each is None else half(each, index) for each in self)) for index in range(2))  # type: ignore[arg-type]
        return gate, up


class Epilogue(NamedTuple):
    """`residual + gate * activation(acc)`. With an `up` layer, the gating in `function` is the activation."""

    function: dict[str, Any] = NO_GATING
    up: Layer | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None


class Output(NamedTuple):
    """With `scales`, `values` are FP8 codes of the result, once that has been rounded to `dtype`."""

    values: Tensor
    dtype: Any = None
    scales: Tensor | None = None
    static_scale: Tensor | None = None
    """One for each expert."""


class Groups(NamedTuple):
    """The rows of x are sorted by expert."""

    schedule: Callable[[int], tuple[Tensor, int, int]]
    """For a tile's rows: the table of tiles, and the most that it can list."""
    scatter: Tensor | None = None
    """The output's row for each of them."""
