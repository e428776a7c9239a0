"""Between a weight's codes and scales and its packed bytes, in plain torch.

A 16-bit word holds the codes of neighbouring outputs for one input, the first in its low bits. A tile is 8 x 16 words:
a strip's outputs by 16 inputs. A warp hands one to the tensor cores with 8 bytes from each lane.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.weight_layout import TILE_INPUTS, TILE_WORDS, WORDS_ACROSS, Layout, parse_strips

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP8_NAN = 0x7F
# The exponent of 1 in a scale of one byte, and its bits of mantissa. Neither kind has a zero or subnormals.
BYTE_SCALES = {"e5m3": (29, 3), "e8m0": (127, 0)}
BYTE_SCALE_DTYPES = {torch.float8_e4m3fn: "e5m3", torch.float8_e8m0fnu: "e8m0"}


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """uint8 fields [..., n] as bytes [..., n * bits / 8], the first in the low bits."""
    return fields if bits == 8 else fields[..., 0::2] | fields[..., 1::2] << 4


def split_fields(data: Tensor, bits: int) -> Tensor:
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def tiles_of(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., outputs, inputs], in whole tiles, as bytes [..., strips, tiles, 256]."""
    *batch, outputs, inputs = codes.shape
    in_word = 16 // bits
    strips, tiles = outputs // (WORDS_ACROSS * in_word), inputs // TILE_INPUTS
    split = codes.reshape(codes.shape[:-2].numel() * strips, WORDS_ACROSS, in_word, tiles, TILE_INPUTS)
    ordered = split.permute(0, 3, 1, 4, 2).reshape(*batch, strips, tiles, TILE_WORDS * in_word)
    return join_fields(ordered, bits)


def codes_of(tiles: Tensor, bits: int) -> Tensor:
    """The inverse of `tiles_of`."""
    *batch, strips, count, _ = tiles.shape
    in_word = 16 // bits
    split = split_fields(tiles, bits).reshape(tiles.shape[:-2].numel(), count, WORDS_ACROSS, TILE_INPUTS, in_word)
    return split.permute(0, 2, 4, 1, 3).reshape(*batch, strips * WORDS_ACROSS * in_word, count * TILE_INPUTS)


def pack(
    codes: Tensor,
    kind: str,
    scales: Tensor,
    group_size: int | None = None,
    zeros: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Layout]:
    """The arguments are those of `QuantizedWeight.from_codes`, which has checked them."""
    channel_scales = codes.new_ones(len(codes), dtype=torch.float64)
    if global_scale is not None:
        channel_scales *= global_scale
    if scales.shape[1] == 1:
        layout = parse_strips(Layout(kind, zeros=zeros is not None).name)
        return _pack(layout, codes, None, zeros, channel_scales * scales.double()[:, 0]), layout
    if kind.startswith("int"):
        stored = str(scales.dtype).removeprefix("torch.") if scales.itemsize == 2 else "float32"
    else:
        stored = BYTE_SCALE_DTYPES.get(scales.dtype, "float32")
    layout = parse_strips(Layout(kind, group_size or 0, stored, zeros is not None).name)
    return _pack(layout, codes, scales, zeros, channel_scales), layout


def _pack(layout: Layout, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, channel_scales: Tensor) -> Tensor:
    outputs, inputs = codes.shape
    strips, size = layout.shape(outputs, inputs)
    spare = strips * layout.strip - outputs

    def by_strip(values: Tensor) -> Tensor:
        return F.pad(values, (0, 0, 0, spare)).unflatten(0, (strips, layout.strip)).mT.contiguous()

    planes = []
    if scales is not None:
        scales = scales.double()
        if layout.scales in BYTE_SCALES:
            codes = codes * (scales != 0).repeat_interleave(layout.group, 1)[:, :inputs]
        scales, moved = _normalized(scales, layout)
        channel_scales = channel_scales * moved
        planes.append(by_strip(_stored_scales(scales, layout)))
    if zeros is not None:
        planes.append(join_fields(by_strip(zeros), layout.bits))
    tiles = tiles_of(F.pad(codes, (0, -inputs % TILE_INPUTS, 0, spare)), layout.bits)
    planes = [tiles, *planes, by_strip(channel_scales.float()[:, None])]
    data = torch.cat([plane.flatten(1).view(torch.uint8) for plane in planes], 1)
    return F.pad(data, (0, size - data.shape[1]))


