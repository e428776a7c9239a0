"""The producer: the warp that takes work tiles, finds their blocks and loads them. Forward and backward share it.

An atomic counter deals the tiles, since their lengths differ and a mask's are known only on the device. Which program
takes a tile has no bearing on its result. Mask blocks come before full blocks, so a consumer needs only the counts.
If each program has one tile, the counter is not read, and need not be reset.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.tools.ragged_tma import to_ragged_indices

from opweld.custom_ops.attention.flash.block_list import SUMMARY_BLOCK, block_start, find_blocks
from opweld.custom_ops.attention.flash.preprocess import state_offset
from opweld.custom_ops.attention.flash.tile_scheduler import schedule_tile
from opweld.custom_ops.attention.flash.varlen import count_tiles, padded_start, seqlen_info
from opweld.custom_ops.common.hopper.pipeline import (
    Pipeline,
    consumer_wait,
    matrix_shape,
    producer_acquire,
    read_metadata,
    write_metadata,
)
from opweld.custom_ops.common.hopper.wgmma import WGMMA_M
from opweld.custom_ops.runtime.gluon_internals import load_by_tma

# The consumers' rows are a block of a mask's summary, and of the row state.
NUM_CONSUMERS = gl.constexpr(SUMMARY_BLOCK.value // WGMMA_M.value)
_NO_WORK = gl.constexpr(-1)


class WorkTile(NamedTuple):
    """The metadata of a stage of the pipeline of own blocks."""

    num_blocks: tl.tensor
    """Of the streamed blocks that follow; negative when no work is left."""
    num_mask_blocks: tl.tensor
    batch: tl.tensor
    sequence: tl.tensor
    """Within a varlen batch. In a dense one, the same as `batch`."""
    head: tl.tensor
    """The first of the tile's query heads."""
    own_start: tl.tensor
    q_origin: tl.tensor
    k_origin: tl.tensor
    q_len: tl.tensor
    k_len: tl.tensor
    min_diag: tl.tensor
    max_diag: tl.tensor


WORK_WORDS = gl.constexpr(len(WorkTile._fields))
# The metadata of a stage of the first streamed pipeline: the block's first position, and its query head.
START, HEAD, BLOCK_WORDS = map(gl.constexpr, range(3))


@triton.jit
def reset_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)


@gluon.jit
def read_work(own: Pipeline, stage: tl.tensor) -> WorkTile:
    """Read where it is needed, it takes no registers in between. The compiler drops the fields that go unused."""
    metadata: tl.tuple = ()
    for INDEX in gl.static_range(WORK_WORDS):
        metadata += (read_metadata(own, stage, INDEX),)
    return WorkTile(*metadata)


