"""The softmax of a work tile's rows, on the accumulators of its warps."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from opweld.custom_ops.attention.flash.block_list import load_shifts
from opweld.custom_ops.attention.flash.dropout import find_words
from opweld.custom_ops.attention.flash.forward import finalize_rows, softmax_step
from opweld.custom_ops.attention.flash.hopper.producer import WorkTile, extent_of
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.common.dropout import is_kept, load_words
from opweld.custom_ops.common.hopper.wgmma import positions_in, scale_rows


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
def block_softmax(
    qk: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    work: WorkTile,
    start_m: tl.tensor,
    start_n: tl.tensor,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    scoring: Scoring,
    dtype: tl.constexpr,
    is_masked: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """`softmax_step` and dropout. Unless `is_masked` is a constant, both kinds of step are compiled."""
    offs_m, offs_n, extent = start_m + positions_in(qk, 0), start_n + positions_in(qk, 1), extent_of(work)
    alibi = load_alibi(slopes, work.sequence, work.head, start_m, extent, False, scoring.BOTTOM_RIGHT)
    if is_masked:
        IS_SHARED: gl.constexpr = mask is not None and len(mask) <= 2
        p, alpha, row_max, row_sum = softmax_step(
            qk, row_max, row_sum, scoring.score_scale, scoring.cap_scale, alibi,
            (mask[0].load(qk.type.layout),) * len(mask) if IS_SHARED else mask,
            scoring.mask_fill, load_shifts(summary, work.batch, work.head, offs_m, extent)[:, None], work.batch,
            work.head, offs_m[:, None], offs_n[None, :], extent, dtype, True,
        )  # fmt: skip
    else:
        p, alpha, row_max, row_sum = softmax_step(
            qk, row_max, row_sum, scoring.score_scale, scoring.cap_scale, alibi, None, None, None, work.batch,
            work.head, offs_m[:, None], offs_n[None, :], extent, dtype, False,
        )  # fmt: skip
    if scoring.noise is not None:
        p = gl.where(kept_in(scoring, work, work.head, start_m, start_n, p, False), p, 0.0)
    return p, alpha, row_max, row_sum


@gluon.jit
def finish_rows(
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    work: WorkTile,
    start_m: tl.tensor,
    sinks: tl.tensor,
    summary: tl.tuple,
    scoring: Scoring,
) -> tl.tensor:
    """Stores both log-sum-exps, and returns the output."""
    offs_m = start_m + gl.arange(0, acc.shape[0], row_max.type.layout)
    shifts = load_shifts(summary, work.batch, work.head, offs_m, extent_of(work))
    factor, row_lse, row_shifted_lse = finalize_rows(row_max, row_sum, shifts, sinks, work.head, scoring.keep_scale)
    flat_rows = (work.batch * scoring.heads + work.head).to(gl.int64) * scoring.q_total + offs_m
    if scoring.bounds is not None:
        flat_rows += work.q_origin
    gl.store(lse + flat_rows, row_lse, offs_m < work.q_len)
    gl.store(shifted_lse + flat_rows, row_shifted_lse, offs_m < work.q_len)
    return scale_rows(acc, factor)


@gluon.jit
def kept_in(
    scoring: Scoring,
    work: WorkTile,
    head: tl.tensor,
    own: tl.tensor,
    streamed: tl.tensor,
    like: tl.tensor,
    OWNS_KEYS: tl.constexpr,
) -> tl.tensor:
    """Which probabilities dropout keeps, given the positions of a tile's first row and first column."""
    totals, origins = (scoring.q_total, scoring.k_total), (work.q_origin, work.k_origin)
    query_noise, key_noise = find_words(
        scoring.noise, work.batch * scoring.heads + head, totals, origins, scoring.bounds
    )
    own_noise, noise = (key_noise, query_noise) if OWNS_KEYS else (query_noise, key_noise)
    own_len, length = (work.k_len, work.q_len) if OWNS_KEYS else (work.q_len, work.k_len)
    # From the tile's corner, a thread's addresses differ by constants.
    own_words = load_words(own_noise + own, positions_in(like, 0), own_len - own)
    words = load_words(noise + streamed, positions_in(like, 1), length - streamed)
    return is_kept(own_words, words, scoring.drop_below)
