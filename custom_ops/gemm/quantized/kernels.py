"""The GEMM of any number of rows with up to three quantised weights, and a weight written out dense."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float
from opweld.custom_ops.gemm.quantized.layers import locate_layer, of_layer
from opweld.custom_ops.gemm.quantized.mainloop import gate_halves, mainloop, prefetch_codes, strips_of
from opweld.custom_ops.gemm.quantized.weights import in_output_order, load_channel_scales, load_tile

_GROUP_M = tl.constexpr(16)


@triton.jit(do_not_specialize=["M"])
def quantized_gemm(
    outs: tl.tuple,
    out_strides: tl.tuple,
    partials: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    x: tl.tuple,
    residual: tl.tuple,
    M: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT_K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PREFETCHES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`L` is a `Layers`. With an activation, the two weights are the gate's and the up layer's.

    Accumulators are [BLOCK_N, BLOCK_M]. With SPLIT_K, a first launch writes them out, and a second one reduces them
    and runs the EPILOGUE.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    COUNT: tl.constexpr = L.count
    pid, split = tl.program_id(0), 0
    if not EPILOGUE:
        pid, split = pid // SPLIT_K, pid % SPLIT_K
    num_pid_m = tl.cdiv(M, BLOCK_M)
    batch, tile_id = pid // (num_pid_m * L.num_pid_n), pid % (num_pid_m * L.num_pid_n)
    pid_m, slot = grouped_tile(tile_id, num_pid_m, L.num_pid_n, _GROUP_M)
    start_m = pid_m * BLOCK_M

    layer, pid_n, N = locate_layer(slot, L, BLOCK_N, GATED)
    weight, out = weights[0], of_layer(outs, layer)
    for LAYER in tl.static_range(1, 1 if GATED else COUNT):
        weight = _choose(layer == LAYER, weights[LAYER], weight)
    strips, is_up = strips_of(pid_n, N, F, BLOCK_N, GATED)
    if GATED:
        weight, strips = _choose(is_up, weights[1], weight), strips + tl.where(is_up, L.first_up_strip, 0)

    offs_m, lanes = start_m + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[:, None]
    if SPLIT_K > 1:
        slots = (batch.to(tl.int64) * M + offs_m[None, :]) * L.num_pid_n + slot
        partials += slots * (SPLIT_K * BLOCK_N) + lanes
    if SPLIT_K > 1 and EPILOGUE:
        gdc_wait_and_launch(USE_GDC)
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for SPLIT in tl.static_range(SPLIT_K):
            acc += tl.load(partials + SPLIT * BLOCK_N, offs_m[None, :] < M, 0.0)
    else:
        prefetch_codes(weight, F, batch, strips, split * K_PER_SPLIT, PREFETCHES, USE_GDC)
        gdc_wait_and_launch(USE_GDC)
        if isinstance(x, tl.tensor_descriptor):
            a, rows = x, (batch, start_m)
        else:
            a, rows = address_4d(x, 0, batch, offs_m, 0), (offs_m < M, x[4])
        k = split * K_PER_SPLIT
        acc = mainloop(
            weight, F, batch, strips, a, rows, k, BLOCK_M, K_PER_SPLIT, SLICES, BLOCK_K, STAGES, PRECISION, L.clamped
        )

    if not EPILOGUE:
        tl.store(partials + split * BLOCK_N, acc, offs_m[None, :] < M)
    else:
        OUT_BLOCK_N: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
        offs_n, owners = pid_n * OUT_BLOCK_N + lanes % OUT_BLOCK_N, lanes // OUT_BLOCK_N if GATED else layer
        for LAYER in tl.static_range(COUNT):
            if L.biased[LAYER]:
                acc += load_float(address_2d(biases[LAYER], batch, offs_n), (owners == LAYER) & (offs_n < N))
        if GATED:
            acc = gate_halves(acc, alpha, limit, up_offset, ACTIVATION)
        offs_m, offs_n = offs_m[None, :], pid_n * OUT_BLOCK_N + tl.arange(0, OUT_BLOCK_N)[:, None]
        mask = (offs_m < M) & (offs_n < N)
        if residual is not None:
            acc += load_float(address_2d(residual, offs_m, offs_n), mask)
        strides = (0, N, 1) if out_strides is None else out_strides
        tl.store(address_3d((out, strides[0], strides[1], strides[2]), batch, offs_m, offs_n), acc, mask)


@triton.jit
def _choose(condition: tl.tensor, weight: tl.tuple, other: tl.tuple) -> tl.tuple:
    codes, scales = tl.where(condition, weight[0], other[0]), tl.where(condition, weight[1], other[1])
    return codes, scales, tl.where(condition, weight[2], other[2])


@triton.jit
def write_dense(
    out: tl.tensor, weight: tl.tuple, N: tl.tensor, F: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """Decodes in float32, so that a weight is rounded once."""
    K_TILES: tl.constexpr = (F.inputs + BLOCK_K - 1) // BLOCK_K
    start_k, rest = tl.program_id(0) % K_TILES * BLOCK_K, tl.program_id(0) // K_TILES
    pid_n, expert = rest % tl.cdiv(N, BLOCK_N), rest // tl.cdiv(N, BLOCK_N)
    strips, _ = strips_of(pid_n, N, F, BLOCK_N, False)
    values = load_tile(weight, F, expert, strips, start_k, tl.float32, BLOCK_K, False)
    offs_n, offs_k = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], start_k + tl.arange(0, BLOCK_K)[None, :]
    pointers = out + (expert.to(tl.int64) * N + offs_n) * F.inputs + offs_k
    values = in_output_order(values, F) * load_channel_scales(weight, F, expert, strips)
    tl.store(pointers, values, (offs_n < N) & (offs_k < F.inputs))
