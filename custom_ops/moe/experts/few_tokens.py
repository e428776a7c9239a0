"""The experts for a handful of tokens: two launches of matrix-vector products, with nothing sorted.

The time is that of reading the chosen weights, so all that matters is to have many loads in flight on every
multiprocessor from the first microsecond.
"""

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, inverse_deviation, load_gained
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.grouped_gemm import Gate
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
    ids: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    TILES: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    pair, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * OUTPUTS
    expert = tl.load(address_2d(ids, pair // TOP_K, pair % TOP_K))
    if (expert < 0) | (expert >= EXPERTS):
        return
    lanes = tl.arange(0, 2 * OUTPUTS)
    if INTERLEAVED:
        rows = 2 * first + lanes
        present = rows < 2 * WIDTH
    else:
        rows = lanes // OUTPUTS * WIDTH + first + lanes % OUTPUTS
        present = first + lanes % OUTPUTS < WIDTH

    products, squares = tl.zeros((2 * OUTPUTS, DEPTH), tl.float32), tl.zeros((1, DEPTH), tl.float32)
    for depth in tl.range(0, HIDDEN, DEPTH, loop_unroll_factor=2):
        channels = depth + tl.arange(0, DEPTH)[None, :]
        weights = load_float(address_3d(w13, expert, rows[:, None], channels), present[:, None] & (channels < HIDDEN))
        values, new_squares = load_gained(x, norm, pair // TOP_K, channels, HIDDEN)
        products += weights * values
        squares += new_squares
    projection = tl.sum(products, 1) * inverse_deviation(squares, norm, HIDDEN)
    if b13 is not None:
        projection += load_float(address_2d(b13, expert, rows), present)
    gate, up = (projection.reshape(OUTPUTS, 2) if INTERLEAVED else projection.reshape(2, OUTPUTS).trans()).split()
    outputs = first + tl.arange(0, OUTPUTS)
    tl.store(hidden + pair * WIDTH + outputs, gated(gate, up, alpha, limit, up_offset, ACTIVATION), outputs < WIDTH)


@triton.jit
def _summed_gemv(
    out: tl.tensor,
    hidden: tl.tensor,
    w2: tl.tuple,
    b2: tl.tuple,
    pair_weights: tl.tuple,
    residual: tl.tuple,
    ids: tl.tuple,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Tiles are [slots, outputs, depth]: a program reads the same rows of all its token's experts."""
    gdc_wait_and_launch(USE_GDC)
    TILES: tl.constexpr = (HIDDEN + OUTPUTS - 1) // OUTPUTS
    token, slots = tl.program_id(0) // TILES, tl.arange(0, SLOTS)[:, None, None]
    outputs = tl.program_id(0) % TILES * OUTPUTS + tl.arange(0, OUTPUTS)[None, :, None]
    experts = tl.load(address_2d(ids, token, slots), slots < TOP_K, -1)
    known = (experts >= 0) & (experts < EXPERTS)
    present = known & (outputs < HIDDEN)

    products = tl.zeros((SLOTS, OUTPUTS, DEPTH), tl.float32)
    for depth in tl.range(0, WIDTH, DEPTH, loop_unroll_factor=3):
        channels = depth + tl.arange(0, DEPTH)[None, None, :]
        weights = load_float(address_3d(w2, experts, outputs, channels), present & (channels < WIDTH))
        products += weights * load_float(
            hidden + (token * TOP_K + slots) * WIDTH + channels, known & (channels < WIDTH)
        )
    rows = tl.sum(products, 2, keep_dims=True)
    if b2 is not None:
        rows += load_float(address_2d(b2, experts, outputs), present)
    rows *= load_float(address_2d(pair_weights, token, slots), known)
    result = tl.sum(rows, 0, keep_dims=True)
    if residual is not None:
        result += load_float(address_2d(residual, token, outputs), outputs < HIDDEN)
    tl.store(out + token * HIDDEN + outputs, result, outputs < HIDDEN)


def run_unsorted(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    gate: Gate,
    norm: Norm = NO_NORM,
    residual: Tensor | None = None,
) -> None:
    (experts, hidden_size, width), (tokens, top_k) = w2.shape, topk_ids.shape
    shared = {
        "hidden": empty(x, (tokens * top_k, width)),
        "ids": strided(topk_ids),
        "EXPERTS": experts,
        "TOP_K": top_k,
        "HIDDEN": hidden_size,
        "WIDTH": width,
        **pdl_options(device_info(x.device)),
    }
    tiles = config.first_gemv_tiles(is_transposed(w13))
    launch(
        _gated_gemv,
        tokens * top_k * ceil_div(width, tiles.outputs),
        x.device,
        x=strided(x),
        norm=norm,
        w13=strided(w13),
        b13=strided(b13),
        **gate.arguments(),
        INTERLEAVED=gate.interleaved,
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        **shared,
    )
    tiles = config.second_gemv_tiles(is_transposed(w2), top_k)
    launch(
        _summed_gemv,
        tokens * ceil_div(hidden_size, tiles.outputs),
        x.device,
        out=out,
        w2=strided(w2),
        b2=strided(b2),
        residual=strided(residual),
        pair_weights=strided(topk_weights),
        SLOTS=power_of_two_above(top_k),
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        **shared,
    )
