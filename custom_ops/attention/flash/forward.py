"""Flash attention forward: one program for each tile of queries, with an online softmax in base 2."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.dropout import find_words, is_kept, load_words
from opweld.custom_ops.attention.flash.kept_weights import keep_factor, keep_place, keep_step
from opweld.custom_ops.attention.flash.packing import count_tiles, enter_sequence
from opweld.custom_ops.attention.flash.scores import add_alibi, apply_mask, load_alibi, squash
from opweld.custom_ops.attention.flash.slabs import own_slab, products_by_slab
from opweld.custom_ops.attention.flash.tile_walk import find_line, load_shifts, locate_job, locate_program, tile_start
from opweld.custom_ops.common.numerics import INFINITY, LN_2, LOG2_E
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import store_tile

RUN_TIME_SIZES = ["segments", "q_len", "k_len", "lowest", "highest", "heads", "group", "section", "drop_below"]
# Shifted against a row masked by a dtype's minimum, a sink would overflow. Any huge value wins just as surely.
LARGEST_SINK = tl.constexpr(1e30)


@triton.jit
def shift_sink(sink: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    return tl.minimum((sink - shifts) * LOG2_E, LARGEST_SINK, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def weigh_products(
    products: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    alibi: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    shifts: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    extent: tl.tuple,
    dtype: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`online_softmax` for a tile of products of q and k."""
    scores = squash(products, cap_scale, dtype)
    if EDGE or alibi is not None:
        scores = add_alibi(scores * score_scale, alibi, rows, columns)
        if EDGE:
            scores, _ = apply_mask(scores, mask, mask_fill, shifts, batch, head, rows, columns, extent)
        weighed = online_softmax(scores, None, top, total)
    else:
        weighed = online_softmax(scores, score_scale, top, total)
    return weighed


@triton.jit
def close_rows(
    top: tl.tensor, total: tl.tensor, shifts: tl.tensor, sinks: tl.tensor, head: tl.tensor, keep_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The factor that makes a weighted sum the output, the natural log-sum-exp, and the shifted one in base 2."""
    unshifted_top = top * LN_2 + shifts
    decay, saw_nothing = 1.0, total == 0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        shifted_sink = shift_sink(sink, shifts)
        unshifted_top = tl.where(shifted_sink > top, sink, unshifted_top)
        new_top = tl.maximum(top, shifted_sink)
        base = tl.where(new_top == -INFINITY, 0.0, new_top)
        decay = tl.exp2(top - base)
        total = total * decay + tl.exp2(shifted_sink - base)
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    if keep_scale is not None:
        decay *= keep_scale
    log_total = tl.log2(total)
    return tl.where(saw_nothing, 0.0, decay / total), unshifted_top + log_total * LN_2, top + log_total


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "first_job", "jobs"])
def attention_forward(
    out: tl.tuple,
    lse: tl.tensor,
    shifted_lse: tl.tensor,
    kept: tl.tuple,
    first_job: tl.tensor,
    jobs: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    summary: tl.tuple,
    sinks: tl.tensor,
    slopes: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    section: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLABS: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    EDGE_STAGES: tl.constexpr,
) -> None:
    """With `kept`, the programs take the jobs from `first_job` on, and sum only the first slab of the values."""
    WIDE: tl.constexpr = HEAD_SIZE > PADDED_HEAD or VALUE_SIZE > PADDED_VALUE
    column = own_slab(SLABS) * PADDED_VALUE
    tiles = count_tiles(q_len, segments, QUERIES)
    if kept is None:
        flat_head, rank = locate_program(tiles, section, SLABS)
    else:
        flat_head, rank = locate_job(first_job + tl.program_id(0), jobs, tiles, section)
    batch, head = flat_head // heads, flat_head % heads
    first = (tiles - 1 - rank) * QUERIES
    q_origin, k_origin, q_total, k_total, extent = batch, batch, q_len, k_len, (q_len, k_len, lowest, highest)
    if bounds is not None:
        batch, first, q_origin, k_origin, extent = enter_sequence(
            bounds, segments, first, extent, QUERIES, False, BOTTOM_RIGHT
        )
        q_len, k_len = extent[0], extent[1]
        if first >= q_len:
            if kept is not None:
                keep_place(kept, (0, 0, 0, 0, 0, 0, 0, 0))
            return
    rows = first + tl.arange(0, QUERIES)
    alibi = None if slopes is None else load_alibi(slopes, batch, head, first, extent, False, BOTTOM_RIGHT)
    line = find_line(summary, batch, head, first, extent, QUERIES, KEYS, False)
    if noise is not None:
        query_noise, key_noise = find_words(noise, flat_head, (q_total, k_total), (q_origin, k_origin), bounds)
        query_words = load_words(query_noise, rows, q_len)

    shifts = load_shifts(summary, batch, head, rows, extent)
    if not WIDE:
        queries = load_rows(q, q_origin, head, first, q_len, HEAD_SIZE, QUERIES, PADDED_HEAD)
    top = tl.full((QUERIES,), -INFINITY, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    weighted = tl.zeros((QUERIES, PADDED_VALUE), tl.float32)

    for EDGE in tl.static_range(2):
        # Each step looks up the next tile, which keeps the plan's latency out of the way of the pipelined loads.
        start = tile_start(line, 0, KEYS, EDGE)
        for step in tl.range(line[EDGE], num_stages=EDGE_STAGES if EDGE else STAGES):
            if WIDE:
                products = products_by_slab(
                    q, (q_origin, head, first, q_len), k, (k_origin, head // group, start, k_len),
                    QUERIES, KEYS, HEAD_SIZE, PADDED_HEAD, PRECISION,
                )  # fmt: skip
            else:
                keys = load_rows(k, k_origin, head // group, start, k_len, HEAD_SIZE, KEYS, PADDED_HEAD)
                products = dot(queries, keys.T, PRECISION)
            weights, decay, top, total = weigh_products(
                products, top, total, score_scale, cap_scale, alibi, mask, mask_fill, shifts[:, None], batch, head,
                rows[:, None], start + tl.arange(0, KEYS)[None, :], extent, out[0].dtype.element_ty, EDGE,
            )  # fmt: skip
            if noise is not None:
                key_words = load_words(key_noise, start + tl.arange(0, KEYS), k_len)
                weights = tl.where(is_kept(query_words, key_words, drop_below), weights, 0.0)
            values = load_rows(v, k_origin, head // group, start, k_len, VALUE_SIZE, KEYS, PADDED_VALUE, column)
            weights = weights.to(values.dtype)
            weighted = dot(weights, values, PRECISION, weighted * decay[:, None])
            if kept is not None:
                keep_step(kept, line[0] + step if EDGE else step, start, weights, decay)
            start = tile_start(line, step + 1, KEYS, EDGE)

    factor, row_lse, row_shifted_lse = close_rows(top, total, shifts, sinks, head, keep_scale)
    store_tile(out, q_origin, head, first, q_len, VALUE_SIZE, weighted * factor[:, None], column)
    if kept is not None:
        keep_place(kept, (q_origin, head, first, q_len, k_origin, head // group, k_len, line[0] + line[1]))
        keep_factor(kept, factor)
    if SLABS > 1 and column > 0:
        return
    flat_rows = flat_head.to(tl.int64) * q_total + rows
    if bounds is not None:
        flat_rows += q_origin
    tl.store(lse + flat_rows, row_lse, rows < q_len)
    tl.store(shifted_lse + flat_rows, row_shifted_lse, rows < q_len)
