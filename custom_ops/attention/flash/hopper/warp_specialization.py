"""A program's warps: who does what, with how many registers."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from opweld.custom_ops.attention.flash.dropout import find_words, is_kept, load_words
from opweld.custom_ops.attention.flash.hopper.pipeline import Pipeline, allocate_pipeline, invalidate_barriers
from opweld.custom_ops.attention.flash.hopper.producer import BLOCK_WORDS, NUM_CONSUMERS, WORK_WORDS, WorkTile, produce


class Scoring(NamedTuple):
    """The kernel's arguments that the consumers need for each score. Triton 3.6 would spoil a tuple among them."""

    score_scale: tl.tensor
    cap_scale: tl.tensor
    mask_fill: tl.tensor
    noise: tl.tensor
    drop_below: tl.tensor
    keep_scale: tl.tensor
    bounds: tl.tensor
    heads: tl.tensor
    q_total: tl.tensor
    k_total: tl.tensor
    BOTTOM_RIGHT: tl.constexpr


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


@gluon.jit
def kept_in(
    scoring: Scoring, work: WorkTile, head: tl.tensor, own: tl.tensor, streamed: tl.tensor, OWNS_KEYS: tl.constexpr
) -> tl.tensor:
    """Which probabilities dropout keeps, given the positions of a tile's rows and columns."""
    totals, origins = (scoring.q_total, scoring.k_total), (work.q_origin, work.k_origin)
    query_noise, key_noise = find_words(
        scoring.noise, work.batch * scoring.heads + head, totals, origins, scoring.bounds
    )
    own_words = load_words(key_noise if OWNS_KEYS else query_noise, own, work.k_len if OWNS_KEYS else work.q_len)
    words = load_words(query_noise if OWNS_KEYS else key_noise, streamed, work.q_len if OWNS_KEYS else work.k_len)
    return is_kept(own_words, words, scoring.drop_below)
