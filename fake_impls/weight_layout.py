"""How a quantised weight is laid out in bytes. docs/quantization.md specifies it for readers of saved weights.

A weight [outputs, inputs] is one uint8 tensor [strips, bytes]. A strip holds all that some consecutive outputs need, so
that layers can be cut and joined at strips, and no cast of a model can touch a scale. Its planes follow one another:

    codes [ceil(inputs / 16), 128] words of 16 bits
    scales [groups, outputs of a strip]
    zeros [max(groups, 1), 8] words
    channel scales [outputs of a strip], in float32

W[n, k] = (code[n, k] - zero[n, k // group]) * scale[n, k // group] * channel_scale[n].

That is version 1. Version 2 is for layers whose activations are 8-bit too, which the tensor cores must read row by row.
It is one uint8 tensor [rows, inputs rounded up to 128]: the codes, e4m3 or signed, in a multiple of 16 rows, and then
rows of float32. Those start with the scales, and end with the static scale of the input if there is one.
"""

import functools
import math
import re
from typing import NamedTuple

from opweld.fake_impls.quantize import SCALE_BLOCK, blocks_in

VERSION = 2

BITS = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
SCALE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "e5m3": 1, "e8m0": 1}
TILE_INPUTS, TILE_WORDS, WORDS_ACROSS = 16, 128, 8

_STRIP_ALIGNMENT = 128
_NAME = re.compile(
    rf"v1:(?P<codes>{'|'.join(BITS)})"
    rf"(:group(?P<group>[1-9]\d*):(?P<scales>{'|'.join(SCALE_BYTES)}))?(?P<zeros>:zeros)?"
)
_ROW_NAME = re.compile(r"v2:(?P<format>fp8|fp8-block128|int8)(?P<static>:static)?")


class Planes(NamedTuple):
    """Offsets in a strip, in bytes. The codes come first."""

    scales: int
    zeros: int
    channel_scales: int
    end: int


class Layout(NamedTuple):
    codes: str
    group: int = 0
    """Inputs that share a scale and a zero point; 0 where there are only channel scales."""
    scales: str | None = None
    zeros: bool = False

    @property
    def name(self) -> str:
        """What the ops take, and what is saved beside a weight."""
        groups = f":group{self.group}:{self.scales}" if self.group else ""
        return f"v1:{self.codes}{groups}{':zeros' * self.zeros}"

    @property
    def bits(self) -> int:
        return BITS[self.codes]

    @property
    def strip(self) -> int:
        """The outputs of a strip."""
        return WORDS_ACROSS * 16 // self.bits

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group) if self.group else 0

    def planes(self, inputs: int) -> Planes:
        groups = self.groups(inputs)
        scales = -(-inputs // TILE_INPUTS) * TILE_WORDS * 2
        zeros = scales + groups * self.strip * SCALE_BYTES.get(self.scales or "", 0)
        channel_scales = zeros + (groups if self.group else 1) * (WORDS_ACROSS * 2 if self.zeros else 0)
        return Planes(scales, zeros, channel_scales, channel_scales + self.strip * 4)

    def shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // self.strip), -(-self.planes(inputs).end // _STRIP_ALIGNMENT) * _STRIP_ALIGNMENT


class RowLayout(NamedTuple):
    format: str
    """As `quantize` names it."""
    static: bool = False

    @property
    def name(self) -> str:
        return f"v2:{self.format}{':static' * self.static}"

    @property
    def by_blocks(self) -> bool:
        return self.format == "fp8-block128"

    @property
    def activations(self) -> str:
        """Their format in `quantize_rows`."""
        return "fp8" if self.by_blocks and self.static else self.format

    def rows(self, outputs: int) -> int:
        """Of codes."""
        return outputs + -outputs % TILE_INPUTS

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return (blocks_in(outputs), blocks_in(inputs)) if self.by_blocks else (outputs, 1)

    def shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        pitch, rows = blocks_in(inputs) * SCALE_BLOCK, self.rows(outputs)
        return rows + -(-4 * (math.prod(self.scale_shape(rows, inputs)) + self.static) // pitch), pitch


@functools.cache
def parse_layout(name: str) -> Layout | RowLayout:
    found = _ROW_NAME.fullmatch(name)
    return RowLayout(found["format"], bool(found["static"])) if found else parse_strips(name)


def parse_strips(name: str) -> Layout:
    found = _NAME.fullmatch(name)
    if not found:
        version = re.match(r"v(\d+):", name)
        if version and int(version[1]) > VERSION:
            raise ValueError(
                f"opweld: the layout {name!r} is of a newer release; this one reads up to version {VERSION}"
            )
        raise ValueError(f"opweld: layout is {name!r}, but must be the `layout` of a QuantizedWeight")
    layout = Layout(found["codes"], int(found["group"] or 0), found["scales"], bool(found["zeros"]))
    integers = layout.codes.startswith("int")
    scales = ("float16", "bfloat16", "float32") if integers else ("float32", "e5m3", "e8m0")
    if layout.group % TILE_INPUTS:
        raise ValueError(f"opweld: the group size is {layout.group}, but must be a multiple of {TILE_INPUTS}")
    if layout.group and layout.scales not in scales:
        raise ValueError(f"opweld: {layout.codes} codes have {layout.scales} scales, but need {' or '.join(scales)}")
    if layout.zeros and not integers:
        raise ValueError(f"opweld: {layout.codes} codes have zero points, which only integer codes can have")
    return layout
