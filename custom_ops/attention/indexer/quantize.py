"""The quantiser of the indexer's queries and keys, to the bit as the reference has it."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.codec import hadamard, integer_codes
from opweld.custom_ops.common.fp8 import encode_e4m3
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float


@triton.jit(do_not_specialize=["row_count", "page_count", "page_size"])
def quantize(
    codes: tl.tuple,
    scales: tl.tuple,
    x: tl.tuple,
    slots: tl.tensor,
    row_count: tl.tensor,
    page_count: tl.tensor,
    page_size: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    LARGEST_SCALE: tl.constexpr,
    ROTATE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Without `slots`, row i goes to page i."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, is_written = tl.arange(0, CHANNELS)[None, :], rows < row_count
    values = load_float(address_2d(x, rows, channels), is_written & (channels < SIZE))
    if ROTATE:
        values = hadamard(values)
    peaks = tl.max(tl.where(values == values, tl.abs(values), INFINITY), 1, keep_dims=True)
    scale = tl.clamp(peaks * (1 / LARGEST_CODE), SMALLEST_SCALE, LARGEST_SCALE)
    scale = tl.where(peaks < INFINITY, scale, float("nan")).to(scales[0].dtype.element_ty)
    values = tl.where(peaks < INFINITY, values * tl.div_rn(1.0, scale.to(tl.float32)), 0.0)
    values = tl.clamp(values, -LARGEST_CODE, LARGEST_CODE)
    if codes[0].dtype.element_ty == tl.int8:
        encoded = integer_codes(values).to(tl.int8)
    else:
        encoded = encode_e4m3(values).to(tl.uint8).to(codes[0].dtype.element_ty, bitcast=True)

    pages, places = rows, 0
    if slots is not None:
        slot = tl.load(slots + rows, is_written, -1)
        pages, places = slot // page_size, slot % page_size
        is_written = (slot >= 0) & (pages < page_count)
    tl.store(address_4d(codes, pages, places, 0, channels), encoded, is_written & (channels < SIZE))
    tl.store(address_2d(scales, pages, places), scale, is_written)
