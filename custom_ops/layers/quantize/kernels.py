"""Rows rounded to 8 bits, and blocks with their transposes."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.quantization import encode, magnitudes, scales_for, store_quantized
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.fake_impls.quantize import SCALE_BLOCK

_BLOCK = tl.constexpr(SCALE_BLOCK)


@triton.jit(do_not_specialize=["M", "experts"])
def quantize_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tuple,
    static_scale: tl.tuple,
    pairs: tl.tensor,
    topk_ids: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    IS_WIDE: tl.constexpr,
    Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """For experts, `pairs` has the pair at each sorted row. With a TOP_K, x has a row for each token."""
    gdc_wait_and_launch(USE_GDC)
    num_pid_n = tl.cdiv(N, BLOCK_N) if Q.by_blocks else 1
    offs_m = (tl.program_id(0) // num_pid_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    start_n, mask_m = tl.program_id(0) % num_pid_n * BLOCK_N, offs_m < M
    offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
    rows = offs_m if TOP_K is None else tl.load(pairs + offs_m, mask_m, 0) // TOP_K
    given = None
    if static_scale is not None:
        owners = 0 if topk_ids is None else tl.load(topk_ids + tl.load(pairs + offs_m, mask_m, 0))
        given = tl.load(static_scale[0] + tl.minimum(tl.maximum(owners, 0), experts - 1).to(tl.int64) * static_scale[1])

    if IS_WIDE:
        peaks = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for n in range(0, N, BLOCK_N):
            values = tl.load(address_2d(x, rows, n + offs_n), mask_m & (n + offs_n < N), 0.0)
            peaks = tl.maximum(peaks, magnitudes(values))
        factors, reciprocals = scales_for(tl.max(peaks, 1, keep_dims=True), given, Q)
        tl.store(scales + offs_m, factors, mask_m)
        for n in range(0, N, BLOCK_N):
            mask = mask_m & (n + offs_n < N)
            rounded = encode(tl.load(address_2d(x, rows, n + offs_n), mask, 0.0).to(tl.float32) * reciprocals, Q)
            tl.store(codes.to(tl.pointer_type(tl.int8)) + offs_m * N + n + offs_n, rounded, mask)
    else:
        values = tl.load(address_2d(x, rows, offs_n), mask_m & (offs_n < N), 0.0)
        store_quantized(codes, scales, given, values, offs_m, offs_n, mask_m, N, start_n, Q)


@triton.jit(do_not_specialize=["M", "num_pid_m"])
def quantize_blocks(
    codes: tl.tensor,
    scales: tl.tensor,
    transposed_codes: tl.tensor,
    transposed_scales: tl.tensor,
    x: tl.tuple,
    up: tl.tuple,
    table: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    num_pid_m: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    TRANSPOSED_ROWS: tl.constexpr,
    Q: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With the `table` of a grouped GEMM, each of its tiles of rows is a block of the transpose's columns."""
    gdc_wait_and_launch(USE_GDC)
    num_pid_n = tl.cdiv(N, _BLOCK)
    pid_n, rest = tl.program_id(0) % num_pid_n, tl.program_id(0) // num_pid_n
    pid_m, matrix = rest % num_pid_m, (rest // num_pid_m).to(tl.int64)
    start_m, end_m = pid_m * _BLOCK, M
    if table is not None:
        if pid_m >= tl.load(table):
            return
        start_m, end_m = tl.load(table + 3 * pid_m + 2), tl.load(table + 3 * pid_m + 3)
    lanes = tl.arange(0, _BLOCK)
    offs_m, offs_n = start_m + lanes[:, None], pid_n * _BLOCK + lanes[None, :]
    mask = (offs_m < end_m) & (offs_n < N)
    values = tl.load(address_3d(x, matrix, offs_m, offs_n), mask, 0.0)
    if up is not None:
        ups = load_float(address_3d(up, matrix, offs_m, offs_n), mask)
        values = gated(values.to(tl.float32), ups, 1.0, None, 0.0, ACTIVATION).to(values.dtype)
    if ROWS:
        rows = matrix * M + offs_m
        places = rows * num_pid_n if ROWS == 1 else (matrix * num_pid_m + pid_m) * num_pid_n
        rounded = _rounded(values, scales + places + pid_n, offs_m < end_m, ROWS, Q)
        tl.store(codes.to(tl.pointer_type(tl.int8)) + rows * N + offs_n, rounded, mask)
    if TRANSPOSED_ROWS:
        columns = pid_n * _BLOCK + lanes[:, None]
        blocks = (matrix * N + columns) * num_pid_m + pid_m
        own = blocks if TRANSPOSED_ROWS == 1 else (matrix * num_pid_n + pid_n) * num_pid_m + pid_m
        rounded = _rounded(values.T, transposed_scales + own, columns < N, TRANSPOSED_ROWS, Q)
        tl.store(transposed_codes.to(tl.pointer_type(tl.int8)) + blocks * _BLOCK + lanes[None, :], rounded, columns < N)


@triton.jit
def _rounded(values: tl.tensor, scales: tl.tensor, mask_m: tl.tensor, ROWS: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """A block's codes. Stores its scales."""
    peaks = tl.max(magnitudes(values), 1, keep_dims=True) if ROWS == 1 else tl.max(magnitudes(values))
    factors, reciprocals = scales_for(peaks, None, Q)
    tl.store(scales, factors, mask_m if ROWS == 1 else None)
    return encode(values.to(tl.float32) * reciprocals, Q)
