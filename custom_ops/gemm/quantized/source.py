"""A weight as the kernels read it: where its planes are, whether in one packed tensor or in the marlin ops' several."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from opweld.fake_impls.quantize import SCALE_BLOCK, blocks_in
from opweld.fake_impls.weight_layout import (
    SCALE_BYTES,
    TILE_INPUTS,
    TILE_WORDS,
    WORDS_ACROSS,
    Layout,
    RowLayout,
    parse_layout,
)

_ALIGNMENT = 16


@dataclass(frozen=True)
class Plane:
    """An offset and strides, in bytes. A step is a tile of codes, or a group of scales or zero points."""

    offset: int
    expert: int
    strip: int
    step: int


@dataclass(frozen=True)
class Format:
    """All that is compiled into a kernel about its weights."""

    kind: str
    inputs: int
    group: int
    """Inputs that share a scale and a zero point, where there are any."""
    scale_kind: str | None
    codes: Plane
    scales: Plane | None
    zeros: Plane | None
    channel_scales: Plane | None
    across: bool = False
    """Whether a group is of outputs instead. A step is then a group, and holds a scale for every input."""
    by_rows: bool = False
    """Whether it has a `RowLayout`. The scales' `strip` is then from one block of 128 outputs to the next."""

    @property
    def in_word(self) -> int:
        return Layout(self.kind).strip // WORDS_ACROSS

    @property
    def strip(self) -> int:
        return Layout(self.kind).strip

    @property
    def scale_bits(self) -> int:
        return 8 * SCALE_BYTES[self.scale_kind or "float32"]

    def span(self, block_k: int) -> int:
        """How many inputs of a slice are sure to share a scale."""
        return TILE_INPUTS if self.across else math.gcd(self.group, block_k)


class Source(NamedTuple):
    tensors: tuple[Tensor, Tensor, Tensor]
    """Those that hold the codes, either kind of scales, and the zero points."""
    format: Format


def aligned(tensor: Tensor) -> Tensor:
    """Planes are read in vectors. One that was cut out of something larger is copied."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def source_of(weight: Tensor, layout_name: str, outputs: int, inputs: int) -> Source:
    layout, weight = parse_layout(layout_name), aligned(weight)
    if isinstance(layout, RowLayout):
        return _source_by_rows(weight, layout, outputs, inputs)
    offsets, strides = layout.planes(inputs), (weight.stride(0) if weight.dim() == 3 else 0, weight.shape[-1])
    format = Format(
        layout.codes,
        inputs,
        layout.group or whole_group(inputs),
        layout.scales,
        codes=Plane(0, *strides, 2 * TILE_WORDS),
        scales=Plane(offsets.scales, *strides, layout.strip * SCALE_BYTES[layout.scales]) if layout.scales else None,
        zeros=Plane(offsets.zeros, *strides, 2 * WORDS_ACROSS) if layout.zeros else None,
        channel_scales=Plane(offsets.channel_scales, *strides, 0),
    )
    return Source((weight, weight, weight), format)


def _source_by_rows(weight: Tensor, layout: RowLayout, outputs: int, inputs: int) -> Source:
    kind, expert = layout.format.partition("-")[0], weight.stride(0) if weight.dim() == 3 else 0
    strip, by_blocks = Layout(kind).strip, layout.by_blocks
    format = Format(
        kind,
        inputs,
        SCALE_BLOCK if by_blocks else whole_group(inputs),
        "float32" if by_blocks else None,
        codes=Plane(0, expert, strip * weight.shape[-1], TILE_INPUTS),
        scales=Plane(0, expert, 4 * blocks_in(inputs), 4) if by_blocks else None,
        zeros=None,
        channel_scales=None if by_blocks else Plane(0, expert, 4 * strip, 0),
        by_rows=True,
    )
    return Source((weight, weight[..., layout.rows(outputs) :, :], weight), format)


def whole_group(inputs: int) -> int:
    """A group that holds every input, and that no tile straddles."""
    return 1 << max(inputs, 4096).bit_length()
