"""A weight as the kernels read it: where its planes are, whether in one packed tensor or in the marlin ops' several."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from opweld.fake_impls.weight_layout import SCALE_BYTES, TILE_INPUTS, TILE_WORDS, WORDS_ACROSS, Layout, parse_layout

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


def source_of(weight: Tensor, layout_name: str, inputs: int) -> Source:
    layout, weight = parse_layout(layout_name), aligned(weight)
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


def whole_group(inputs: int) -> int:
    """A group that holds every input, and that no tile straddles."""
    return 1 << max(inputs, 4096).bit_length()
