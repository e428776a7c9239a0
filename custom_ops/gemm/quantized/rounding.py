"""Rounding a dense matrix to the nearest values of a format. Ties go to the even code."""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.gemm.quantized.packing import FP4_VALUES

FORMATS = ("int4", "int4-groupN", "int8", "int8-groupN", "fp8", "fp8-block128", "nvfp4", "mxfp4")
WIDE = "16-bit"
"""Activations that keep the model's dtype."""

_FORMAT = re.compile(r"(int4|int8)(?:-group([1-9]\d*))?|fp8|fp8-block128|nvfp4|mxfp4")
_LARGEST_FP8, _LARGEST_FP4 = 448.0, FP4_VALUES[-1]
_INT4_GROUP, _FP8_BLOCK, _NVFP4_GROUP, _MXFP4_GROUP = 128, 128, 16, 32


class Rounded(NamedTuple):
    """The arguments of `QuantizedWeight.from_codes`."""

    codes: Tensor
    kind: str
    scales: Tensor
    group_size: int | None = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None


def check_format(format: str) -> None:
    found = _FORMAT.fullmatch(format)
    if not found or int(found[2] or 0) % 16:
        raise ValueError(f"opweld: format is {format!r}, but must be one of {', '.join(FORMATS)}; N a multiple of 16")


def check_activations(format: str, activations: str) -> None:
    allowed = {"fp8": ["fp8"], "fp8-block128": ["fp8", "fp8-block128"], "int8": ["int8"]}.get(format, [])
    if activations not in (WIDE, *allowed):
        choices = " or ".join(map(repr, (WIDE, *allowed)))
        raise ValueError(f"opweld: activations is {activations!r}, but must be {choices} with the format {format!r}")


def round_matrix(weight: Tensor, format: str) -> Rounded:
    check_format(format)
    kind, _, size = format.partition("-group")
    group = int(size) if size else None
    scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    match kind:
        case "int4":
            rounded = _int4(weight, group or _INT4_GROUP, scale_dtype)
        case "int8":
            rounded = _int8(weight, group, scale_dtype if group else torch.float32)
        case "nvfp4":
            rounded = _nvfp4(weight)
        case "mxfp4":
            rounded = _mxfp4(weight)
        case _:
            rounded = _fp8(weight, None if format == "fp8" else _FP8_BLOCK)
    return rounded._replace(codes=rounded.codes.flatten(1)[:, : weight.shape[1]].to(torch.uint8))


def _int4(weight: Tensor, group: int, scale_dtype: torch.dtype) -> Rounded:
    groups = _grouped(weight, group)
    lowest, highest = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = (highest / 15 - lowest / 15).to(scale_dtype)
    zeros = _over(-lowest[..., None], scales).round().clamp(0, 15)
    codes = (_over(groups, scales).round() + zeros).clamp(0, 15)
    return Rounded(codes, "int4", scales, group, zeros[..., 0].to(torch.uint8))


def _int8(weight: Tensor, group: int | None, scale_dtype: torch.dtype) -> Rounded:
    groups = _grouped(weight, group)
    scales = (groups.abs().amax(2) / 127).to(scale_dtype)
    return Rounded(_over(groups, scales).round().clamp(-127, 127) + 128, "int8", scales, group)


def _fp8(weight: Tensor, block: int | None) -> Rounded:
    groups = _grouped(weight, block)
    peaks = groups.abs().amax(2)
    if block:
        peaks = _grouped(peaks.T, block).amax(2).T.repeat_interleave(block, 0)[: len(weight)]
    scales = peaks / _LARGEST_FP8
    return Rounded(_to_fp8(_over(groups, scales)).view(torch.uint8), "fp8", scales, block)


def _nvfp4(weight: Tensor) -> Rounded:
    groups = _grouped(weight, _NVFP4_GROUP)
    peaks = groups.abs().amax(2)
    global_scale = peaks.max() / (_LARGEST_FP4 * _LARGEST_FP8)
    scales = _to_fp8(_over(peaks, _LARGEST_FP4 * global_scale))
    codes = _fp4_codes(_over(groups, scales.float() * global_scale))
    return Rounded(codes, "fp4", scales, _NVFP4_GROUP, global_scale=global_scale)


def _mxfp4(weight: Tensor) -> Rounded:
    """As the OCP's Microscaling specification has it: a block's largest value lands in the top binade, from 4 to 8."""
    groups = _grouped(weight, _MXFP4_GROUP)
    exponents = (groups.abs().amax(2).view(torch.int32) >> 23).sub(2).clamp(min=0)
    scales = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    return Rounded(_fp4_codes(_over(groups, scales)), "fp4", scales, _MXFP4_GROUP)


def _grouped(matrix: Tensor, group: int | None) -> Tensor:
    size = group or matrix.shape[1]
    return F.pad(matrix.float(), (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))


def _over(groups: Tensor, scales: Tensor) -> Tensor:
    """A group of zeros has a scale of 0, and gets codes of 0."""
    divisors = scales.float()[..., None]
    return torch.where(divisors > 0, groups / divisors, 0.0)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)


def _fp4_codes(values: Tensor) -> Tensor:
    size = values.abs().clamp(max=_LARGEST_FP4)
    # The values are evenly spaced up to 2, from there to 4, and from there to 6.
    codes = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round()
    return codes + 8 * (values < 0)
