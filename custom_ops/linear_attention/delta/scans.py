"""The walks from chunk to chunk, forwards with the state and backwards with its gradient. `chunks` has the symbols.

Both work on transposes, with value channels as rows and tokens as columns. What depends on the state is then always the
left operand of a product, which the tensor cores take from registers. The right operands come from memory, and are
fetched steps ahead. So the chain that no other program can help with never passes through shared memory.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import accumulate, awaited, dot, score
from opweld.custom_ops.common.tiles import address_4d, load_tile
from opweld.custom_ops.linear_attention.delta.chunks import CORRECTION, PREDICTION, RECALL, VALUE, load_factors
from opweld.custom_ops.linear_attention.delta.sequences import span_of
from opweld.custom_ops.linear_attention.delta.states import load_state, share_of, store_state


@triton.jit
def _axes(
    first_value: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The key and value channels of a transposed state, which of its entries exist, and the columns of a chunk."""
    values, keys = first_value + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    return keys, values, (keys < KEY_SIZE) & (values < VALUE_SIZE), tl.arange(0, CHUNK)[None, :]


@triton.jit(do_not_specialize=["length"])
def scan_states(
    out: tl.tuple,
    final_states: tl.tuple,
    chunk_states: tl.tuple,
    initial_states: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    inverses: tl.tuple,
    scores: tl.tuple,
    factors: tl.tuple,
    carries: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For backward, `chunk_states` gets the S that enters each chunk, and `out` gets N in place of the outputs."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    sequence, head, first_value = share_of(heads, VALUE_SIZE, VALUES)
    row, start, end, first_slot = span_of(sequence, cu_seqlens, length, CHUNK)
    key_channels, value_channels, inside, columns = _axes(first_value, KEY_SIZE, VALUE_SIZE, CHUNK, KEYS, VALUES)
    state = load_state(initial_states, sequence, head, key_channels, value_channels, inside)

    for chunk in tl.range(tl.cdiv(end - start, CHUNK), num_stages=STAGES):
        slot, first = first_slot + chunk, start + chunk * CHUNK
        carry = tl.load(carries + slot * heads + head)
        keys = load_tile(k, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
        values = load_tile(v, row, head, first, first_value, end, VALUE_SIZE, CHUNK, VALUES)
        inverse = load_tile(inverses, slot, head, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK)

        entering = state.to(DTYPE)
        predictions = score(entering, keys, PRECISION)
        predictions *= load_factors(factors, slot, head, PREDICTION, CHUNK)
        errors = values.T.to(tl.float32) * load_factors(factors, slot, head, VALUE, CHUNK) - predictions
        corrections = dot(errors.to(DTYPE), inverse.T, PRECISION)
        if chunk_states is None:
            queries = load_tile(q, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
            attention = load_tile(scores, slot, head, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK)
            result = score(entering, queries, PRECISION)
            result *= load_factors(factors, slot, head, RECALL, CHUNK)
            result = accumulate(corrections.to(DTYPE), attention.T, PRECISION, result)
        else:
            store_state(chunk_states, slot, head, key_channels, value_channels, inside, state)
            result = corrections
        tokens = first + columns
        tl.store(
            address_4d(out, row, head, tokens, value_channels), result, (tokens < end) & (value_channels < VALUE_SIZE)
        )
        lasting = corrections * load_factors(factors, slot, head, CORRECTION, CHUNK)
        state = awaited(accumulate(lasting.to(DTYPE), keys, PRECISION, state * carry))
    store_state(final_states, sequence, head, key_channels, value_channels, inside, state)


@triton.jit(do_not_specialize=["length"])
def scan_gradients(
    grad_errors: tl.tuple,
    grad_initial_states: tl.tuple,
    grad_chunk_states: tl.tuple,
    grad_final_states: tl.tuple,
    grad: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    inverses: tl.tuple,
    scores: tl.tuple,
    factors: tl.tuple,
    carries: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Stores the gradients of the S that leaves each chunk, and of the errors that X multiplies."""
    DTYPE: tl.constexpr = grad_errors[0].dtype.element_ty
    sequence, head, first_value = share_of(heads, VALUE_SIZE, VALUES)
    row, start, end, first_slot = span_of(sequence, cu_seqlens, length, CHUNK)
    key_channels, value_channels, inside, columns = _axes(first_value, KEY_SIZE, VALUE_SIZE, CHUNK, KEYS, VALUES)
    grad_state = load_state(grad_final_states, sequence, head, key_channels, value_channels, inside)

    chunks = tl.cdiv(end - start, CHUNK)
    for done in tl.range(chunks, num_stages=STAGES):
        slot, first = first_slot + chunks - 1 - done, start + (chunks - 1 - done) * CHUNK
        carry = tl.load(carries + slot * heads + head)
        queries = load_tile(q, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
        keys = load_tile(k, row, head // GROUP, first, 0, end, KEY_SIZE, CHUNK, KEYS)
        grads = load_tile(grad, row, head, first, first_value, end, VALUE_SIZE, CHUNK, VALUES).T
        inverse = load_tile(inverses, slot, head, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK)
        attention = load_tile(scores, slot, head, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK)

        store_state(grad_chunk_states, slot, head, key_channels, value_channels, inside, grad_state)
        corrections = score(grad_state.to(DTYPE), keys, PRECISION)
        corrections *= load_factors(factors, slot, head, CORRECTION, CHUNK)
        corrections = accumulate(grads, attention, PRECISION, corrections)
        errors = dot(corrections.to(DTYPE), inverse, PRECISION)
        tokens = first + columns
        pointers = address_4d(grad_errors, row, head, tokens, value_channels)
        tl.store(pointers, errors, (tokens < end) & (value_channels < VALUE_SIZE))
        recalled = grads.to(tl.float32) * load_factors(factors, slot, head, RECALL, CHUNK)
        predicted = errors * -load_factors(factors, slot, head, PREDICTION, CHUNK)
        grad_state = accumulate(recalled.to(DTYPE), queries, PRECISION, grad_state * carry)
        grad_state = awaited(accumulate(predicted.to(DTYPE), keys, PRECISION, grad_state))
    store_state(grad_initial_states, sequence, head, key_channels, value_channels, inside, grad_state)
