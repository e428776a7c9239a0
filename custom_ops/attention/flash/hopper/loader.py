"""The warp that takes jobs, walks their lines and loads their tiles. Forward and backward share it.

Jobs are dealt by a counter, since their lengths differ and a mask's are known only on the device. Which program takes a
job has no bearing on its result. A job's edge tiles come before its full ones, so a warpgroup needs only the counts.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.tools.ragged_tma import to_ragged_indices

from opweld.custom_ops.attention.flash.hopper.rings import (
    Ring,
    await_filled,
    await_free,
    matrix_shape,
    read_note,
    write_notes,
)
from opweld.custom_ops.attention.flash.packing import count_tiles, enter_sequence, padded_start
from opweld.custom_ops.attention.flash.row_state import state_offset
from opweld.custom_ops.attention.flash.tile_walk import SUMMARY_BLOCK, find_line, locate_job, tile_start
from opweld.custom_ops.runtime.gluon_internals import load_by_tma

ROWS = gl.constexpr(64)
"""Of a warpgroup."""
# Their rows are a block of a mask's summary, and of the row state.
GROUPS = gl.constexpr(SUMMARY_BLOCK.value // ROWS.value)
_NO_JOB = gl.constexpr(-1)


class Job(NamedTuple):
    """The notes of a slot of the ring of own tiles."""

    count: tl.tensor
    """Of the tiles that follow; negative when no job is left."""
    edges: tl.tensor
    batch: tl.tensor
    sequence: tl.tensor
    """Within a packed batch. In a dense one, the same as `batch`."""
    head: tl.tensor
    """The first of the job's query heads."""
    first: tl.tensor
    q_origin: tl.tensor
    k_origin: tl.tensor
    q_len: tl.tensor
    k_len: tl.tensor
    lowest: tl.tensor
    highest: tl.tensor


JOB_NOTES = gl.constexpr(len(Job._fields))
# The notes of a slot of the first ring of streamed tiles: the tile's first position, and its query head.
START, HEAD, TILE_NOTES = map(gl.constexpr, range(3))


@triton.jit
def reset_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)


@gluon.jit
def read_job(own: Ring, slot: tl.tensor) -> Job:
    """Read where it is needed, it takes no registers in between. The compiler drops the fields that go unused."""
    notes: tl.tuple = ()
    for INDEX in gl.static_range(JOB_NOTES):
        notes += (read_note(own, slot, INDEX),)
    return Job(*notes)


