"""A program's warps: who does what, with how many registers."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from opweld.custom_ops.attention.flash.dropout import find_words, is_kept, load_words
from opweld.custom_ops.attention.flash.hopper.loader import Job, load_jobs
from opweld.custom_ops.attention.flash.hopper.rings import retire


class Scoring(NamedTuple):
    """The kernel's arguments that the warpgroups need for each score. Triton 3.6 would spoil a tuple among them."""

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
def divide_warps(multiply: tl.constexpr, work: tl.tuple, loading: tl.tuple) -> None:
    """Runs `multiply(*work, group)` in two warpgroups, and `load_jobs(*loading)` in one more warp.

    That warp's group gives up its registers. Of the 512 in a lane, the first warpgroup gets what the others leave.
    """
    gl.warp_specialize(
        [(_run, (multiply, work, 0)), (_run, (multiply, work, 1)), (load_jobs, loading)], [4, 1], [232, 40]
    )
    for RING in gl.static_range(3):
        retire(loading[RING])


@gluon.jit
def _run(function: tl.constexpr, work: tl.tuple, GROUP: tl.constexpr) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    function(*work, GROUP)


@gluon.jit
def kept_in(
    scoring: Scoring, job: Job, head: tl.tensor, own: tl.tensor, streamed: tl.tensor, OWNS_KEYS: tl.constexpr
) -> tl.tensor:
    """Which weights dropout keeps, given the positions of a tile's rows and columns."""
    totals, origins = (scoring.q_total, scoring.k_total), (job.q_origin, job.k_origin)
    query_noise, key_noise = find_words(
        scoring.noise, job.batch * scoring.heads + head, totals, origins, scoring.bounds
    )
    own_words = load_words(key_noise if OWNS_KEYS else query_noise, own, job.k_len if OWNS_KEYS else job.q_len)
    words = load_words(query_noise if OWNS_KEYS else key_noise, streamed, job.q_len if OWNS_KEYS else job.k_len)
    return is_kept(own_words, words, scoring.drop_below)
