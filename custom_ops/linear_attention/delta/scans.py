"""The walks from chunk to chunk, forwards with the state and backwards with its gradient. `chunks` has the symbols.

Both work on transposes, with value channels as rows and tokens as columns. What depends on the state is then always the
left operand of a product, which the tensor cores take from registers. The right operands come from memory, and are
fetched steps ahead. So the chain that no other program can help with never passes through shared memory.

With a decay for each channel, q and k come decayed, and the keys that write to the state are others: `k_written`.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, wait_for_previous
from opweld.custom_ops.common.tensor_cores import accumulate, awaited, dot, score
from opweld.custom_ops.common.tiles import address_4d, load_tile
from opweld.custom_ops.linear_attention.delta.chunks import BETA_KH, BETA_V, DECAY_QH, DECAY_V_NEW, load_factors
from opweld.custom_ops.linear_attention.delta.sequences import long_sequence_bounds, sequence_bounds
from opweld.custom_ops.linear_attention.delta.states import load_state, locate_state_tile, store_state


@triton.jit
def _axes(
    start_v: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The key and value channels of a transposed state, which of its entries exist, and the columns of a chunk."""
    offs_v, offs_k = start_v + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    return offs_k, offs_v, (offs_k < K) & (offs_v < V), tl.arange(0, BLOCK_T)[None, :]


@triton.jit
def _load_decay(
    chunk_decays: tl.tensor, i_c: tl.tensor, i_h: tl.tensor, HV: tl.tensor, offs_k: tl.tensor, PER_CHANNEL: tl.constexpr
) -> tl.tensor:
    if PER_CHANNEL:
        decay = tl.load(chunk_decays + tl.cast(i_c * HV + i_h, tl.int64) * offs_k.shape[1] + offs_k)
    else:
        decay = tl.load(chunk_decays + i_c * HV + i_h)
    return decay


