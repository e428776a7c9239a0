"""A program's warps: who does what, with how many registers."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from opweld.custom_ops.attention.flash.hopper.producer import BLOCK_WORDS, NUM_CONSUMERS, WORK_WORDS, produce
from opweld.custom_ops.common.hopper.pipeline import Pipeline, allocate_pipeline, invalidate_barriers


@gluon.jit
def specialize_warps(consume: tl.constexpr, consumer_args: tl.tuple, producer_args: tl.tuple) -> None:
    """Runs `consume(*consumer_args, CONSUMER)` in two warpgroups, and `produce(*producer_args)` in one more warp.

    That warp's group gives up its registers. Of the 512 in a lane, the first warpgroup gets what the others leave.
    """
    gl.warp_specialize(
        [(_run, (consume, consumer_args, 0)), (_run, (consume, consumer_args, 1)), (produce, producer_args)],
        [4, 1],
        [232, 40],
    )
    for INDEX in gl.static_range(3):
        invalidate_barriers(producer_args[INDEX])


@gluon.jit
def allocate_pipelines(
    own: tl.tuple, streamed: tl.tuple, state: tl.tensor_descriptor, STAGES: tl.constexpr
) -> tuple[Pipeline, ...]:
    """For the own operands, and for each of the two streamed ones."""
    return (
        allocate_pipeline(own[0], own[1], STAGES[0], NUM_CONSUMERS, WORK_WORDS, NUM_CONSUMERS),
        allocate_pipeline(streamed[0], state, STAGES[1], 1, BLOCK_WORDS, NUM_CONSUMERS),
        allocate_pipeline(streamed[1], state, STAGES[2], 1, 1, NUM_CONSUMERS),
    )


@gluon.jit
def _run(function: tl.constexpr, args: tl.tuple, CONSUMER: tl.constexpr) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    function(*args, CONSUMER)
