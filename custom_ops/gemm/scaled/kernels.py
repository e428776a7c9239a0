"""The scaled GEMM for any GPU and any strides, with a program for each tile of one layer."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.fp8 import decode_e4m3_or_nan
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.quantization import store_quantized
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.custom_ops.gemm.dense.epilogue import load_residual
from opweld.custom_ops.gemm.scaled.tile import BLOCK_K, count_row_tiles, locate, store_result
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit(do_not_specialize=["M", "num_pid_n", "k_tiles", "experts", "rows_per_gate"])
def scaled_gemm(
    out: tl.tensor,
    out_scales: tl.tensor,
    static_scale: tl.tuple,
    x: tl.tuple,
    x_scales: tl.tuple,
    weight: tl.tuple,
    weight_scales: tl.tuple,
    bias: tl.tuple,
    up_weight: tl.tuple,
    up_scales: tl.tuple,
    up_bias: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    table: tl.tensor,
    k_bounds: tl.tensor,
    scatter: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    num_pid_n: tl.tensor,
    k_tiles: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUT_DTYPE: tl.constexpr,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = T.block_m
    BLOCK_N: tl.constexpr = T.block_n
    gdc_wait_and_launch(USE_GDC)
    num_pid_m = count_row_tiles(table, M, T)
    if table is not None and tl.program_id(0) >= num_pid_m * num_pid_n:
        return
    tile = locate(tl.program_id(0), num_pid_m, num_pid_n, table, k_bounds, M, (N,), k_tiles, T)
    owner, start_n = 0 if table is None else tl.minimum(tile.expert, experts - 1), tile.pid_n * BLOCK_N
    offs_m, offs_n = tile.start_m + tl.arange(0, BLOCK_M)[:, None], start_n + tl.arange(0, BLOCK_N)
    rows, columns = tl.minimum(offs_m, tile.end_m - 1), tl.minimum(offs_n, N - 1)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if T.integers else tl.float32)
    up_acc = acc
    for k in range(tile.first_k, tile.end_k):
        offs_k = k * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        a = _load_codes(address_2d(x, rows, offs_k), offs_k < K, T)
        factors = tl.load(address_2d(x_scales, rows, k)) if T.x_by_blocks else 1.0
        acc = _step(acc, a, factors, weight, weight_scales, owner, start_n, columns, k, offs_k, K, T)
        if T.gated:
            up_acc = _step(up_acc, a, factors, up_weight, up_scales, owner, start_n, columns, k, offs_k, K, T)

    factors = 1.0 if T.x_by_blocks else tl.load(address_2d(x_scales, rows, 0))
    result = _scaled(acc, factors, weight_scales, bias, owner, columns[None, :], T)
    if T.gated:
        up = _scaled(up_acc, factors, up_scales, up_bias, owner, columns[None, :], T)
        result = gated(result, up, alpha, limit, up_offset, ACTIVATION)
    else:
        result = with_activation(result, ACTIVATION)
    if table is not None:
        result = tl.where(tile.expert < experts, result, 0.0)
    if scatter is not None:
        rows = tl.load(scatter + rows)
    if k_bounds is not None:
        out += tile.expert.to(tl.int64) * M * N
    Q: tl.constexpr = T.quantization
    result, mask_m, offs_n = result.to(OUT_DTYPE), offs_m < tile.end_m, offs_n[None, :]
    if Q is not None:
        given = None if static_scale is None else tl.load(static_scale[0] + owner * static_scale[1])
        store_quantized(out, out_scales, given, result, rows, offs_n, mask_m, N, start_n, Q)
    else:
        addend = None if residual is None else load_residual(residual, rows, offs_n, M, N)
        store_result(result, addend, out, gate, rows_per_gate, rows, mask_m, offs_n, M, N)


@triton.jit
def _widened(codes: tl.tensor) -> tl.tensor:
    return decode_e4m3_or_nan(codes).to(tl.float16)


@interpreted_as(_widened)
@triton.jit
def _as_e4m3(codes: tl.tensor) -> tl.tensor:
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit
def _load_codes(pointers: tl.tensor, mask: tl.tensor, T: tl.constexpr) -> tl.tensor:
    codes = tl.load(pointers.to(tl.pointer_type(tl.int8)), mask, 0)
    if T.widens:
        codes = _widened(codes)
    elif not T.integers:
        codes = _as_e4m3(codes)
    return codes


@triton.jit
def _step(
    acc: tl.tensor,
    a: tl.tensor,
    factors: tl.tensor,
    weight: tl.tuple,
    scales: tl.tuple,
    owner: tl.tensor,
    start_n: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    offs_k: tl.tensor,
    K: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    b = _load_codes(address_3d(weight, owner, columns[:, None], offs_k), offs_k < K, T)
    if T.integers:
        acc = tl.dot(a, b.T, acc, out_dtype=tl.int32)
    else:
        if T.weight_by_blocks:
            factors *= tl.load(address_3d(scales, owner, start_n // BLOCK_K, k))
        acc = tl.fma(tl.dot(a, b.T), factors, acc)  # Triton would fold a plain addition back into the product.
    return acc


@triton.jit
def _scaled(
    acc: tl.tensor,
    factors: tl.tensor,
    scales: tl.tuple,
    bias: tl.tuple,
    owner: tl.tensor,
    columns: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """With the scales that the loop has left, and the bias."""
    result = acc.to(tl.float32)
    if not T.weight_by_blocks:
        result *= tl.load(address_3d(scales, owner, columns, 0))
    result *= factors
    if bias is not None:
        result += load_float(address_2d(bias, owner, columns), columns >= 0)
    return result
