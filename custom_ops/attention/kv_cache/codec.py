"""Writing tiles in the cache formats, to the bit as `codec_reference` has them.

A `side` is the keys or the values of a cache: the pair of its rows and its scales, both strided.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache import codec_reference as reference
from opweld.custom_ops.common.fp8 import encode_e4m3
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_4d

_LARGEST_INT8, _LARGEST_INT4, _LARGEST_FP8 = (tl.constexpr(reference.LARGEST_CODE[k]) for k in ("int8", "int4", "fp8"))
_LARGEST_SCALE = tl.constexpr(reference.LARGEST_SCALE)
_SMALLEST_FP8_SCALE = tl.constexpr(reference.SMALLEST_FP8_SCALE)
# Floats near 1.5 * 2^23 are one apart, so adding it rounds to an integer, with ties to even.
_UNIT_SPACING = tl.constexpr(1.5 * 2**23)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    BLOCK_M: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    for stage in tl.static_range(8):
        if (1 << stage) < SIZE:
            even, odd = x.reshape(BLOCK_M, SIZE // 2, 2).split()
            x = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(BLOCK_M, SIZE)
    return x * SIZE**-0.5


@triton.jit
def store_rows(
    side: tl.tuple,
    pages: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    written: tl.tensor,
    x: tl.tensor,
    given: tl.tensor,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    """Encode and store a tile of rows. `pages`, `slots` and `written` are columns, and `given` a static scale."""
    rows, scales = side
    offs_d = tl.arange(0, x.shape[1] // (2 if KIND == "int4" else 1))[None, :]
    if KIND == "plain":
        tl.store(address_4d(rows, pages, head, slots, offs_d), x, written & (offs_d < SIZE))
    else:
        x = x.to(tl.float32)
        if ROTATE:
            x = hadamard(x)
        codes, group_scales = _encode(x, given, KIND, GROUPS)
        tl.store(address_4d(rows, pages, head, slots, offs_d), codes, written)
        tl.store(address_4d(scales, pages, head, slots, tl.arange(0, GROUPS)[None, :]), group_scales, written)


@triton.jit
def _encode(x: tl.tensor, given: tl.tensor, KIND: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    LARGEST: tl.constexpr = _LARGEST_FP8 if KIND == "fp8" else _LARGEST_INT8 if KIND == "int8" else _LARGEST_INT4
    groups = x.reshape(x.shape[0], GROUPS, x.shape[1] // GROUPS)
    amax = tl.max(tl.where(groups == groups, tl.abs(groups), INFINITY), 2)
    scales = tl.minimum(tl.div_rn(amax, LARGEST) if given is None else given, _LARGEST_SCALE)
    if KIND == "fp8":
        scales = tl.where(amax == 0, 0.0, tl.maximum(scales, _SMALLEST_FP8_SCALE))
    scales = tl.where(amax < INFINITY, scales, float("nan")).to(tl.float16)
    rounded = scales.to(tl.float32)[:, :, None]
    scaled = tl.clamp(tl.where(rounded > 0, groups * tl.div_rn(1.0, rounded), 0.0), -LARGEST, LARGEST).reshape(x.shape)
    codes = encode_e4m3(scaled) if KIND == "fp8" else integer_codes(scaled)
    if KIND == "int4":
        even, odd = (codes & 15).reshape(x.shape[0], x.shape[1] // 2, 2).split()
        codes = even | odd << 4
    return codes, scales


@triton.jit
def integer_codes(x: tl.tensor) -> tl.tensor:
    # The sum's low byte is the code already. But told to store that byte, ptxas 12.8 converts the float's value.
    return ((x + _UNIT_SPACING) - _UNIT_SPACING).to(tl.int32)
