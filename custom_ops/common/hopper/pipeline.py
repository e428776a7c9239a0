"""Pipelines of stages in shared memory, through which the producer hands operands to the consumers.

Each side counts the stages that it has passed. The count gives the stage, and the phase of its barriers, which flips
with each lap. A wait for the phase before the first passes at once.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.runtime.gluon_internals import barrier

_WORD_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipeline(NamedTuple):
    buffers: gl.shared_memory_descriptor
    companions: gl.shared_memory_descriptor
    """What travels with each buffer. Where nothing does, the buffers again: a consumer cannot be given a local None."""
    metadata: gl.shared_memory_descriptor
    """Numbers that say what a stage holds, or the buffers again."""
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate_pipeline(
    source: tl.tensor_descriptor,
    companion: tl.tensor_descriptor,
    STAGES: tl.constexpr,
    BUFFERS: tl.constexpr,
    WORDS: tl.constexpr,
    CONSUMERS: tl.constexpr,
) -> Pipeline:
    """A stage has BUFFERS of the descriptor's blocks and WORDS of metadata. It is empty once CONSUMERS release it."""
    buffers = allocate_buffers(source, STAGES * BUFFERS)
    companions = buffers if companion is None else allocate_buffers(companion, STAGES * BUFFERS)
    metadata = allocate_metadata(STAGES * WORDS)
    return Pipeline(buffers, companions, metadata, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, CONSUMERS))


@gluon.jit
def allocate_buffers(source: tl.tensor_descriptor, COUNT: tl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, _stacked(COUNT, source.block_shape), source.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: tuple[int, ...]) -> list[int]:
    return [count, *shape]


@gluon.jit
def allocate_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for INDEX in gl.static_range(COUNT):
        mbarrier.init(barriers.index(INDEX), count=ARRIVALS)
    return barriers


@gluon.jit
def invalidate_barriers(pipeline: Pipeline) -> None:
    """An SM caches its barriers, and writes them back when another process takes over the GPU.

    That would spoil whatever else had been given their memory. This last use also keeps the compiler from giving it.
    """
    STAGES: gl.constexpr = pipeline.full.shape[0]
    for STAGE in gl.static_range(STAGES):
        mbarrier.invalidate(pipeline.full.index(STAGE))
        mbarrier.invalidate(pipeline.empty.index(STAGE))


@gluon.jit
def stage_of(pipeline: Pipeline, count: tl.tensor) -> tl.tensor:
    return (gl.cast(count, gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(pipeline: Pipeline, count: tl.tensor) -> tl.tensor:
    return (gl.cast(count, gl.uint32) // pipeline.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def producer_acquire(pipeline: Pipeline, count: tl.tensor) -> tl.tensor:
    stage = stage_of(pipeline, count)
    mbarrier.wait(pipeline.empty.index(stage), _phase(pipeline, count) ^ 1)
    return stage


@gluon.jit
def producer_commit(pipeline: Pipeline, count: tl.tensor) -> None:
    """For a stage that a warpgroup has stored to. TMA signals its own."""
    barrier()
    mbarrier.arrive(pipeline.full.index(stage_of(pipeline, count)))


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: tl.tensor, pred: tl.tensor = True) -> tl.tensor:
    stage = stage_of(pipeline, count)
    mbarrier.wait(pipeline.full.index(stage), _phase(pipeline, count), pred=pred)
    return stage


@gluon.jit
def keep_order(pipeline: Pipeline, count: tl.tensor) -> None:
    """Stops the assembler from moving a wait for wgmma ahead of the arithmetic that is to overlap them.

    It moves nothing across a loop, and a wait is one. This one passes at once, being for a stage that the caller holds.
    """
    consumer_wait(pipeline, count)


@gluon.jit
def consumer_release(pipeline: Pipeline, count: tl.tensor, pred: tl.tensor = True) -> None:
    """One thread speaks for its warpgroup, so all four warps must have finished reading."""
    barrier()
    mbarrier.arrive(pipeline.empty.index(stage_of(pipeline, count)), pred=pred)


@gluon.jit
def write_metadata(pipeline: Pipeline, stage: tl.tensor, values: tl.tuple) -> None:
    """It is published by the arrival at the stage's `full` barrier that follows."""
    for INDEX in gl.static_range(len(values)):
        _word(pipeline, stage, INDEX).store(gl.full([1], values[INDEX], gl.int32, _one_word(gl.num_warps())))
    barrier()


@gluon.jit
def read_metadata(pipeline: Pipeline, stage: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return gl.max(_word(pipeline, stage, INDEX).load(_one_word(gl.num_warps())), 0)


@gluon.jit
def _word(pipeline: Pipeline, stage: tl.tensor, INDEX: tl.constexpr) -> gl.shared_memory_descriptor:
    return pipeline.metadata.index(stage * (pipeline.metadata.shape[0] // pipeline.full.shape[0]) + INDEX)


@gluon.constexpr_function
def _one_word(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.constexpr_function
def matrix_shape(shape: tuple[int, ...]) -> list[int]:
    return list(shape)[-2:]


@gluon.jit
def matrix_at(buffers: gl.shared_memory_descriptor, index: tl.tensor) -> gl.shared_memory_descriptor:
    """A buffer without its descriptor's outer dimensions, which have size 1."""
    return buffers.index(index).reshape(matrix_shape(buffers.shape))


@gluon.jit
def allocate_metadata(WORDS: tl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [WORDS, 1], _WORD_LAYOUT)
