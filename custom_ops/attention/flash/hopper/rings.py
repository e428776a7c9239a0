"""Rings of slots in shared memory, through which the loader hands tiles to the warpgroups.

Each side counts the slots that it has passed. The count gives the slot, and the parity of the lap, which is how a
barrier's phases are told apart. A wait for the phase before the first passes at once.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.runtime.gluon_internals import barrier

_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor
    companions: gl.shared_memory_descriptor
    """What travels with each tile. Where nothing does, the tiles again: a warpgroup cannot be handed a local None."""
    notes: gl.shared_memory_descriptor
    """Numbers that say what a slot holds."""
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.jit
def allocate_ring(
    source: tl.tensor_descriptor,
    companion: tl.tensor_descriptor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
    NOTES: tl.constexpr,
    READERS: tl.constexpr,
) -> Ring:
    """Each slot holds TILES of the descriptor's tiles and NOTES numbers, and is free once all READERS have left it."""
    tiles = _allocate_tiles(source, SLOTS * TILES)
    companions = tiles if companion is None else _allocate_tiles(companion, SLOTS * TILES)
    notes = gl.allocate_shared_memory(gl.int32, [SLOTS * NOTES, 1], _WORDS)
    return Ring(tiles, companions, notes, _allocate_barriers(SLOTS, 1), _allocate_barriers(SLOTS, READERS))


@gluon.jit
def _allocate_tiles(source: tl.tensor_descriptor, COUNT: tl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, _stacked(COUNT, source.block_shape), source.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: tuple[int, ...]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _allocate_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for INDEX in gl.static_range(COUNT):
        mbarrier.init(barriers.index(INDEX), count=ARRIVALS)
    return barriers


@gluon.jit
def retire(ring: Ring) -> None:
    """A multiprocessor caches its barriers, and writes them back when another process takes over the GPU.

    That would spoil whatever else had been given their memory. This last use also keeps the compiler from giving it.
    """
    SLOTS: gl.constexpr = ring.filled.shape[0]
    for SLOT in gl.static_range(SLOTS):
        mbarrier.invalidate(ring.filled.index(SLOT))
        mbarrier.invalidate(ring.freed.index(SLOT))


@gluon.jit
def slot_of(ring: Ring, passed: tl.tensor) -> tl.tensor:
    return (gl.cast(passed, gl.uint32) % ring.filled.shape[0]).to(gl.int32)


@gluon.jit
def _parity(ring: Ring, passed: tl.tensor) -> tl.tensor:
    return (gl.cast(passed, gl.uint32) // ring.filled.shape[0]).to(gl.int32) & 1


@gluon.jit
def await_free(ring: Ring, passed: tl.tensor) -> tl.tensor:
    slot = slot_of(ring, passed)
    mbarrier.wait(ring.freed.index(slot), _parity(ring, passed) ^ 1)
    return slot


@gluon.jit
def await_filled(ring: Ring, passed: tl.tensor) -> tl.tensor:
    slot = slot_of(ring, passed)
    mbarrier.wait(ring.filled.index(slot), _parity(ring, passed))
    return slot


@gluon.jit
def keep_order(ring: Ring, passed: tl.tensor) -> None:
    """Stops the assembler from moving a wait for products ahead of the arithmetic that is to overlap them.

    It moves nothing across a loop, and a wait is one. This one passes at once, being for a slot that the caller holds.
    """
    await_filled(ring, passed)


@gluon.jit
def leave(ring: Ring, passed: tl.tensor) -> None:
    """One thread speaks for its warpgroup, so all four warps must have finished reading."""
    barrier()
    mbarrier.arrive(ring.freed.index(slot_of(ring, passed)))


@gluon.jit
def write_notes(ring: Ring, slot: tl.tensor, values: tl.tuple) -> None:
    """They are published by the arrival at the slot's `filled` that follows."""
    for INDEX in gl.static_range(len(values)):
        _note(ring, slot, INDEX).store(gl.full([1], values[INDEX], gl.int32, _one_word(gl.num_warps())))
    barrier()


@gluon.jit
def read_note(ring: Ring, slot: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return gl.max(_note(ring, slot, INDEX).load(_one_word(gl.num_warps())), 0)


@gluon.jit
def _note(ring: Ring, slot: tl.tensor, INDEX: tl.constexpr) -> gl.shared_memory_descriptor:
    return ring.notes.index(slot * (ring.notes.shape[0] // ring.filled.shape[0]) + INDEX)


@gluon.constexpr_function
def _one_word(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.constexpr_function
def matrix_shape(shape: tuple[int, ...]) -> list[int]:
    return list(shape)[-2:]


@gluon.jit
def matrix_at(tiles: gl.shared_memory_descriptor, index: tl.tensor) -> gl.shared_memory_descriptor:
    """A tile without its descriptor's outer dimensions, which have size 1."""
    return tiles.index(index).reshape(matrix_shape(tiles.shape))
