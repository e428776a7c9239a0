"""Flash attention backward, as two kernels that each own what they write.

Both recompute the probabilities. That is seven products where one kernel with atomic adds needs five, but the result
is the same on every run, and no float32 copy of the queries' gradient is held.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.dropout import find_words, is_kept, load_words
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES, shift_sink
from opweld.custom_ops.attention.flash.packing import count_tiles, enter_sequence, padded_start
from opweld.custom_ops.attention.flash.row_state import read_lse, row_state
from opweld.custom_ops.attention.flash.scores import add_alibi, apply_mask, load_alibi, squash
from opweld.custom_ops.attention.flash.slabs import own_slab, products_by_slab, row_products
from opweld.custom_ops.attention.flash.tile_walk import (
    SUMMARY_BLOCK,
    find_line,
    load_shifts,
    locate_program,
    tile_start,
)
from opweld.custom_ops.common.ragged import load_rows
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import load_tile, store_tile


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def attention_backward_queries(
    grad_q: tl.tuple,
    state: tl.tensor,
    grad_out: tl.tuple,
    grad_lse: tl.tensor,
    out: tl.tuple,
    shifted_lse: tl.tensor,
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
    scale: tl.tensor,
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
    EXACT_MEAN: tl.constexpr,
) -> None:
    """The queries' gradient. It runs first, and also leaves the row state.

    A row's mean of the probabilities' gradient is `out . grad_out`. Where one key has nearly all the weight, the mean
    must cancel that key's gradient, and a float32 result shows that the two sums round differently. So with EXACT_MEAN
    a first sweep takes the mean from the very values that it is subtracted from.
    """
    WIDE: tl.constexpr = HEAD_SIZE > PADDED_HEAD or VALUE_SIZE > PADDED_VALUE
    column = own_slab(SLABS) * PADDED_HEAD
    tiles = count_tiles(q_len, segments, SUMMARY_BLOCK) * (SUMMARY_BLOCK // QUERIES)
    flat_head, rank = locate_program(tiles, section, SLABS)
    batch, head = flat_head // heads, flat_head % heads
    first = (tiles - 1 - rank) * QUERIES
    q_origin, k_origin, q_total, k_total, extent = batch, batch, q_len, k_len, (q_len, k_len, lowest, highest)
    if bounds is not None:
        batch, first, q_origin, k_origin, extent = enter_sequence(
            bounds, segments, first, extent, SUMMARY_BLOCK, False, BOTTOM_RIGHT
        )
        q_len, k_len = extent[0], extent[1]
        state += padded_start(q_origin, batch + 1, SUMMARY_BLOCK)
        if first // SUMMARY_BLOCK * SUMMARY_BLOCK >= q_len:
            return
    rows = first + tl.arange(0, QUERIES)[:, None]

    own = (q_origin, head, first, q_len)
    if WIDE:
        mean_grad = row_products(out, grad_out, own, QUERIES, VALUE_SIZE, PADDED_VALUE)
    else:
        grad_outputs = load_rows(grad_out, *own, VALUE_SIZE, QUERIES, PADDED_VALUE)
        outputs = load_rows(out, *own, VALUE_SIZE, QUERIES, PADDED_VALUE)
        mean_grad = tl.sum(outputs.to(tl.float32) * grad_outputs.to(tl.float32), 1, keep_dims=True)
    lse, lse_grads = read_lse(shifted_lse, grad_lse, flat_head, rows, q_origin, q_len, q_total, bounds)
    mean_grad -= lse_grads
    lse_state, mean_state = row_state(state, flat_head, q_total, segments)
    if column == 0:
        tl.store(lse_state + rows, lse)
        tl.store(mean_state + rows, mean_grad)
    if first >= q_len:
        return

    line = find_line(summary, batch, head, first, extent, QUERIES, KEYS, False)
    shifts = load_shifts(summary, batch, head, rows, extent)
    alibi = None if slopes is None else load_alibi(slopes, batch, head, first, extent, False, BOTTOM_RIGHT)
    if noise is not None:
        query_noise, key_noise = find_words(noise, flat_head, (q_total, k_total), (q_origin, k_origin), bounds)
        query_words = load_words(query_noise, first + tl.arange(0, QUERIES), q_len)
    if not WIDE:
        queries = load_rows(q, *own, HEAD_SIZE, QUERIES, PADDED_HEAD)
    grad_queries = tl.zeros((QUERIES, PADDED_HEAD), tl.float32)
    weighted, total = tl.zeros((QUERIES, 1), tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    for SWEEP in tl.static_range(0 if EXACT_MEAN else 1, 2):
        for EDGE in tl.static_range(2):
            start = tile_start(line, 0, KEYS, EDGE)
            for step in range(line[EDGE]):
                other = (k_origin, head // group, start, k_len)
                keys = load_rows(k, *other, HEAD_SIZE, KEYS, PADDED_HEAD, column)
                if WIDE:
                    products = products_by_slab(q, own, k, other, QUERIES, KEYS, HEAD_SIZE, PADDED_HEAD, PRECISION)
                    grad_weights = products_by_slab(
                        grad_out, own, v, other, QUERIES, KEYS, VALUE_SIZE, PADDED_VALUE, PRECISION
                    )
                else:
                    values = load_rows(v, *other, VALUE_SIZE, KEYS, PADDED_VALUE)
                    products = dot(queries, keys.T, PRECISION)
                    grad_weights = dot(grad_outputs, values.T, PRECISION)
                if noise is not None:
                    kept = is_kept(query_words, load_words(key_noise, start + tl.arange(0, KEYS), k_len), drop_below)
                    grad_weights = tl.where(kept, grad_weights * keep_scale, 0.0)
                weights, grad_products = softmax_backward(
                    products, grad_weights, lse, mean_grad, score_scale, cap_scale, alibi, mask, mask_fill, shifts,
                    batch, head, rows, start + tl.arange(0, KEYS)[None, :], extent, keys.dtype, EDGE,
                )  # fmt: skip
                if SWEEP == 0:
                    weighted += tl.sum(weights * grad_weights, 1, keep_dims=True)
                    total += tl.sum(weights, 1, keep_dims=True)
                else:
                    grad_queries = dot(grad_products, keys, PRECISION, grad_queries)
                start = tile_start(line, step + 1, KEYS, EDGE)
        if SWEEP == 0:
            if sinks is not None:
                total += tl.exp2(shift_sink(tl.load(sinks + head).to(tl.float32), shifts) - lse)
            # The total is 1 but for the rounding of the log-sum-exp, which the division takes out again.
            mean_grad = tl.div_rn(weighted, tl.where(total == 0, 1.0, total)) - lse_grads
            tl.debug_barrier()  # Another thread may have made the first store.
            if column == 0:
                tl.store(mean_state + rows, mean_grad)
    store_tile(grad_q, q_origin, head, first, q_len, HEAD_SIZE, grad_queries * scale, column)


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "share"])
def attention_backward_keys(
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    state: tl.tensor,
    grad_out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    summary: tl.tuple,
    slopes: tl.tuple,
    bounds: tl.tensor,
    segments: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    share: tl.tensor,
    section: tl.tensor,
    scale: tl.tensor,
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
) -> None:
    """The gradients of one tile of keys and values, summed over `share` of the query heads that read them.

    Tiles are transposed, keys by queries, so that each product's left operand is the last one's result in registers.
    """
    WIDE: tl.constexpr = HEAD_SIZE > PADDED_HEAD or VALUE_SIZE > PADDED_VALUE
    key_column, value_column = own_slab(SLABS) * PADDED_HEAD, own_slab(SLABS) * PADDED_VALUE
    flat_share, rank = locate_program(count_tiles(k_len, segments, KEYS), section, SLABS)
    batch, first_head = flat_share * share // heads, flat_share * share % heads
    first = rank * KEYS
    sequence = batch
    q_origin, k_origin, q_total, k_total, extent = batch, batch, q_len, k_len, (q_len, k_len, lowest, highest)
    if bounds is not None:
        sequence, first, q_origin, k_origin, extent = enter_sequence(
            bounds, segments, first, extent, KEYS, True, BOTTOM_RIGHT
        )
        q_len, k_len = extent[0], extent[1]
        state += padded_start(q_origin, sequence + 1, SUMMARY_BLOCK)
        if first >= k_len:
            return
    columns = first + tl.arange(0, KEYS)[:, None]
    own = (k_origin, first_head // group, first, k_len)
    if not WIDE:
        keys = load_rows(k, *own, HEAD_SIZE, KEYS, PADDED_HEAD)
        values = load_rows(v, *own, VALUE_SIZE, KEYS, PADDED_VALUE)
    grad_keys = tl.zeros((KEYS, PADDED_HEAD), tl.float32)
    grad_values = tl.zeros((KEYS, PADDED_VALUE), tl.float32)

    for head in range(first_head, first_head + share):
        line = find_line(summary, batch, head, first, extent, KEYS, QUERIES, True)
        lse_state, mean_state = row_state(state, batch * heads + head, q_total, segments)
        alibi = None if slopes is None else load_alibi(slopes, sequence, head, first, extent, True, BOTTOM_RIGHT)
        if noise is not None:
            flat_head = batch * heads + head
            query_noise, key_noise = find_words(noise, flat_head, (q_total, k_total), (q_origin, k_origin), bounds)
            key_words = load_words(key_noise, first + tl.arange(0, KEYS), k_len)
        for EDGE in tl.static_range(2):
            start = tile_start(line, 0, QUERIES, EDGE)
            for step in range(line[EDGE]):
                rows = start + tl.arange(0, QUERIES)
                other = (q_origin, head, start, q_len)
                queries = load_rows(q, *other, HEAD_SIZE, QUERIES, PADDED_HEAD, key_column)
                grad_outputs = load_rows(grad_out, *other, VALUE_SIZE, QUERIES, PADDED_VALUE, value_column)
                lse, mean_grad = tl.load(lse_state + rows)[None, :], tl.load(mean_state + rows)[None, :]
                shifts = load_shifts(summary, batch, head, rows[None, :], extent)
                if WIDE:
                    products = products_by_slab(k, own, q, other, KEYS, QUERIES, HEAD_SIZE, PADDED_HEAD, PRECISION)
                    grad_weights = products_by_slab(
                        v, own, grad_out, other, KEYS, QUERIES, VALUE_SIZE, PADDED_VALUE, PRECISION
                    )
                else:
                    products = dot(keys, queries.T, PRECISION)
                    grad_weights = dot(values, grad_outputs.T, PRECISION)
                if noise is not None:
                    kept = is_kept(key_words, load_words(query_noise, rows, q_len), drop_below)
                    grad_weights = tl.where(kept, grad_weights * keep_scale, 0.0)
                weights, grad_products = softmax_backward(
                    products, grad_weights, lse, mean_grad, score_scale, cap_scale, alibi, mask, mask_fill, shifts,
                    batch, head, rows[None, :], columns, extent, queries.dtype, EDGE,
                )  # fmt: skip
                if noise is not None:
                    weights = tl.where(kept, weights, 0.0)
                grad_values = dot(weights.to(queries.dtype), grad_outputs, PRECISION, grad_values)
                grad_keys = dot(grad_products, queries, PRECISION, grad_keys)
                start = tile_start(line, step + 1, QUERIES, EDGE)
    if noise is not None:
        grad_values *= keep_scale
    store_tile(grad_k, k_origin, first_head // share, first, k_len, HEAD_SIZE, grad_keys * scale, key_column)
    store_tile(grad_v, k_origin, first_head // share, first, k_len, VALUE_SIZE, grad_values, value_column)


@triton.jit(do_not_specialize=["kv_heads", "k_len"])
def sum_shares(
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    shares_k: tl.tuple,
    shares_v: tl.tuple,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    SHARES: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add up the gradients that several programs found for one key head."""
    _sum_tile(grad_k, shares_k, kv_heads, k_len, SHARES, HEAD_SIZE, PADDED_HEAD, ROWS)
    _sum_tile(grad_v, shares_v, kv_heads, k_len, SHARES, VALUE_SIZE, PADDED_VALUE, ROWS)


