"""The mainloop of every quantised GEMM.

The weights are the left operand, which the tensor cores take from registers. With few rows each warp has a slice of K
(sliced-K), so that narrow tiles still fill the GPU. With many, there is one slice.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.pdl import prefetch
from opweld.custom_ops.common.tensor_cores import accumulate, awaited, sum_slices
from opweld.custom_ops.gemm.quantized.fields import middle
from opweld.custom_ops.gemm.quantized.row_major import load_rows_of_codes
from opweld.custom_ops.gemm.quantized.weights import (
    address,
    in_output_order,
    joined,
    load_channel_scales,
    load_codes,
    load_tile,
    scaled,
    span,
)


@triton.jit
def strips_of(
    pid_n: tl.tensor, N: tl.tensor, F: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's strips, and which are of the up layer. Those past the last repeat it, so that no load needs a mask."""
    STRIPS: tl.constexpr = BLOCK_N // F.strip
    EACH: tl.constexpr = STRIPS // 2 if GATED else STRIPS
    lanes = tl.arange(0, STRIPS)[None, :, None, None]
    return tl.minimum(pid_n * EACH + lanes % EACH, (N - 1) // F.strip), lanes >= EACH


@triton.jit
def prefetch_codes(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    start_k: tl.tensor,
    TILES: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    if TILES:
        tiles = tl.minimum(start_k // 16 + tl.arange(0, TILES)[None, None, :, None], (F.inputs - 1) // 16)
        sectors = tl.arange(0, 4)[None, None, None, :] * 64
        if not (F.by_rows or F.across):
            if F.scales is not None:
                prefetch(address(weight[1], F, "scales", expert, strips, tiles * 16 // F.group, tl.int8), USE_GDC)
            if F.zeros is not None:
                prefetch(address(weight[2], F, "zeros", expert, strips, tiles * 16 // F.group, tl.int8), USE_GDC)
        if F.by_rows:  # The same bytes, as 64 at a time of each row.
            rows = tl.arange(0, TILES)[None, None, :, None] % 4 * 4 + sectors // 64
            tiles, sectors = tiles // 4 * 4, rows * (F.codes.strip // F.strip)
        prefetch(address(weight[0], F, "codes", expert, strips, tiles, tl.int8) + sectors, USE_GDC)


@triton.jit
def mainloop(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    x: tl.tensor,
    rows: tl.tuple,
    start_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    KEEPS_INFINITY: tl.constexpr = False,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M] in float32, summed over K inputs from `start_k`.

    If `x` is a descriptor, `rows` is the batch and the first row. If it is the pointers of the rows, `rows` is which of
    them are there and the stride along one. Unless it KEEPS_INFINITY, an infinite input may give NaN.
    """
    EVEN_K: tl.constexpr = F.inputs % K == 0 and K % (SLICES * BLOCK_K) == 0
    channel_scales = load_channel_scales(weight, F, expert, strips)
    if SLICES > 1 and F.by_rows:
        acc = _row_major_mainloop(weight, F, expert, strips, x, rows, start_k, K, SLICES, BLOCK_K, STAGES, EVEN_K)
    elif SLICES > 1:
        acc = _sliced_k_mainloop(
            weight, F, expert, strips, x, rows, start_k, K, SLICES, BLOCK_K, STAGES, EVEN_K, KEEPS_INFINITY
        )
    else:
        acc = tl.zeros((strips.shape[1] * F.strip, BLOCK_M), tl.float32)
        for k in range(0, K, BLOCK_K):
            if isinstance(x, tl.tensor_descriptor):
                values = x.load([0, rows[0], rows[1], start_k + k]).reshape(BLOCK_M, BLOCK_K)
            else:
                offs_k = tl.arange(0, BLOCK_K)[None, :]
                values = _load_rows(x[:, None], rows[0][:, None], rows[1], start_k + k, offs_k, F, EVEN_K)
            weights = load_tile(weight, F, expert, strips, start_k + k, values.dtype, BLOCK_K, EVEN_K)
            acc = awaited(accumulate(weights, values.T, PRECISION, acc))
        acc = in_output_order(acc, F)
    return acc * channel_scales


@triton.jit
def _sliced_k_mainloop(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    x: tl.tensor,
    rows: tl.tuple,
    start_k: tl.tensor,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVEN_K: tl.constexpr,
    KEEPS_INFINITY: tl.constexpr,
) -> tl.tensor:
    """Instructions bound this, not memory. So each plane is a product of its own, which spares reordering registers.

    Where a slice of int4 codes lies in one group, they are multiplied as they are decoded, and the zero point and the
    scale are applied to the few sums: sum((code - zero) * x) is sum(code * x) - zero * sum(x).
    """
    KIND: tl.constexpr = F.kind
    IN_WORD: tl.constexpr = F.in_word
    HEIGHT: tl.constexpr = strips.shape[1] * 8
    LATE: tl.constexpr = KIND == "int4" and span(F, BLOCK_K) == BLOCK_K and not KEEPS_INFINITY
    acc = (tl.zeros((SLICES, HEIGHT, x.shape[0]), tl.float32),) * IN_WORD
    # Unless it is told the stages here, Triton pipelines only the loads of a product's operands.
    for k in tl.range(0, K, SLICES * BLOCK_K, num_stages=STAGES):
        step_k = start_k + k
        offs_k = tl.arange(0, SLICES)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
        values = _load_rows(x[None, :, None], rows[0][None, :, None], rows[1], step_k, offs_k, F, EVEN_K)
        values = values.permute(0, 2, 1)
        planes, scales, zeros = load_codes(weight, F, expert, strips, step_k, values.dtype, SLICES, BLOCK_K, EVEN_K)
        if LATE:
            x_sums = tl.dot(tl.full((SLICES, HEIGHT, BLOCK_K), 1, values.dtype), values)
        else:
            planes = scaled(planes, scales, zeros, F)
        earlier, acc = acc, ()
        for INDEX in tl.static_range(IN_WORD):
            plane = planes[INDEX].permute(0, 1, 4, 2, 3, 5).reshape(SLICES, HEIGHT, BLOCK_K)
            if LATE:
                zero = middle(KIND, values.dtype != tl.float16) if F.zeros is None else _column(zeros[INDEX])
                scale = 1.0 if F.scales is None else _column(scales[INDEX])
                acc += (earlier[INDEX] + (tl.dot(plane, values) - zero * x_sums) * scale,)
            else:
                acc += (tl.dot(plane, values, earlier[INDEX]),)
    by_output = joined(acc).reshape(SLICES, HEIGHT, x.shape[0], 2, IN_WORD // 2).permute(0, 1, 4, 3, 2)
    return sum_slices(by_output.reshape(SLICES, HEIGHT * IN_WORD, x.shape[0]))


@triton.jit
def _row_major_mainloop(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    x: tl.tensor,
    rows: tl.tuple,
    start_k: tl.tensor,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """Sliced-K. A slice lies in one block, whose scale is applied to its sums."""
    acc = tl.zeros((SLICES, strips.shape[1] * F.strip, x.shape[0]), tl.float32)
    offs_k = tl.arange(0, SLICES)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    for k in tl.range(0, K, SLICES * BLOCK_K, num_stages=STAGES):
        values = _load_rows(x[None, :, None], rows[0][None, :, None], rows[1], start_k + k, offs_k, F, EVEN_K)
        codes, scales = load_rows_of_codes(
            weight, F, expert, strips, start_k + k, values.dtype, SLICES, BLOCK_K, EVEN_K
        )
        if F.scales is None:
            acc = tl.dot(codes, values.permute(0, 2, 1), acc)
        else:
            acc += tl.dot(codes, values.permute(0, 2, 1)) * scales
    return sum_slices(acc)


@triton.jit
def _column(factors: tl.tensor) -> tl.tensor:
    return factors.reshape(factors.shape[0], factors.shape[1] * 8, 1).to(tl.float32)


@triton.jit
def _load_rows(
    starts: tl.tensor,
    mask_m: tl.tensor,
    stride: tl.tensor,
    start_k: tl.tensor,
    offs_k: tl.tensor,
    F: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    pointers = starts + offs_k.to(tl.int64) * stride + tl.cast(start_k, tl.int64) * stride
    return tl.load(pointers, mask_m if EVEN_K else mask_m & (start_k + offs_k < F.inputs), 0.0)


@triton.jit
def gate_halves(
    acc: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """The gated activation of a tile whose first outputs are the gate's."""
    gate, up = acc.reshape(2, acc.shape[0] // 2, acc.shape[1]).permute(1, 2, 0).split()
    return gated(gate, up, alpha, limit, up_offset, ACTIVATION)
