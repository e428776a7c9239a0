"""Forward for wide heads, where computing the scores again in each split of the values would be most of the work.

A tile's first split saves each step's `p` and `alpha` in scratch memory. The later splits are then plain matmuls. They
take the same steps in the same order as if they had computed the probabilities.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.attention.flash import config
from opweld.custom_ops.attention.flash.call import Call
from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import load_tile, store_tile, tile_source
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.checks import empty

# The place of the queries, that of the keys without a first row, and the number of steps.
_PLACE = tl.constexpr(8)

Saved = tuple[Tensor, Tensor, Tensor, int]


def allocate(q: Tensor, programs: int, steps: int, tiles: config.Tiles) -> Saved:
    """The probabilities, the rows' factors and a record for each program, and the most steps that one takes.

    The factors are each step's `alpha`, and last what makes `acc` the output. A record is the tile's place, and then
    each step's first key.
    """
    return (
        empty(q, (programs, steps, tiles.block_m, tiles.block_n)),
        empty(q, (programs, steps + 1, tiles.block_m), torch.float32),
        empty(q, (programs, _PLACE.value + steps), torch.int32),
        steps,
    )


@triton.jit
def _record_of(saved: tl.tuple, tile: tl.tensor) -> tl.tensor:
    return saved[2] + tile * (_PLACE + saved[3])


@triton.jit
def _factors_of(saved: tl.tuple, tile: tl.tensor, step: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    return saved[1] + (tile * (saved[3] + 1) + step) * BLOCK_M + tl.arange(0, BLOCK_M)


@triton.jit
def save_step(saved: tl.tuple, step: tl.tensor, start_n: tl.tensor, p: tl.tensor, alpha: tl.tensor) -> None:
    BLOCK_M: tl.constexpr = p.shape[0]
    BLOCK_N: tl.constexpr = p.shape[1]
    # Only a damaged summary has more steps.
    tile, step = tl.program_id(0), tl.minimum(step, saved[3] - 1)
    within = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(saved[0] + (tile * saved[3] + step) * (BLOCK_M * BLOCK_N) + within, p)
    tl.store(_factors_of(saved, tile, step, BLOCK_M), alpha)
    tl.store(_record_of(saved, tile) + _PLACE + step, start_n)


@triton.jit
def save_place(saved: tl.tuple, place: tl.tuple) -> None:
    for INDEX in tl.static_range(_PLACE):
        tl.store(_record_of(saved, tl.program_id(0)) + INDEX, place[INDEX])


@triton.jit
def save_factor(saved: tl.tuple, factor: tl.tensor) -> None:
    tl.store(_factors_of(saved, tl.program_id(0), saved[3], factor.shape[0]), factor)


@triton.jit
def _saved_pv(
    out: tl.tuple,
    saved: tl.tuple,
    probs: tl.tuple,
    v: tl.tuple,
    FIRST_D: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    SPLIT_D: tl.constexpr = (VALUE_SIZE - FIRST_D + BLOCK_D - 1) // BLOCK_D
    tile, start_d = tl.program_id(0) // SPLIT_D, FIRST_D + tl.program_id(0) % SPLIT_D * BLOCK_D
    record = _record_of(saved, tile)
    place: tl.tuple = ()
    for INDEX in tl.static_range(_PLACE):
        place += (tl.load(record + INDEX),)
    q_origin, head, start_m, q_len, k_origin, kv_head, k_len, count = place
    count = tl.minimum(count, saved[3])

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    start_n, alpha = tl.load(record + _PLACE, count > 0, 0), tl.full((BLOCK_M,), 1.0, tl.float32)
    for step in range(count):
        p = load_tile(probs, tile, step, 0, 0, BLOCK_M, BLOCK_N, BLOCK_M, BLOCK_N)
        values = load_rows(v, k_origin, kv_head, start_n, k_len, VALUE_SIZE, BLOCK_N, BLOCK_D, start_d)
        # Looked up a step ahead, so that the matmuls hide the loads.
        start_n = tl.load(record + _PLACE + step + 1, step + 1 < count, 0)
        next_alpha = tl.load(_factors_of(saved, tile, step + 1, BLOCK_M), step + 1 < count, 1.0)
        acc = dot(p, values, PRECISION, acc * alpha[:, None])
        alpha = next_alpha
    factor = tl.load(_factors_of(saved, tile, saved[3], BLOCK_M))
    store_tile(out, q_origin, head, start_m, q_len, VALUE_SIZE, acc * factor[:, None], start_d)


def finish_later_splits(out: Tensor, call: Call, saved: Saved, count: int, first: config.Tiles, v: Tensor) -> None:
    """`first` are the tiles of the launch that saved the probabilities."""
    tiles, tma = config.later_split_tiles(first), call.reads_by_tma(v)
    launch(
        _saved_pv,
        count * ceil_div(v.shape[3] - first.block_d[1], tiles.block_d[1]),
        v.device,
        out=call.target(out),
        saved=saved,
        probs=tile_source(saved[0], tiles.block_m, tiles.block_n, tma),
        v=call.source(v, tiles.block_n, tiles.block_d[1], tma),
        FIRST_D=first.block_d[1],
        VALUE_SIZE=v.shape[3],
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_D=tiles.block_d[1],
        PRECISION=call.arguments["PRECISION"],
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