@gluon.jit
def await_job(own: Ring, taken: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The job's counts of tiles and of edge tiles."""
    slot = await_filled(own, taken)
    return read_note(own, slot, 0), read_note(own, slot, 1)


@gluon.jit
def own_index(slot: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Of a warpgroup's tile."""
    return slot * GROUPS + GROUP


@gluon.jit
def extent_of(job: Job) -> tuple[tl.tensor, ...]:
    return job.q_len, job.k_len, job.lowest, job.highest


@gluon.jit
def load_jobs(
    own: Ring,
    firsts: Ring,
    seconds: Ring,
    own_first: tl.tensor_descriptor,
    own_second: tl.tensor_descriptor,
    streamed_first: tl.tensor_descriptor,
    streamed_second: tl.tensor_descriptor,
    state: tl.tensor_descriptor,
    counter: tl.tensor,
    summary: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    whole: tl.tuple,
    jobs: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    share: tl.tensor,
    section: tl.tensor,
    BOTTOM_RIGHT: tl.constexpr,
    LAGS: tl.constexpr,
) -> None:
    """The first operands are q and k, whose products are the scores. The second are v and the output's gradient.

    A job owns keys if it is given the `state` of the queries' rows, and then sums over `share` query heads. `whole` is
    the extent of the tensors. With LAGS a second operand is loaded one step late, which is when forward multiplies it.
    """
    OWNS_KEYS: gl.constexpr = state is not None
    OWN: gl.constexpr = GROUPS * ROWS
    TILE: gl.constexpr = matrix_shape(firsts.tiles.shape)[0]
    tiles = count_tiles(whole[1] if OWNS_KEYS else whole[0], segments, OWN)
    number, taken, passed = gl.program_id(0), 0, 0
    while number < jobs:
        flat_share, rank = locate_job(number, jobs, tiles, section)
        batch, first_head = flat_share * share // heads, flat_share * share % heads
        first = (rank if OWNS_KEYS else tiles - 1 - rank) * OWN
        sequence, q_origin, k_origin, extent = batch, batch, batch, whole
        if bounds is not None:
            sequence, first, q_origin, k_origin, extent = enter_sequence(
                bounds, segments, first, whole, OWN, OWNS_KEYS, BOTTOM_RIGHT
            )
        if first < (extent[1] if OWNS_KEYS else extent[0]):
            fulls, edges = 0, 0
            for head in range(first_head, first_head + share):
                counted = find_line(summary, batch, head, first, extent, OWN, TILE, OWNS_KEYS)
                fulls, edges = fulls + gl.maximum(counted[0], 0), edges + counted[1]
            slot = await_free(own, taken)
            write_notes(
                own, slot, Job(fulls + edges, edges, batch, sequence, first_head, first, q_origin, k_origin, *extent)
            )
            keys = (k_origin, first_head // group, extent[1])
            _load_own(own, slot, own_first, own_second, keys if OWNS_KEYS else (q_origin, first_head, extent[0]), first)
            taken += 1

            begun, previous = passed, 0
            for FULL in gl.static_range(2):
                for head in range(first_head, first_head + share):
                    place = (q_origin, head, extent[0]) if OWNS_KEYS else keys
                    lse, mean = state_offset(batch * heads + head, whole[0], segments)
                    if bounds is not None:
                        skipped = padded_start(q_origin, sequence + 1, SUMMARY_BLOCK)
                        lse, mean = lse + skipped, mean + skipped
                    line = find_line(summary, batch, head, first, extent, OWN, TILE, OWNS_KEYS)
                    for step in range(line[1 - FULL]):
                        start = tile_start(line, step, TILE, 1 - FULL)
                        slot = await_free(firsts, passed)
                        write_notes(firsts, slot, (start, head))
                        _load_streamed(firsts, slot, streamed_first, place, start, state, lse)
                        if not LAGS:
                            _load_streamed(
                                seconds, await_free(seconds, passed), streamed_second, place, start, state, mean
                            )
                        elif passed > begun:
                            _load_streamed(seconds, await_free(seconds, passed - 1), streamed_second, keys, previous)
                        previous = start
                        passed += 1
            if LAGS and passed > begun:
                _load_streamed(seconds, await_free(seconds, passed - 1), streamed_second, keys, previous)
        number = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    slot = await_free(own, taken)
    write_notes(own, slot, (_NO_JOB, 0))
    mbarrier.arrive(own.filled.index(slot))


@gluon.jit
def _load_own(
    own: Ring,
    slot: tl.tensor,
    source: tl.tensor_descriptor,
    companion: tl.tensor_descriptor,
    place: tl.tuple,
    first: tl.tensor,
) -> None:
    BYTES: gl.constexpr = source.block_type.nbytes + (0 if companion is None else companion.block_type.nbytes)
    filled = own.filled.index(slot)
    mbarrier.expect(filled, GROUPS * BYTES)
    for GROUP in gl.static_range(GROUPS):
        _load_rows(source, place, first + GROUP * ROWS, filled, own.tiles.index(own_index(slot, GROUP)))
        if companion is not None:
            _load_rows(companion, place, first + GROUP * ROWS, filled, own.companions.index(own_index(slot, GROUP)))


@gluon.jit
def _load_streamed(
    ring: Ring,
    slot: tl.tensor,
    source: tl.tensor_descriptor,
    place: tl.tuple,
    start: tl.tensor,
    state: tl.tensor_descriptor = None,
    offset: tl.tensor = None,
) -> None:
    filled = ring.filled.index(slot)
    mbarrier.expect(filled, source.block_type.nbytes + (0 if state is None else state.block_type.nbytes))
    _load_rows(source, place, start, filled, ring.tiles.index(slot))
    if state is not None:
        load_by_tma(state, [(offset + start).to(gl.int32)], filled, ring.companions.index(slot))


@gluon.jit
def _load_rows(
    source: tl.tensor_descriptor,
    place: tl.tuple,
    first: tl.tensor,
    filled: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """As `ragged.load_rows`."""
    origin, head, length = place
    if len(source.block_shape) == 5:
        wrap, end, row = to_ragged_indices(origin, length, first)
        load_by_tma(source, [wrap, end, head, row, 0], filled, target)
    else:
        load_by_tma(source, [origin, head, first, 0], filled, target)