@triton.jit(do_not_specialize=["T"])
def chunk_fwd_h(
    out: tl.tuple,
    ht: tl.tuple,
    h: tl.tuple,
    h0: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    k_written: tl.tuple,
    v: tl.tuple,
    A: tl.tuple,
    Aqk: tl.tuple,
    factors: tl.tuple,
    chunk_decays: tl.tensor,
    cu_seqlens: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """For backward, `h` gets the state that enters each chunk, and `out` gets v_new in place of the outputs."""
    gdc_wait_and_launch(USE_GDC)
    i_n, i_h, start_v = locate_state_tile(HV, V, BLOCK_V)
    i_b, bos, eos, boh = sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    offs_k, offs_v, mask, offs_chunk = _axes(start_v, K, V, BLOCK_T, BLOCK_K, BLOCK_V)
    b_h = load_state(h0, i_n, i_h, offs_k, offs_v, mask)
    b_h = _advance(
        b_h, out, h, q, k, k_written, v, A, Aqk, factors, chunk_decays, i_b, bos, eos, boh, i_h, start_v,
        (offs_k, offs_v, mask, offs_chunk), HV, G, K, V, BLOCK_T, NUM_STAGES, PRECISION,
    )  # fmt: skip
    store_state(ht, i_n, i_h, offs_k, offs_v, mask, b_h)


@triton.jit(do_not_specialize=["num_lanes", "num_slots", "T"])
def chunk_update_h(
    out: tl.tuple,
    states: tl.tuple,
    state_indices: tl.tensor,
    long_seqs: tl.tensor,
    num_lanes: tl.tensor,
    num_slots: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    k_written: tl.tuple,
    v: tl.tuple,
    A: tl.tuple,
    Aqk: tl.tuple,
    factors: tl.tuple,
    chunk_decays: tl.tensor,
    cu_seqlens: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    STRIDE_K: tl.constexpr,
) -> None:
    """`chunk_fwd_h` on a pool in place, for the listed sequences. Each lane of programs takes some of them in turn.

    A program has an SM to itself, so it would be slow to start one for each sequence that might have been long.
    """
    # With a run-time stride, the offsets of a state's rows would be kept from one sequence to the next, and spill.
    states = (states[0], states[1], states[2], STRIDE_K, states[4])
    lane, i_h, start_v = locate_state_tile(HV, V, BLOCK_V)
    offs_k, offs_v, mask, offs_chunk = _axes(start_v, K, V, BLOCK_T, BLOCK_K, BLOCK_V)
    for place in range(lane, tl.load(long_seqs), num_lanes):
        i_n = tl.load(long_seqs + 1 + place)
        i_b, bos, eos, boh = long_sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
        slot = i_n if state_indices is None else tl.load(state_indices + i_n)
        b_h = load_state(states, slot, i_h, offs_k, offs_v, mask & (slot >= 0) & (slot < num_slots))
        b_h = _advance(
            b_h, out, None, q, k, k_written, v, A, Aqk, factors, chunk_decays, i_b, bos, eos, boh, i_h, start_v,
            (offs_k, offs_v, mask, offs_chunk), HV, G, K, V, BLOCK_T, NUM_STAGES, PRECISION,
        )  # fmt: skip
        if state_indices is not None:  # Loaded again, so that the state's addresses take no registers meanwhile.
            slot = tl.load(state_indices + i_n)
        store_state(states, slot, i_h, offs_k, offs_v, mask & (slot >= 0) & (slot < num_slots), b_h)


@triton.jit
def _advance(
    b_h: tl.tensor,
    out: tl.tuple,
    h: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    k_written: tl.tuple,
    v: tl.tuple,
    A: tl.tuple,
    Aqk: tl.tuple,
    factors: tl.tuple,
    chunk_decays: tl.tensor,
    i_b: tl.tensor,
    bos: tl.tensor,
    eos: tl.tensor,
    boh: tl.tensor,
    i_h: tl.tensor,
    start_v: tl.tensor,
    axes: tl.tuple,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The state after a sequence's chunks."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    BLOCK_V: tl.constexpr = b_h.shape[0]
    BLOCK_K: tl.constexpr = b_h.shape[1]
    offs_k, offs_v, mask, offs_chunk = axes
    for i_t in tl.range(tl.cdiv(eos - bos, BLOCK_T), num_stages=NUM_STAGES):
        i_c, start_t = boh + i_t, bos + i_t * BLOCK_T
        decay = _load_decay(chunk_decays, i_c, i_h, HV, offs_k, k_written is not None)
        b_k = load_tile(k, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
        b_v = load_tile(v, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V)
        b_A = load_tile(A, i_c, i_h, 0, 0, BLOCK_T, BLOCK_T, BLOCK_T, BLOCK_T)

        b_h_in = b_h.to(DTYPE)
        b_kh = score(b_h_in, b_k, PRECISION)
        b_kh *= load_factors(factors, i_c, i_h, BETA_KH, BLOCK_T)
        b_err = b_v.T.to(tl.float32) * load_factors(factors, i_c, i_h, BETA_V, BLOCK_T) - b_kh
        b_v_new = dot(b_err.to(DTYPE), b_A.T, PRECISION)
        if h is None:
            b_q = load_tile(q, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
            b_Aqk = load_tile(Aqk, i_c, i_h, 0, 0, BLOCK_T, BLOCK_T, BLOCK_T, BLOCK_T)
            b_o = score(b_h_in, b_q, PRECISION)
            b_o *= load_factors(factors, i_c, i_h, DECAY_QH, BLOCK_T)
            b_o = accumulate(b_v_new.to(DTYPE), b_Aqk.T, PRECISION, b_o)
        else:
            store_state(h, i_c, i_h, offs_k, offs_v, mask, b_h)
            b_o = b_v_new
        offs_t = start_t + offs_chunk
        tl.store(address_4d(out, i_b, i_h, offs_t, offs_v), b_o, (offs_t < eos) & (offs_v < V))
        b_decayed = b_v_new * load_factors(factors, i_c, i_h, DECAY_V_NEW, BLOCK_T)
        if k_written is not None:
            b_k = load_tile(k_written, i_b, i_h, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
        b_h = awaited(accumulate(b_decayed.to(DTYPE), b_k, PRECISION, b_h * decay))
    return b_h


@triton.jit(do_not_specialize=["T"])
def chunk_bwd_dh(
    derr: tl.tuple,
    dh0: tl.tuple,
    dh: tl.tuple,
    dht: tl.tuple,
    do: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    k_written: tl.tuple,
    A: tl.tuple,
    Aqk: tl.tuple,
    factors: tl.tuple,
    chunk_decays: tl.tensor,
    cu_seqlens: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Stores the gradients of the state that leaves each chunk, and of err.

    It must follow `chunk_fwd_h`, whose results it does not need. Either scan can leave half of the GPU idle, so this
    one waits for that one only at its end.
    """
    DTYPE: tl.constexpr = derr[0].dtype.element_ty
    i_n, i_h, start_v = locate_state_tile(HV, V, BLOCK_V)
    i_b, bos, eos, boh = sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    offs_k, offs_v, mask, offs_chunk = _axes(start_v, K, V, BLOCK_T, BLOCK_K, BLOCK_V)
    b_dh = load_state(dht, i_n, i_h, offs_k, offs_v, mask)

    NT = tl.cdiv(eos - bos, BLOCK_T)
    for done in tl.range(NT, num_stages=NUM_STAGES):
        i_c, start_t = boh + NT - 1 - done, bos + (NT - 1 - done) * BLOCK_T
        decay = _load_decay(chunk_decays, i_c, i_h, HV, offs_k, k_written is not None)
        b_q = load_tile(q, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
        b_k = load_tile(k, i_b, i_h // G, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
        b_do = load_tile(do, i_b, i_h, start_t, start_v, eos, V, BLOCK_T, BLOCK_V).T
        b_A = load_tile(A, i_c, i_h, 0, 0, BLOCK_T, BLOCK_T, BLOCK_T, BLOCK_T)
        b_Aqk = load_tile(Aqk, i_c, i_h, 0, 0, BLOCK_T, BLOCK_T, BLOCK_T, BLOCK_T)

        store_state(dh, i_c, i_h, offs_k, offs_v, mask, b_dh)
        b_k_written = b_k if k_written is None else load_tile(k_written, i_b, i_h, start_t, 0, eos, K, BLOCK_T, BLOCK_K)
        b_dv_new = score(b_dh.to(DTYPE), b_k_written, PRECISION)
        b_dv_new *= load_factors(factors, i_c, i_h, DECAY_V_NEW, BLOCK_T)
        b_dv_new = accumulate(b_do, b_Aqk, PRECISION, b_dv_new)
        b_derr = dot(b_dv_new.to(DTYPE), b_A, PRECISION)
        offs_t = start_t + offs_chunk
        tl.store(address_4d(derr, i_b, i_h, offs_t, offs_v), b_derr, (offs_t < eos) & (offs_v < V))
        b_dqh = b_do.to(tl.float32) * load_factors(factors, i_c, i_h, DECAY_QH, BLOCK_T)
        b_dkh = b_derr * -load_factors(factors, i_c, i_h, BETA_KH, BLOCK_T)
        b_dh = accumulate(b_dqh.to(DTYPE), b_q, PRECISION, b_dh * decay)
        b_dh = awaited(accumulate(b_dkh.to(DTYPE), b_k, PRECISION, b_dh))
    store_state(dh0, i_n, i_h, offs_k, offs_v, mask, b_dh)
    if tl.program_id(0) == 0:
        wait_for_previous(USE_GDC)
