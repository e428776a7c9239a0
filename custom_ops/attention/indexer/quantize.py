"""The quantiser of the indexer's queries and keys, to the bit as the reference has it."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.codec import hadamard, integer_codes
from opweld.custom_ops.common.fp8 import encode_e4m3
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float


@triton.jit(do_not_specialize=["num_rows", "num_pages", "page_size"])
def quantize(
    codes: tl.tuple,
    scales: tl.tuple,
    x: tl.tuple,
    slots: tl.tensor,
    num_rows: tl.tensor,
    num_pages: tl.tensor,
    page_size: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    LARGEST_SCALE: tl.constexpr,
    ROTATE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Without `slots`, row i goes to page i."""
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d, is_written = tl.arange(0, BLOCK_D)[None, :], offs_m < num_rows
    values = load_float(address_2d(x, offs_m, offs_d), is_written & (offs_d < SIZE))
    if ROTATE:
        values = hadamard(values)
    amax = tl.max(tl.where(values == values, tl.abs(values), INFINITY), 1, keep_dims=True)
    scale = tl.clamp(amax * (1 / LARGEST_CODE), SMALLEST_SCALE, LARGEST_SCALE)
    scale = tl.where(amax < INFINITY, scale, float("nan")).to(scales[0].dtype.element_ty)
    values = tl.where(amax < INFINITY, values * tl.div_rn(1.0, scale.to(tl.float32)), 0.0)
    values = tl.clamp(values, -LARGEST_CODE, LARGEST_CODE)
    if codes[0].dtype.element_ty == tl.int8:
        encoded = integer_codes(values).to(tl.int8)
    else:
        encoded = encode_e4m3(values).to(tl.uint8).to(codes[0].dtype.element_ty, bitcast=True)

    pages, places = offs_m, 0
    if slots is not None:
        slot = tl.load(slots + offs_m, is_written, -1)
        pages, places = slot // page_size, slot % page_size
        is_written = (slot >= 0) & (pages < num_pages)
    tl.store(address_4d(codes, pages, places, 0, offs_d), encoded, is_written & (offs_d < SIZE))
    tl.store(address_2d(scales, pages, places), scale, is_written)
