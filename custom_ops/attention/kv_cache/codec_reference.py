"""The cache formats in plain torch. The kernels write the same bits."""

import torch
from torch import Tensor

from opweld.fake_impls.kv_cache import PLAIN, SCALE_DTYPE, Codec

LARGEST_CODE = {"int8": 127.0, "int4": 7.0, "fp8": 448.0}
LARGEST_SCALE = torch.finfo(SCALE_DTYPE).max
SMALLEST_FP8_SCALE = 2.0**-24


def hadamard(x: Tensor) -> Tensor:
    """`x @ H` with `H[i, j] = (-1)^popcount(i & j) / sqrt(D)`. H is its own inverse, so it keeps dot products."""
    channels = x.shape[-1]
    for _ in range(channels.bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat((even + odd, even - odd), -1)
    return x * channels**-0.5


def encode(x: Tensor, codec: Codec, *, rotate: bool, given: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The stored rows and their scales. Codes come from the rounded scale, which is the one that decoding has.

    A static codec is `given` a scale for each head of x [B, heads, T, D], and saturates.
    """
    if codec is PLAIN:
        return x, None
    x = hadamard(x.float()) if rotate and codec.rotates_keys else x.float()
    groups, largest = x.unflatten(-1, (codec.scales_per_row(x.shape[-1]), -1)), LARGEST_CODE[codec.kind]
    amax = groups.abs().amax(-1, keepdim=True)
    # On a GPU, torch would divide by a Python number through its reciprocal, which rounds differently.
    scales = amax / torch.full_like(amax, largest) if given is None else given.float()[:, None, None, None]
    scales = scales.clamp(max=LARGEST_SCALE)
    if codec.kind == "fp8":
        scales = scales.clamp(min=SMALLEST_FP8_SCALE).masked_fill(amax == 0, 0)
    # A group with an infinity or a NaN in it decodes to NaN, where saturating would hide the fault.
    scales = scales.where(amax.isfinite(), torch.nan).to(SCALE_DTYPE)
    scaled = (groups * scales.float().reciprocal()).where(scales > 0, 0).clamp(-largest, largest).flatten(-2)
    if codec.kind == "fp8":
        return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales.squeeze(-1)
    codes = scaled.round().to(torch.int8)
    if codec.kind == "int4":
        nibbles = codes.view(torch.uint8) & 15
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return codes, scales.squeeze(-1)


def decode(rows: Tensor, scales: Tensor | None, codec: Codec) -> Tensor:
    """Code times scale, which float32 holds exactly. Keys stay rotated."""
    if scales is None:
        return rows
    if codec.kind == "fp8":
        rows = rows.view(torch.float8_e4m3fn)
    elif codec.kind == "int4":
        rows = torch.stack((rows << 4, rows), -1).flatten(-2).view(torch.int8) >> 4
    return (rows.float().unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)