def factors_of(
    data: Tensor, layout: Layout, outputs: int, inputs: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, each group's scale times the channel's in `dtype`, and the zero points."""
    planes = layout.planes(inputs)

    def by_output(values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, layout.strip)).mT.flatten(-3, -2)[..., :outputs, :]

    codes = codes_of(data[..., : planes.scales].unflatten(-1, (-1, 2 * TILE_WORDS)), layout.bits)
    scales = by_output(reinterpret(data[..., planes.channel_scales : planes.end], torch.float32)).to(dtype)
    if layout.group:
        scales = scales * by_output(_scale_values(data[..., planes.scales : planes.zeros], layout))
    zeros = data[..., planes.zeros : planes.channel_scales]
    return codes[..., :outputs, :inputs], scales, by_output(split_fields(zeros, layout.bits)) if layout.zeros else None


def unpack(data: Tensor, layout: Layout, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    """The weight [..., outputs, inputs], rounded once to `dtype`."""
    codes, scales, zeros = factors_of(data, layout, outputs, inputs, torch.promote_types(dtype, torch.float32))

    def by_input(values: Tensor) -> Tensor:
        return values.repeat_interleave(layout.group, -1)[..., :inputs] if layout.group else values

    values = code_values(codes, layout.codes)
    if layout.codes.startswith("int"):
        values -= 2 ** (layout.bits - 1) if zeros is None else by_input(zeros)
    return (values * by_input(scales)).to(dtype)


def is_finite(data: Tensor, layout: Layout, inputs: int) -> bool:
    """Whether every code and scale is, without decoding the weight."""
    planes = layout.planes(inputs)
    factors = [reinterpret(data[..., planes.channel_scales : planes.end], torch.float32)]
    if layout.group:
        factors.append(_scale_values(data[..., planes.scales : planes.zeros], layout))
    has_nan = layout.codes == "fp8" and (data[..., : planes.scales] & FP8_NAN).amax() == FP8_NAN
    return not has_nan and all(factor.isfinite().all() for factor in factors)


def code_values(codes: Tensor, kind: str) -> Tensor:
    """What uint8 codes stand for, before any zero point, in float32."""
    if kind == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if kind == "fp4":
        # Shifted into a float16's fields, a code is too small by the difference between the exponents' biases.
        wide = codes.to(torch.int16)
        return (wide >> 3 << 15 | (wide & 7) << 9).view(torch.float16).float() * 2**14
    return codes.float()


def reinterpret(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The last dimension's bytes as another dtype, whatever its strides and alignment."""
    dense = data.flatten().clone(memory_format=torch.contiguous_format)
    return dense.view(dtype).view(*data.shape[:-1], data.shape[-1] * data.itemsize // dtype.itemsize)


def _normalized(scales: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Each output's scales over a power of two that leaves none above 1, and that power.

    The kernels can then multiply in float16 without underflow, and fold a code's exponent bias into its scale without
    overflow. Scales that are float16 themselves need neither.
    """
    if layout.scales == "float16":
        return scales, scales.new_ones(len(scales))
    peaks = scales.abs().amax(1)
    powers = torch.where(peaks > 0, peaks / torch.frexp(peaks).mantissa, 1.0)
    return scales / powers[:, None], powers


def _stored_scales(scales: Tensor, layout: Layout) -> Tensor:
    if layout.scales not in BYTE_SCALES:
        return scales.to(getattr(torch, layout.scales or ""))
    one, mantissa = BYTE_SCALES[layout.scales]
    bits = scales.float().view(torch.int32) >> 23 - mantissa
    return (bits + (one - 127 << mantissa)).clamp(min=1 << mantissa).to(torch.uint8)


def _scale_values(data: Tensor, layout: Layout) -> Tensor:
    if layout.scales not in BYTE_SCALES:
        return reinterpret(data, getattr(torch, layout.scales or ""))
    one, mantissa = BYTE_SCALES[layout.scales]
    return (data.int() + (127 - one << mantissa) << 23 - mantissa).view(torch.float32)
