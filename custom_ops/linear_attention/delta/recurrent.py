"""The rule token by token, with the state in registers. The state's bytes are nearly all that a decode step moves."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_float
from opweld.custom_ops.linear_attention.delta.chunks import l2norm_scale
from opweld.custom_ops.linear_attention.delta.decays import precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import sequence_bounds
from opweld.custom_ops.linear_attention.delta.states import load_state, locate_state_tile, store_state
from opweld.custom_ops.linear_attention.varlen import zero_padding


@triton.jit(do_not_specialize=["T", "num_slots", "num_seqs", "max_length"])
def fused_recurrent_fwd(
    out: tl.tuple,
    ht: tl.tuple,
    h0: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    num_slots: tl.tensor,
    num_seqs: tl.tensor,
    max_length: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    USE_L2NORM: tl.constexpr,
    PREFETCH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The final states may be the initial ones. A sequence's is the one after its first `steps` tokens.

    A varlen update gives `num_seqs` and `max_length`. It zeroes the padding, and skips empty and longer sequences.
    """
    i_n, i_h, start_v = locate_state_tile(HV, V, BLOCK_V)
    offs_k, offs_v = tl.arange(0, BLOCK_K), start_v + tl.arange(0, BLOCK_V)
    if PREFETCH:
        prefetch(address_4d(h0, i_n, i_h, tl.minimum(offs_k, K - 1), start_v), USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    slot = i_n if state_indices is None else tl.load(state_indices + i_n)
    if max_length is not None:
        _, bos, eos, _ = sequence_bounds(i_n, cu_seqlens, T, 1)
        zero_padding(address_4d(out, 0, i_h, 0, offs_v), out[3], offs_v < V, cu_seqlens, i_n, num_seqs, T)
        if (eos == bos) | (eos - bos > max_length):
            return
    mask = (offs_k < K)[:, None] & (offs_v < V)[None, :] & (slot >= 0) & (slot < num_slots)
    b_h = load_state(h0, slot, i_h, offs_k[:, None], offs_v[None, :], mask)
    i_b, bos, eos, _ = sequence_bounds(i_n, cu_seqlens, T, 1)
    kept_eos = eos if steps is None else tl.minimum(tl.maximum(tl.load(steps + i_n), 0), eos).to(tl.int32)
    # Pointers to the first token. As vectors, these leave the state in the layout that it was loaded in.
    pointers = (
        address_4d(q, i_b, i_h // G, 0, offs_k),
        address_4d(k, i_b, i_h // G, 0, offs_k),
        address_4d(v, i_b, i_h, 0, offs_v),
        address_4d(g, i_b, i_h, 0, offs_k) if PER_CHANNEL else address_3d(g, i_b, i_h, 0),
        address_3d(beta, i_b, i_h, 0),
        address_4d(out, i_b, i_h, 0, offs_v),
    )
    strides, masks = (q[3], k[3], v[3], g[3], beta[3], out[3]), (offs_k < K, offs_v < V)
    b_h = _advance(b_h, pointers, strides, masks, bos, kept_eos, scale, USE_L2NORM)
    store_state(ht, slot, i_h, offs_k[:, None], offs_v[None, :], mask, b_h)
    if steps is not None:
        _advance(b_h, pointers, strides, masks, kept_eos, eos, scale, USE_L2NORM)


@triton.jit
def _advance(
    b_h: tl.tensor,
    pointers: tl.tuple,
    strides: tl.tuple,
    masks: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    USE_L2NORM: tl.constexpr,
) -> tl.tensor:
    upcoming = _load_token(pointers, strides, masks, start, end)
    for i_t in range(start, end):
        b_q, b_k, b_v, b_g, b_beta = upcoming
        upcoming = _load_token(pointers, strides, masks, i_t + 1, end)
        b_k = (b_k * l2norm_scale(tl.sum(b_k * b_k), USE_L2NORM))[:, None]
        b_q *= scale * l2norm_scale(tl.sum(b_q * b_q), USE_L2NORM)
        b_h *= precise_decay_of(b_g)[:, None] if len(b_g.shape) else precise_decay_of(b_g)
        b_h = tl.fma(b_k, (b_beta * (b_v - tl.sum(b_h * b_k, 0)))[None, :], b_h)
        tl.store(pointers[5] + tl.cast(i_t, tl.int64) * strides[5], tl.sum(b_h * b_q[:, None], 0), masks[1])
    return b_h


@triton.jit
def _load_token(
    pointers: tl.tuple, strides: tl.tuple, masks: tl.tuple, i_t: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    present, i_t = i_t < end, tl.cast(i_t, tl.int64)
    return (
        load_float(pointers[0] + i_t * strides[0], present & masks[0]),
        load_float(pointers[1] + i_t * strides[1], present & masks[0]),
        load_float(pointers[2] + i_t * strides[2], present & masks[1]),
        load_float(pointers[3] + i_t * strides[3], present & masks[0] if len(pointers[3].shape) else present),
        load_float(pointers[4] + i_t * strides[4], present),
    )
