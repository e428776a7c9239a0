"""Tiles of a quantised weight, decoded in the registers from which the tensor cores take them.

A thread reads whole words and owns every output in them. The reshapes below only tell Triton so, and move nothing. In
return a tile's rows are not in the outputs' order, and `in_output_order` sorts the product out once, at the end.

Triton carries the tensor cores' layout back to the loads only if nothing but loads and constants feeds the operand. One
`tl.arange` among the values would send every decoded weight through shared memory.
"""

import math

import triton
import triton.language as tl

from opweld.custom_ops.quantized.fields import decode, excess, scale_gain, scale_values, shortfall, zero_values
from opweld.custom_ops.quantized.source import Format, Plane


@triton.constexpr_function
def _span(format: Format, depth: int) -> int:
    """How many inputs of a slice are sure to share a scale."""
    return 16 if format.across else math.gcd(format.group, depth)


@triton.constexpr_function
def _plane(format: Format, name: str) -> Plane:
    return getattr(format, name)


@triton.jit
def address(
    tensor: tl.tensor,
    F: tl.constexpr,
    NAME: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    steps: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Pointers of `dtype` into the plane of that name."""
    PLANE: tl.constexpr = _plane(F, NAME)
    SIZE: tl.constexpr = dtype.primitive_bitwidth // 8
    offsets = tl.cast(expert, tl.int64) * (PLANE.expert // SIZE) + tl.cast(strips, tl.int64) * (PLANE.strip // SIZE)
    start = tensor.to(tl.pointer_type(dtype)) + (offsets + PLANE.offset // SIZE)
    return start + tl.cast(steps, tl.int64) * (PLANE.step // SIZE)


@triton.jit
def load_weights(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    first_input: tl.tensor,
    dtype: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """[SLICES, outputs, DEPTH] of `strips`, without their channel scales. Past the last input the values are finite.

    `strips` is [1, n, 1, 1], and each of the weight's three pointers is that or a scalar. WHOLE says that no
    input is past the last.
    """
    KIND: tl.constexpr = F.kind
    IN_WORD: tl.constexpr = F.in_word
    STRIPS: tl.constexpr = strips.shape[1]
    SPAN: tl.constexpr = _span(F, DEPTH)
    BFLOAT: tl.constexpr = dtype != tl.float16
    INTEGERS: tl.constexpr = KIND == "int4" or KIND == "int8"

    firsts = first_input + tl.arange(0, SLICES)[:, None, None, None] * DEPTH
    tiles = firsts // 16 + tl.arange(0, DEPTH // 16)[None, None, :, None]
    pointers = address(weight[0], F, "codes", expert, strips, tiles, tl.int16) + tl.arange(0, 128)[None, None, None, :]
    # A weight is read once, and must not push the activations out of the caches.
    if WHOLE:
        words = tl.load(pointers, eviction_policy="evict_first")
    else:
        words = tl.load(pointers, tiles * 16 < F.inputs, 0, eviction_policy="evict_first")
    words = words.reshape(SLICES, STRIPS, DEPTH // SPAN, SPAN // 16, 8, 16)

    spans = tl.minimum(firsts + tl.arange(0, DEPTH // SPAN)[None, None, :, None] * SPAN, (F.inputs - 1) // 16 * 16)
    if F.across:
        scales, zeros = _factors_across(weight, F, expert, strips, spans, dtype)
    else:
        scales, zeros = _factors(weight, F, expert, strips, spans // F.group, dtype)

    planes = ()
    for INDEX in tl.static_range(IN_WORD):
        values = decode(words, INDEX, KIND, BFLOAT).to(dtype)
        if F.zeros is not None:
            values -= zeros[INDEX]
        elif KIND == "int4" or (KIND == "int8" and not BFLOAT):
            values -= tl.full((), excess(KIND, BFLOAT) + (8 if KIND == "int4" else 128), dtype)
        if F.scales is not None:
            if INTEGERS and scale_gain(F, BFLOAT) != 1:
                values *= tl.full((), 1 / scale_gain(F, BFLOAT), dtype)
            values *= scales[INDEX]
        elif not INTEGERS:
            values *= tl.full((), 2.0 ** shortfall(KIND, BFLOAT), dtype)
        planes += (values,)

    pairs = tl.join(planes[0], planes[1])
    if IN_WORD == 4:
        pairs = tl.join(pairs, tl.join(planes[2], planes[3]))
    tile = pairs.reshape(SLICES, STRIPS, DEPTH // 16, 8, 16, 2, IN_WORD // 2).permute(0, 6, 1, 5, 3, 2, 4)
    return tile.reshape(SLICES, STRIPS * F.strip, DEPTH)


@triton.jit
def in_output_order(tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """A matrix whose rows are those of `load_weights`, with them in order."""
    split = tile.reshape(F.in_word // 2, tile.shape[0] // F.strip, 2, 8, tile.shape[1])
    return split.permute(1, 3, 0, 2, 4).reshape(tile.shape)


@triton.jit
def load_channel_scales(weight: tl.tuple, F: tl.constexpr, expert: tl.tensor, strips: tl.tensor) -> tl.tensor:
    """A column, in the outputs' order."""
    STRIP: tl.constexpr = F.strip
    scales = 1.0
    if F.channel_scales is not None:
        start = address(weight[1], F, "channel_scales", expert, strips, 0, tl.float32)
        scales = tl.load(start + tl.arange(0, STRIP)[None, None, :, None]).reshape(strips.shape[1] * STRIP, 1)
    return scales


@triton.jit
def _factors(
    weight: tl.tuple, F: tl.constexpr, expert: tl.tensor, strips: tl.tensor, groups: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The scales and the zero points of each of a word's outputs, shaped to broadcast against the words."""
    scales, zeros = (), ()
    if F.scales is not None:
        start = address(weight[1], F, "scales", expert, strips, groups, tl.int32)
        scales = scale_values(_load_fields(start, F.scale_bits * F.in_word), F, dtype)
    if F.zeros is not None:
        start = address(weight[2], F, "zeros", expert, strips, groups, tl.int32)
        zeros = zero_values(_load_fields(start, 16)[0], F, dtype)
    return scales, zeros


@triton.jit
def _load_fields(start: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """The BITS that belong to each of a strip's 8 words, as int32. Triton does not pipeline narrower loads."""
    places = tl.arange(0, 8)[None, None, None, :]
    if BITS == 16:
        start += places // 2
        words = (tl.load(start, places % 2 == 0, 0) | tl.load(start, places % 2 == 1, 0) >> 16,)
    else:
        words = ()
        for INDEX in tl.static_range(BITS // 32):
            words += (tl.load(start + places * (BITS // 32) + INDEX),)
    return [word[:, :, :, None, :, None] for word in words]


@triton.jit
def _factors_across(
    weight: tl.tuple, F: tl.constexpr, expert: tl.tensor, strips: tl.tensor, spans: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """As `_factors`, where the outputs of a strip share them and each input has its own."""
    groups, inputs = strips * F.strip // F.group, spans + tl.arange(0, 16)[None, None, None, :]
    IN_WORD: tl.constexpr = F.in_word
    STORED: tl.constexpr = tl.float32 if F.kind == "int8" else tl.float16 if F.scale_kind == "float16" else tl.bfloat16
    scale = tl.load(address(weight[1], F, "scales", expert, 0, groups, STORED) + inputs)
    scale *= scale_gain(F, dtype != tl.float16)
    zeros = ()
    if F.zeros is not None:
        words = tl.load(address(weight[2], F, "zeros", expert, 0, groups, tl.int32) + inputs // 8)
        zeros = (zero_values(words >> inputs % 8 * 4, F, dtype)[0][:, :, :, None, None, :],) * IN_WORD
    return (scale.to(dtype)[:, :, :, None, None, :],) * IN_WORD, zeros
