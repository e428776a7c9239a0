"""The FP8 cache's rows in plain torch."""

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized.packing import reinterpret
from opweld.fake_impls.sparse import FP8_CODES_AT, FP8_GROUP, FP8_SCALES_AT

GROUPS = (FP8_SCALES_AT - FP8_CODES_AT) // FP8_GROUP
MIN_AMAX, SCALE_BIAS, NAN_SCALE = 1e-4, 127, 255


def kv_compress_epilog(x: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    pages, page_size = kv_cache.shape[:2]
    kept = (slot_mapping >= 0) & (slot_mapping < pages * page_size)
    rows, slots = encode(x[kept]), slot_mapping[kept]
    kv_cache.view(torch.uint8)[slots // page_size, slots % page_size, 0, : rows.shape[1]] = rows


def encode(x: Tensor) -> Tensor:
    """The bytes of each row, without its padding. A group that is not finite has no codes, and decodes to NaN."""
    groups = x[..., :-FP8_GROUP].double().unflatten(-1, (GROUPS, FP8_GROUP))
    amax = groups.abs().amax(-1, keepdim=True)
    exponents = (amax.clamp(min=MIN_AMAX) / torch.finfo(torch.float8_e4m3fn).max).log2().ceil()
    codes = torch.where(amax.isfinite(), groups / exponents.exp2(), 0).float().to(torch.float8_e4m3fn)
    scales = torch.where(amax.isfinite(), exponents + SCALE_BIAS, NAN_SCALE).to(torch.uint8)
    parts = (x[..., -FP8_GROUP:].bfloat16(), codes.flatten(-2), scales.flatten(-2))
    return torch.cat([reinterpret(part, torch.uint8) for part in parts], -1)


def decode(rows: Tensor) -> Tensor:
    """Every value is exact in bfloat16."""
    codes = rows[..., FP8_CODES_AT:FP8_SCALES_AT].view(torch.float8_e4m3fn).unflatten(-1, (GROUPS, FP8_GROUP))
    scales = (rows[..., FP8_SCALES_AT : FP8_SCALES_AT + GROUPS, None].int() << 23).view(torch.float32)
    rotary = reinterpret(rows[..., :FP8_CODES_AT], torch.bfloat16)
    return torch.cat([(codes.float() * scales).flatten(-2).bfloat16(), rotary], -1)


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Decoded values in `dtype`. Float16's largest numbers are stored as 65,536, and must not come back infinite."""
    if dtype == torch.float16:
        values = values.float().where(values.abs() != 65536, values.sign().float() * 65504)
    return values.to(dtype)
