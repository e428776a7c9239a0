"""FP8, NVFP4 and MXFP4 matrices, and gpt-oss's configuration, which has nothing to choose."""

import torch
from torch import Tensor

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.checks import FLOATS
from opweld.quantization.checkpoints.matrix import E4M3, E8M0, Codes, Reader, Stored, fields_of
from opweld.quantization.checkpoints.settings import Block, Settings

NVFP4_GROUP, MX_GROUP = 16, 32

_EXPONENTS = (torch.uint8, E8M0)


def read_fp8(stored: Stored, scale: str, block: Block, divides: bool = False) -> Codes:
    codes = stored.take("weight", (E4M3,), (stored.outputs, stored.inputs)).view(torch.uint8)
    if divides:
        return Codes(codes, "fp8", _reciprocal(stored.take_grid(scale, *block)), block[1])
    scales = stored.take_grid(scale, *block, (*FLOATS, *_EXPONENTS))
    return Codes(codes, "fp8", scales.view(E8M0) if scales.dtype == torch.uint8 else scales, block[1])


def read_nvfp4(stored: Stored, weight: str, global_scale: str, divides: bool) -> Codes:
    codes, scales = _fp4_codes(stored, weight), stored.take_grid("weight_scale", 1, NVFP4_GROUP, (E4M3,))
    number = stored.take_grid(global_scale, None, None).double()
    return Codes(codes, "fp4", scales, NVFP4_GROUP, global_scale=_reciprocal(number) if divides else number)


def read_mxfp4(stored: Stored, weight: str, scale: str) -> Codes:
    codes = _fp4_codes(stored, weight)
    return Codes(codes, "fp4", stored.take_grid(scale, 1, MX_GROUP, _EXPONENTS).view(E8M0), MX_GROUP)


def mxfp4(settings: Settings) -> Reader:
    settings.finish()
    return _read_blocks


def _read_blocks(stored: Stored) -> Codes:
    blocks = stored.take("blocks", (torch.uint8,), (stored.outputs, stored.groups(MX_GROUP), MX_GROUP // 2))
    scales = stored.take_grid("scales", 1, MX_GROUP, _EXPONENTS).view(E8M0)
    return Codes(fields_of(blocks, 4, stored.inputs), "fp4", scales, MX_GROUP)


def _fp4_codes(stored: Stored, part: str) -> Tensor:
    pairs = stored.take(part, (torch.uint8, torch.int8), (stored.outputs, ceil_div(stored.inputs, 2)))
    return fields_of(pairs, 4, stored.inputs)


def _reciprocal(divisors: Tensor) -> Tensor:
    """An infinite divisor stays infinite, to be refused, where it would else pass for a scale of 0."""
    divisors = divisors.double()
    return divisors.where(divisors.isinf(), 1 / divisors)
