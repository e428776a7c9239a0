"""The rule token by token, with the state in registers. The state's bytes are nearly all that a decode step moves."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_float
from opweld.custom_ops.linear_attention.delta.chunks import inverse_length
from opweld.custom_ops.linear_attention.delta.decays import precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import span_of
from opweld.custom_ops.linear_attention.delta.states import load_state, share_of, store_state


@triton.jit(do_not_specialize=["length", "pool_size"])
def delta_steps(
    out: tl.tuple,
    final_states: tl.tuple,
    initial_states: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    pool_size: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PREFETCH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The final states may be the initial ones. A sequence's is the one after its first `steps` tokens."""
    sequence, head, first_value = share_of(heads, VALUE_SIZE, VALUES)
    keys, values = tl.arange(0, KEYS), first_value + tl.arange(0, VALUES)
    if PREFETCH:
        prefetch(address_4d(initial_states, sequence, head, tl.minimum(keys, KEY_SIZE - 1), first_value), USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    index = sequence if state_indices is None else tl.load(state_indices + sequence)
    inside = (keys < KEY_SIZE)[:, None] & (values < VALUE_SIZE)[None, :] & (index >= 0) & (index < pool_size)
    state = load_state(initial_states, index, head, keys[:, None], values[None, :], inside)
    row, start, end, _ = span_of(sequence, cu_seqlens, length, 1)
    kept = end if steps is None else tl.minimum(tl.maximum(tl.load(steps + sequence), 0), end).to(tl.int32)
    # Pointers to the first token. As vectors, these leave the state in the layout that it was loaded in.
    pointers = (
        address_4d(q, row, head // GROUP, 0, keys),
        address_4d(k, row, head // GROUP, 0, keys),
        address_4d(v, row, head, 0, values),
        address_3d(g, row, head, 0),
        address_3d(beta, row, head, 0),
        address_4d(out, row, head, 0, values),
    )
    strides, channels = (q[3], k[3], v[3], g[3], beta[3], out[3]), (keys < KEY_SIZE, values < VALUE_SIZE)
    state = _advance(state, pointers, strides, channels, start, kept, scale, NORMALIZE)
    store_state(final_states, index, head, keys[:, None], values[None, :], inside, state)
    if steps is not None:
        _advance(state, pointers, strides, channels, kept, end, scale, NORMALIZE)


@triton.jit
def _advance(
    state: tl.tensor,
    pointers: tl.tuple,
    strides: tl.tuple,
    channels: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
) -> tl.tensor:
    upcoming = _load_token(pointers, strides, channels, start, end)
    for token in range(start, end):
        query, key, value, decay, rate = upcoming
        upcoming = _load_token(pointers, strides, channels, token + 1, end)
        key = (key * inverse_length(tl.sum(key * key), NORMALIZE))[:, None]
        query *= scale * inverse_length(tl.sum(query * query), NORMALIZE)
        state *= precise_decay_of(decay)
        state = tl.fma(key, (rate * (value - tl.sum(state * key, 0)))[None, :], state)
        tl.store(pointers[5] + tl.cast(token, tl.int64) * strides[5], tl.sum(state * query[:, None], 0), channels[1])
    return state


@triton.jit
def _load_token(
    pointers: tl.tuple, strides: tl.tuple, channels: tl.tuple, token: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    present, token = token < end, tl.cast(token, tl.int64)
    return (
        load_float(pointers[0] + token * strides[0], present & channels[0]),
        load_float(pointers[1] + token * strides[1], present & channels[0]),
        load_float(pointers[2] + token * strides[2], present & channels[1]),
        load_float(pointers[3] + token * strides[3], present),
        load_float(pointers[4] + token * strides[4], present),
    )