@triton.jit
def _sum_tile(
    grad: tl.tuple,
    shares: tl.tuple,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    SHARES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(k_len, ROWS)
    batch, head = tl.program_id(0) // tiles // kv_heads, tl.program_id(0) // tiles % kv_heads
    first = tl.program_id(0) % tiles * ROWS
    total = tl.zeros((ROWS, PADDED_WIDTH), tl.float32)
    for share in tl.range(SHARES, loop_unroll_factor=4):
        total += load_tile(shares, batch, head * SHARES + share, first, 0, k_len, WIDTH, ROWS, PADDED_WIDTH)
    store_tile(grad, batch, head, first, k_len, WIDTH, total)


@triton.jit
def softmax_backward(
    products: tl.tensor,
    grad_weights: tl.tensor,
    lse: tl.tensor,
    mean_grad: tl.tensor,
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
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's probabilities in float32, and in `dtype` the gradient of its products short of the factor `scale`."""
    weights, squashed, live = recompute_weights(
        products, lse, score_scale, cap_scale, alibi, mask, mask_fill, shifts, batch, head, rows, columns, extent,
        dtype, EDGE,
    )  # fmt: skip
    grad_products = grad_of_products(weights, grad_weights, mean_grad, squashed, live, cap_scale, mask_fill, EDGE)
    return weights, grad_products.to(dtype)


@triton.jit
def recompute_weights(
    products: tl.tensor,
    lse: tl.tensor,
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
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's probabilities, with what `grad_of_products` needs to know of how they came about."""
    squashed = squash(products, cap_scale, dtype)
    scores, live = add_alibi(squashed * score_scale, alibi, rows, columns), True
    if EDGE:
        scores, live = apply_mask(scores, mask, mask_fill, shifts, batch, head, rows, columns, extent)
    return tl.exp2(scores - lse), squashed, live


@triton.jit
def grad_of_products(
    weights: tl.tensor,
    grad_weights: tl.tensor,
    mean_grad: tl.tensor,
    squashed: tl.tensor,
    live: tl.tensor,
    cap_scale: tl.tensor,
    mask_fill: tl.tensor,
    EDGE: tl.constexpr,
) -> tl.tensor:
    grad_products = weights * (grad_weights - mean_grad)
    if cap_scale is not None:
        grad_products *= 1 - squashed * squashed
    if EDGE and mask_fill is not None:
        grad_products = tl.where(live, grad_products, 0.0)
    return grad_products
