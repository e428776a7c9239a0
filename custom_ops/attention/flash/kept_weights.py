"""Forward for wide heads, where computing the scores again for each slab of the values would be most of the work.

The program of a job's first slab keeps each step's weights and decay in scratch memory. The other slabs are then plain
products. They take the same steps in the same order as if they had computed the weights.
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

Kept = tuple[Tensor, Tensor, Tensor, int]


def allocate(q: Tensor, programs: int, steps: int, tiles: config.Tiles) -> Kept:
    """The weights, the rows' factors and a record for each program, and the most steps that one takes.

    The factors are each step's decay, and last what makes the sum the output. A record is the job's place, and then
    each step's first key.
    """
    return (
        empty(q, (programs, steps, tiles.queries, tiles.keys)),
        empty(q, (programs, steps + 1, tiles.queries), torch.float32),
        empty(q, (programs, _PLACE.value + steps), torch.int32),
        steps,
    )


@triton.jit
def _record_of(kept: tl.tuple, job: tl.tensor) -> tl.tensor:
    return kept[2] + job * (_PLACE + kept[3])


@triton.jit
def _factors_of(kept: tl.tuple, job: tl.tensor, step: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    return kept[1] + (job * (kept[3] + 1) + step) * QUERIES + tl.arange(0, QUERIES)


@triton.jit
def keep_step(kept: tl.tuple, step: tl.tensor, start: tl.tensor, weights: tl.tensor, decay: tl.tensor) -> None:
    QUERIES: tl.constexpr = weights.shape[0]
    KEYS: tl.constexpr = weights.shape[1]
    # Only a damaged summary has more steps.
    job, step = tl.program_id(0), tl.minimum(step, kept[3] - 1)
    within = tl.arange(0, QUERIES)[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    tl.store(kept[0] + (job * kept[3] + step) * (QUERIES * KEYS) + within, weights)
    tl.store(_factors_of(kept, job, step, QUERIES), decay)
    tl.store(_record_of(kept, job) + _PLACE + step, start)


@triton.jit
def keep_place(kept: tl.tuple, place: tl.tuple) -> None:
    for INDEX in tl.static_range(_PLACE):
        tl.store(_record_of(kept, tl.program_id(0)) + INDEX, place[INDEX])


@triton.jit
def keep_factor(kept: tl.tuple, factor: tl.tensor) -> None:
    tl.store(_factors_of(kept, tl.program_id(0), kept[3], factor.shape[0]), factor)


@triton.jit
def _sum_slab(
    out: tl.tuple,
    kept: tl.tuple,
    weights: tl.tuple,
    v: tl.tuple,
    FIRST_COLUMN: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLAB: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    SLABS: tl.constexpr = (VALUE_SIZE - FIRST_COLUMN + SLAB - 1) // SLAB
    job, column = tl.program_id(0) // SLABS, FIRST_COLUMN + tl.program_id(0) % SLABS * SLAB
    record = _record_of(kept, job)
    place: tl.tuple = ()
    for INDEX in tl.static_range(_PLACE):
        place += (tl.load(record + INDEX),)
    q_origin, head, first, q_len, k_origin, key_head, k_len, count = place
    count = tl.minimum(count, kept[3])

    weighted = tl.zeros((QUERIES, SLAB), tl.float32)
    start, decay = tl.load(record + _PLACE, count > 0, 0), tl.full((QUERIES,), 1.0, tl.float32)
    for step in range(count):
        tile = load_tile(weights, job, step, 0, 0, QUERIES, KEYS, QUERIES, KEYS)
        values = load_rows(v, k_origin, key_head, start, k_len, VALUE_SIZE, KEYS, SLAB, column)
        # Looked up a step ahead, so that the products hide the loads.
        start = tl.load(record + _PLACE + step + 1, step + 1 < count, 0)
        next_decay = tl.load(_factors_of(kept, job, step + 1, QUERIES), step + 1 < count, 1.0)
        weighted = dot(tile, values, PRECISION, weighted * decay[:, None])
        decay = next_decay
    factor = tl.load(_factors_of(kept, job, kept[3], QUERIES))
    store_tile(out, q_origin, head, first, q_len, VALUE_SIZE, weighted * factor[:, None], column)


def sum_other_slabs(out: Tensor, call: Call, kept: Kept, jobs: int, first: config.Tiles, v: Tensor) -> None:
    """`first` are the tiles of the launch that kept the weights."""
    tiles, tma = config.other_slab_tiles(first), call.reads_by_tma(v)
    launch(
        _sum_slab,
        jobs * ceil_div(v.shape[3] - first.slabs[1], tiles.slabs[1]),
        v.device,
        out=call.target(out),
        kept=kept,
        weights=tile_source(kept[0], tiles.queries, tiles.keys, tma),
        v=call.source(v, tiles.keys, tiles.slabs[1], tma),
        FIRST_COLUMN=first.slabs[1],
        VALUE_SIZE=v.shape[3],
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        SLAB=tiles.slabs[1],
        PRECISION=call.arguments["PRECISION"],
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
