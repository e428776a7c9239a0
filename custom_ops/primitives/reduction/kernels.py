"""One pass of a sum: each program adds up the rows of one tile.

A row longer than a tile leaves a partial sum for each tile, and the same kernel then sums those. An atomic add would
save that launch, but the order of the additions, and so the result, would differ from run to run. A tree of sums also
keeps the rounding error far below that of a running total.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.fp8 import decode_e4m3_or_nan
from opweld.custom_ops.common.matrices import address, locate_tile, tiles_over
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit
def _float_by_bits(values: tl.tensor) -> tl.tensor:
    """The interpreter's own conversion takes FP8's NaNs and infinities for numbers."""
    if values.dtype.is_fp8e4nv():
        values = decode_e4m3_or_nan(values.to(tl.uint8, bitcast=True))
    elif values.dtype.is_fp8e5():
        values = (values.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return values.to(tl.float32)


@interpreted_as(_float_by_bits)
@triton.jit
def _float(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32)


@triton.jit
def _load_widened(pointers: tl.tensor, mask: tl.tensor, E4M3_AS_BYTES: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers, mask, 0.0)
    if values.dtype.is_floating():
        widened = _float(values)
    elif E4M3_AS_BYTES:
        widened = decode_e4m3_or_nan(values)
    else:
        widened = values.to(tl.int32 if values.dtype.primitive_bitwidth <= 8 else tl.int64)
    return widened


@triton.jit
def sum_tiles(
    sums: tl.tuple,
    x: tl.tuple,
    factor: tl.tuple,
    sizes: tl.tuple,
    E4M3_AS_BYTES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`sums` has a column for each tile of a row. With a `factor`, products are summed."""
    matrix, offs_m, offs_n, mask = locate_tile(sizes, BLOCK_M, BLOCK_N)
    gdc_wait_and_launch(USE_GDC)
    terms = _load_widened(address(x, sizes, matrix, offs_m, offs_n), mask, E4M3_AS_BYTES)
    if factor is not None:
        terms *= _load_widened(address(factor, sizes, matrix, offs_m, offs_n), mask, E4M3_AS_BYTES)
    pid_n = tl.program_id(0) % tiles_over(sizes[1], BLOCK_N)
    tl.store(address(sums, sizes, matrix, offs_m, pid_n), tl.sum(terms, 1, keep_dims=True), offs_m < sizes[0])