@gluon.jit
def wait_for_work(own: Pipeline, tile_iter: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile's numbers of blocks and of mask blocks."""
    stage = consumer_wait(own, tile_iter)
    return read_metadata(own, stage, 0), read_metadata(own, stage, 1)


@gluon.jit
def own_index(stage: tl.tensor, CONSUMER: tl.constexpr) -> tl.tensor:
    """Of a consumer's buffer."""
    return stage * NUM_CONSUMERS + CONSUMER


@gluon.jit
def extent_of(work: WorkTile) -> tuple[tl.tensor, ...]:
    return work.q_len, work.k_len, work.min_diag, work.max_diag


@gluon.jit
def locate_tile(
    tile_idx: tl.tensor,
    total_tiles: tl.tensor,
    heads: tl.tensor,
    first_split: tl.tensor,
    heads_per_split: tl.tensor,
    l2_swizzle: tl.tensor,
    bounds: tl.tensor,
    segments: tl.tensor,
    whole: tl.tuple,
    OWN_BLOCK: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The fields of a WorkTile that follow its counts, with the last four as one extent."""
    num_tiles = count_tiles(whole[1] if OWNS_KEYS else whole[0], segments, OWN_BLOCK)
    flat_split, rank = schedule_tile(tile_idx, total_tiles, num_tiles, l2_swizzle)
    flat_split += first_split
    batch, first_head = flat_split * heads_per_split // heads, flat_split * heads_per_split % heads
    own_start = (rank if OWNS_KEYS else num_tiles - 1 - rank) * OWN_BLOCK
    sequence, q_origin, k_origin, extent = batch, batch, batch, whole
    if bounds is not None:
        sequence, own_start, q_origin, k_origin, extent = seqlen_info(
            bounds, segments, own_start, whole, OWN_BLOCK, OWNS_KEYS, BOTTOM_RIGHT
        )
    return batch, sequence, first_head, own_start, q_origin, k_origin, extent


@gluon.jit
def produce(
    own: Pipeline,
    firsts: Pipeline,
    seconds: Pipeline,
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
    total_tiles: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    first_split: tl.tensor,
    heads_per_split: tl.tensor,
    l2_swizzle: tl.tensor,
    BOTTOM_RIGHT: tl.constexpr,
    LAGS: tl.constexpr,
) -> None:
    """The first operands are q and k, which give the scores. The second are v and the output's gradient.

    A tile owns keys if it is given the `state` of the queries' rows, and then sums over `heads_per_split` query heads.
    `whole` is the extent of the tensors. With LAGS a second operand is loaded one step late, which is when forward
    multiplies it.
    """
    OWNS_KEYS: gl.constexpr = state is not None
    OWN_BLOCK: gl.constexpr = NUM_CONSUMERS * WGMMA_M
    BLOCK: gl.constexpr = matrix_shape(firsts.buffers.shape)[0]
    tile_idx, tile_iter, block_iter = gl.program_id(0), 0, 0
    while tile_idx < total_tiles:
        batch, sequence, first_head, own_start, q_origin, k_origin, extent = locate_tile(
            tile_idx, total_tiles, heads, first_split, heads_per_split, l2_swizzle, bounds, segments, whole, OWN_BLOCK,
            OWNS_KEYS, BOTTOM_RIGHT,
        )  # fmt: skip
        if own_start < (extent[1] if OWNS_KEYS else extent[0]):
            num_full_blocks, num_mask_blocks = 0, 0
            for head in range(first_head, first_head + heads_per_split):
                counted = find_blocks(summary, batch, head, own_start, extent, OWN_BLOCK, BLOCK, OWNS_KEYS)
                num_full_blocks += gl.maximum(counted[0], 0)
                num_mask_blocks += counted[1]
            stage = producer_acquire(own, tile_iter)
            counts = (num_full_blocks + num_mask_blocks, num_mask_blocks)
            work = WorkTile(*counts, batch, sequence, first_head, own_start, q_origin, k_origin, *extent)
            write_metadata(own, stage, work)
            keys = (k_origin, first_head // num_queries_per_kv, extent[1])
            own_place = keys if OWNS_KEYS else (q_origin, first_head, extent[0])
            _load_own(own, stage, own_first, own_second, own_place, own_start)
            tile_iter += 1

            begun, previous = block_iter, 0
            for FULL in gl.static_range(2):
                for head in range(first_head, first_head + heads_per_split):
                    place = (q_origin, head, extent[0]) if OWNS_KEYS else keys
                    lse, delta = state_offset(batch * heads + head, whole[0], segments)
                    if bounds is not None:
                        skipped = padded_start(q_origin, sequence + 1, SUMMARY_BLOCK)
                        lse, delta = lse + skipped, delta + skipped
                    blocks = find_blocks(summary, batch, head, own_start, extent, OWN_BLOCK, BLOCK, OWNS_KEYS)
                    for step in range(blocks[1 - FULL]):
                        start = block_start(blocks, step, BLOCK, 1 - FULL)
                        stage = producer_acquire(firsts, block_iter)
                        write_metadata(firsts, stage, (start, head))
                        _load_streamed(firsts, stage, streamed_first, place, start, state, lse)
                        if not LAGS:
                            second_stage = producer_acquire(seconds, block_iter)
                            _load_streamed(seconds, second_stage, streamed_second, place, start, state, delta)
                        elif block_iter > begun:
                            late_stage = producer_acquire(seconds, block_iter - 1)
                            _load_streamed(seconds, late_stage, streamed_second, keys, previous)
                        previous = start
                        block_iter += 1
            if LAGS and block_iter > begun:
                _load_streamed(seconds, producer_acquire(seconds, block_iter - 1), streamed_second, keys, previous)
        tile_idx = gl.num_programs(0)
        if tile_idx < total_tiles:
            tile_idx += gl.atomic_add(counter, 1, sem="relaxed")
    stage = producer_acquire(own, tile_iter)
    write_metadata(own, stage, (_NO_WORK, 0))
    mbarrier.arrive(own.full.index(stage))


@gluon.jit
def _load_own(
    own: Pipeline,
    stage: tl.tensor,
    source: tl.tensor_descriptor,
    companion: tl.tensor_descriptor,
    place: tl.tuple,
    own_start: tl.tensor,
) -> None:
    BYTES: gl.constexpr = source.block_type.nbytes + (0 if companion is None else companion.block_type.nbytes)
    full = own.full.index(stage)
    mbarrier.expect(full, NUM_CONSUMERS * BYTES)
    for CONSUMER in gl.static_range(NUM_CONSUMERS):
        start, index = own_start + CONSUMER * WGMMA_M, own_index(stage, CONSUMER)
        load_rows(source, place, start, full, own.buffers.index(index))
        if companion is not None:
            load_rows(companion, place, start, full, own.companions.index(index))


@gluon.jit
def _load_streamed(
    pipeline: Pipeline,
    stage: tl.tensor,
    source: tl.tensor_descriptor,
    place: tl.tuple,
    start: tl.tensor,
    state: tl.tensor_descriptor = None,
    offset: tl.tensor = None,
) -> None:
    full = pipeline.full.index(stage)
    mbarrier.expect(full, source.block_type.nbytes + (0 if state is None else state.block_type.nbytes))
    load_rows(source, place, start, full, pipeline.buffers.index(stage))
    if state is not None:
        load_by_tma(state, [(offset + start).to(gl.int32)], full, pipeline.companions.index(stage))


@gluon.jit
def load_rows(
    source: tl.tensor_descriptor,
    place: tl.tuple,
    start: tl.tensor,
    full: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """As `ragged.load_rows`."""
    origin, head, length = place
    if len(source.block_shape) == 5:
        wrap, end, row = to_ragged_indices(origin, length, start)
        load_by_tma(source, [wrap, end, head, row, 0], full, target)
    else:
        load_by_tma(source, [origin, head, start, 0], full, target)
