"""Each token's gradients, for all chunks at once, from what the two scans left. `chunks` has the symbols.

M is the gradient of the errors that X multiplies, so that of X's system is `-M @ N.T`, with no product by X. Where a
transposed product is needed it is multiplied again the other way round: Triton 3.4 to 3.7 can miscompile a product's
transpose on Hopper (fla-org/flash-linear-attention#640), and this way every sum runs along rows, inside a warp.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import accumulate, score
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_tile, store_tile
from opweld.custom_ops.linear_attention.delta.chunks import inverse_lengths, load_gates
from opweld.custom_ops.linear_attention.delta.decays import decay_of, precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import chunk_in


@triton.jit(do_not_specialize=["sequences", "length"])
def token_gradients(
    grad_q: tl.tuple,
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    grad_g: tl.tuple,
    grad_beta: tl.tuple,
    grad: tl.tuple,
    grad_errors: tl.tuple,
    grad_chunk_states: tl.tuple,
    corrections: tl.tuple,
    chunk_states: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`grad_q` and `grad_k` have a head for each value head. The states are [slots, heads, V, K]."""
    DTYPE: tl.constexpr = grad_v[0].dtype.element_ty
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    row, first, end = chunk_in(slot, cu_seqlens, sequences, length, CHUNK)
    if first >= end:
        return
    tokens = first + tl.arange(0, CHUNK)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    since_start, whole, rates = load_gates(g, beta, row, head, first, end, CHUNK, PRECISION)

    # Through P and X: the pairs of tokens inside the chunk. Entry [i, j] above the diagonal belongs to the pair [j, i].
    by_scores, by_scores_t = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    by_system, by_system_t = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    grad_rates = tl.zeros((CHUNK,), tl.float32)
    for channel in range(0, VALUE_SIZE, VALUES):
        grads = load_tile(grad, row, head, first, channel, end, VALUE_SIZE, CHUNK, VALUES)
        n = load_tile(corrections, row, head, first, channel, end, VALUE_SIZE, CHUNK, VALUES)
        m = load_tile(grad_errors, row, head, first, channel, end, VALUE_SIZE, CHUNK, VALUES)
        values = load_tile(v, row, head, first, channel, end, VALUE_SIZE, CHUNK, VALUES)
        by_scores = accumulate(grads, n.T, PRECISION, by_scores)
        by_scores_t = accumulate(n, grads.T, PRECISION, by_scores_t)
        by_system = accumulate(m, n.T, PRECISION, by_system)
        by_system_t = accumulate(n, m.T, PRECISION, by_system_t)
        grad_rates += tl.sum(m.to(tl.float32) * values, 1)
        channels = channel + tl.arange(0, VALUES)[None, :]
        inside = (tokens[:, None] < end) & (channels < VALUE_SIZE)
        tl.store(address_4d(grad_v, row, head, tokens[:, None], channels), m * rates[:, None], inside)

    queries = load_tile(q, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
    keys = load_tile(k, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
    query_scales, key_scales = inverse_lengths(queries, NORMALIZE), inverse_lengths(keys, NORMALIZE)
    distances = since_start[:, None] - since_start[None, :]
    decays = decay_of(tl.where(i > j, distances, -distances))
    # The weight of each raw key or query in the gradient of each unit one. A query's gradient is scaled last, as in
    # the reference, or small weights would underflow float16 sooner.
    keys_in_queries = tl.where(i >= j, by_scores * decays, 0.0) * key_scales[None, :]
    queries_in_keys = tl.where(i <= j, by_scores_t * decays, 0.0) * (scale * query_scales)[None, :]
    system = (
        tl.where(i > j, by_system, tl.where(i < j, by_system_t * rates[None, :], 0.0)) * -decays * key_scales[None, :]
    )
    keys_in_keys = (system * tl.where(i > j, rates[:, None], 1.0)).to(DTYPE)

    # A pair's decay grows with c at its later token and shrinks with c at its earlier one.
    system *= score(keys, keys, PRECISION)
    as_later = tl.sum(tl.where(i > j, system, 0.0), 1) * key_scales
    grad_rates += as_later
    grad_sums = as_later * rates - tl.sum(tl.where(i < j, system, 0.0), 1) * key_scales
    pairs = score(queries, keys, PRECISION) * keys_in_queries
    grad_sums += tl.sum(tl.where(i > j, pairs, 0.0), 1) * (scale * query_scales)
    pairs = score(keys, queries, PRECISION) * queries_in_keys
    grad_sums -= tl.sum(tl.where(i < j, pairs, 0.0), 1) * key_scales
    keys_in_queries, queries_in_keys = keys_in_queries.to(DTYPE), queries_in_keys.to(DTYPE)

    # Through the entering and the leaving state.
    result = _through(
        grad, chunk_states, row, head, slot, first, end, KEY_SIZE, VALUE_SIZE, CHUNK, KEYS, VALUES, PRECISION
    )
    result *= decay_of(since_start)[:, None]
    grad_sums += tl.sum(result * queries, 1) * (scale * query_scales)
    result = accumulate(keys_in_queries, keys, PRECISION, result) * scale
    store_tile(grad_q, row, head, first, end, KEY_SIZE, _before_norm(result, queries, query_scales, NORMALIZE))

    result = _through(
        grad_errors, chunk_states, row, head, slot, first, end, KEY_SIZE, VALUE_SIZE, CHUNK, KEYS, VALUES, PRECISION
    )
    predicted = tl.sum(result * keys, 1) * key_scales * decay_of(since_start)
    grad_rates -= predicted
    grad_sums -= predicted * rates
    result *= -(rates * decay_of(since_start))[:, None]
    result = accumulate(queries_in_keys, queries, PRECISION, result)
    result = accumulate(keys_in_keys, keys, PRECISION, result)
    written = _through(
        corrections,
        grad_chunk_states,
        row,
        head,
        slot,
        first,
        end,
        KEY_SIZE,
        VALUE_SIZE,
        CHUNK,
        KEYS,
        VALUES,
        PRECISION,
    )
    written *= decay_of(whole - since_start)[:, None]
    lasting = tl.sum(written * keys, 1) * key_scales
    store_tile(grad_k, row, head, first, end, KEY_SIZE, _before_norm(result + written, keys, key_scales, NORMALIZE))

    carried = tl.zeros((VALUES,), tl.float32)
    for channel in range(0, VALUE_SIZE, VALUES):
        state = load_tile(chunk_states, slot, head, channel, 0, VALUE_SIZE, KEY_SIZE, VALUES, KEYS)
        grad_state = load_tile(grad_chunk_states, slot, head, channel, 0, VALUE_SIZE, KEY_SIZE, VALUES, KEYS)
        carried += tl.sum(state.to(tl.float32) * grad_state, 1)
    # A token's g is in c from there on, and decays what the earlier tokens wrote.
    grad_decays = tl.sum(tl.where(j >= i, grad_sums[None, :], lasting[None, :]), 1)
    grad_decays += tl.sum(carried) * precise_decay_of(whole)
    tl.store(address_3d(grad_g, row, head, tokens), grad_decays, tokens < end)
    tl.store(address_3d(grad_beta, row, head, tokens), grad_rates, tokens < end)


@triton.jit
def _through(
    rows: tl.tuple,
    states: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The chunk's rows of value channels times its state's transpose."""
    result = tl.zeros((CHUNK, KEYS), tl.float32)
    for channel in range(0, VALUE_SIZE, VALUES):
        left = load_tile(rows, row, head, first, channel, end, VALUE_SIZE, CHUNK, VALUES)
        right = load_tile(states, slot, head, channel, 0, VALUE_SIZE, KEY_SIZE, VALUES, KEYS)
        result = accumulate(left, right.to(left.dtype), PRECISION, result)
    return result


@triton.jit
def _before_norm(grads: tl.tensor, vectors: tl.tensor, scales: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """From the gradients of `vectors * scales` to those of `vectors`."""
    if NORMALIZE:
        grads = (grads - vectors * (tl.sum(grads * vectors, 1) * scales * scales)[:, None]) * scales[:, None]
    return grads
