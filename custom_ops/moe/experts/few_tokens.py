"""The experts for a handful of tokens: two launches of GEMVs, with nothing sorted.

The time is that of reading the chosen weights, so all that matters is to have many loads in flight on every
multiprocessor from the first microsecond.
"""

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.custom_ops.layers.norm.prologue import Norm, compute_rstd, load_weighted
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.layer import Experts, Gate
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty
from opweld.fake_impls.experts import is_transposed


@triton.jit
def _gated_gemv(
    hidden: tl.tensor,
    x: tl.tuple,
    norm: tl.tuple,
    w13: tl.tuple,
    b13: tl.tuple,
    topk_ids: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    NUM_PID_N: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    pair, start_n = tl.program_id(0) // NUM_PID_N, tl.program_id(0) % NUM_PID_N * BLOCK_N
    expert = tl.load(address_2d(topk_ids, pair // TOP_K, pair % TOP_K))
    if (expert < 0) | (expert >= EXPERTS):
        return
    lanes = tl.arange(0, 2 * BLOCK_N)
    if INTERLEAVED:
        rows = 2 * start_n + lanes
        mask_n = rows < 2 * WIDTH
    else:
        rows = lanes // BLOCK_N * WIDTH + start_n + lanes % BLOCK_N
        mask_n = start_n + lanes % BLOCK_N < WIDTH

    acc, squares = tl.zeros((2 * BLOCK_N, BLOCK_K), tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for k in tl.range(0, HIDDEN, BLOCK_K, loop_unroll_factor=2):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        weights = load_float(address_3d(w13, expert, rows[:, None], offs_k), mask_n[:, None] & (offs_k < HIDDEN))
        values, new_squares = load_weighted(x, norm, pair // TOP_K, offs_k, HIDDEN)
        acc += weights * values
        squares += new_squares
    projection = tl.sum(acc, 1) * compute_rstd(squares, norm, HIDDEN)
    if b13 is not None:
        projection += load_float(address_2d(b13, expert, rows), mask_n)
    gate, up = (projection.reshape(BLOCK_N, 2) if INTERLEAVED else projection.reshape(2, BLOCK_N).trans()).split()
    offs_n = start_n + tl.arange(0, BLOCK_N)
    tl.store(hidden + pair * WIDTH + offs_n, gated(gate, up, alpha, limit, up_offset, ACTIVATION), offs_n < WIDTH)


@triton.jit
def _summed_gemv(
    out: tl.tensor,
    hidden: tl.tensor,
    w2: tl.tuple,
    b2: tl.tuple,
    topk_weights: tl.tuple,
    residual: tl.tuple,
    topk_ids: tl.tuple,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Tiles are [SLOTS, BLOCK_N, BLOCK_K]: a program reads the same rows of all its token's experts."""
    gdc_wait_and_launch(USE_GDC)
    NUM_PID_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    token, slots = tl.program_id(0) // NUM_PID_N, tl.arange(0, SLOTS)[:, None, None]
    offs_n = tl.program_id(0) % NUM_PID_N * BLOCK_N + tl.arange(0, BLOCK_N)[None, :, None]
    experts = tl.load(address_2d(topk_ids, token, slots), slots < TOP_K, -1)
    known = (experts >= 0) & (experts < EXPERTS)
    mask_n = known & (offs_n < HIDDEN)

    acc = tl.zeros((SLOTS, BLOCK_N, BLOCK_K), tl.float32)
    for k in tl.range(0, WIDTH, BLOCK_K, loop_unroll_factor=3):
        offs_k = k + tl.arange(0, BLOCK_K)[None, None, :]
        weights = load_float(address_3d(w2, experts, offs_n, offs_k), mask_n & (offs_k < WIDTH))
        acc += weights * load_float(hidden + (token * TOP_K + slots) * WIDTH + offs_k, known & (offs_k < WIDTH))
    rows = tl.sum(acc, 2, keep_dims=True)
    if b2 is not None:
        rows += load_float(address_2d(b2, experts, offs_n), mask_n)
    rows *= load_float(address_2d(topk_weights, token, slots), known)
    result = tl.sum(rows, 0, keep_dims=True)
    if residual is not None:
        result += load_float(address_2d(residual, token, offs_n), offs_n < HIDDEN)
    tl.store(out + token * HIDDEN + offs_n, result, offs_n < HIDDEN)


def run_unsorted(out: Tensor, x: Tensor, layer: Experts, gate: Gate, norm: Norm, residual: Tensor | None) -> None:
    w13, w2, topk_weights, topk_ids, b13, b2 = layer
    (experts, hidden_size, width), (tokens, top_k) = w2.shape, topk_ids.shape
    shared = {
        "hidden": empty(x, (tokens * top_k, width)),
        "topk_ids": strided(topk_ids),
        "EXPERTS": experts,
        "TOP_K": top_k,
        "HIDDEN": hidden_size,
        "WIDTH": width,
        **pdl_options(device_info(x.device)),
    }
    tiles = config.first_gemv_tiles(is_transposed(w13))
    launch(
        _gated_gemv,
        tokens * top_k * ceil_div(width, tiles.block_n),
        x.device,
        x=strided(x),
        norm=norm,
        w13=strided(w13),
        b13=strided(b13),
        **gate.arguments(),
        INTERLEAVED=gate.interleaved,
        BLOCK_N=tiles.block_n,
        BLOCK_K=tiles.block_k,
        num_warps=tiles.num_warps,
        **shared,
    )
    tiles = config.second_gemv_tiles(is_transposed(w2), top_k)
    launch(
        _summed_gemv,
        tokens * ceil_div(hidden_size, tiles.block_n),
        x.device,
        out=out,
        w2=strided(w2),
        b2=strided(b2),
        residual=strided(residual),
        topk_weights=strided(topk_weights),
        SLOTS=power_of_two_above(top_k),
        BLOCK_N=tiles.block_n,
        BLOCK_K=tiles.block_k,
        num_warps=tiles.num_warps,
        **shared,
    )
