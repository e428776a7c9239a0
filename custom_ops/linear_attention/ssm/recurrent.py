"""The scan token by token, with the state in registers. The state's bytes are nearly all that a decode step moves."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.sigmoid import sigmoid
from opweld.custom_ops.common.numerics import softplus
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float
from opweld.custom_ops.linear_attention.delta.decays import precise_decay_of
from opweld.custom_ops.linear_attention.delta.sequences import sequence_bounds
from opweld.custom_ops.linear_attention.delta.states import locate_state_tile
from opweld.custom_ops.linear_attention.ssm.chunks import clamp
from opweld.custom_ops.linear_attention.varlen import zero_padding


@triton.jit(do_not_specialize=["num_seqs", "num_slots", "max_length", "T"])
def recurrent_update(
    y: tl.tuple,
    states: tl.tuple,
    x: tl.tuple,
    dt: tl.tuple,
    A: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    D: tl.tuple,
    z: tl.tuple,
    dt_bias: tl.tuple,
    state_indices: tl.tensor,
    cu_seqlens: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    num_seqs: tl.tensor,
    num_slots: tl.tensor,
    max_length: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    TIED: tl.constexpr,
    PREFETCH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """dt, D and dt_bias have an entry for each channel, and A for each entry of a state. If TIED, a head has one decay.

    Without `cu_seqlens`, each sequence has one token. With it, the padding is zeroed, and sequences that are empty or
    longer than `max_length` are skipped.
    """
    i_n, i_h, start_p = locate_state_tile(H, P, BLOCK_P)
    offs_p, offs_n = start_p + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    if PREFETCH:
        lines = tl.minimum(tl.arange(0, max(BLOCK_N // 32, 1)) * 32, N - 1)[None, :]
        prefetch(address_4d(states, i_n, i_h, tl.minimum(offs_p, P - 1)[:, None], lines), USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    mask_p, mask_n = offs_p < P, offs_n < N
    slot = i_n if state_indices is None else tl.load(state_indices + i_n)
    if cu_seqlens is None:
        i_b, bos, eos = i_n, 0, 1
    else:
        i_b, bos, eos, _ = sequence_bounds(i_n, cu_seqlens, T, 1)
        zero_padding(address_4d(y, 0, i_h, 0, offs_p), y[3], mask_p, cu_seqlens, i_n, num_seqs, T)
        if (eos == bos) | (eos - bos > max_length):
            return
    mask = mask_p[:, None] & mask_n[None, :]
    own, in_pool = address_4d(states, slot, i_h, offs_p[:, None], offs_n[None, :]), (slot >= 0) & (slot < num_slots)
    b_h = load_float(own, mask & in_pool)
    # Where they are scalars, a thread takes one exponential, and not one for each of its entries.
    if TIED:
        offs_dt, mask_dt = 0, True
        b_A = tl.load(address_3d(A, i_h, 0, 0)).to(tl.float32)
    else:
        offs_dt, mask_dt = offs_p, mask_p
        b_A = load_float(address_3d(A, i_h, offs_p[:, None], offs_n[None, :]), mask)

    for i_t in range(bos, eos):
        b_x = load_float(address_4d(x, i_b, i_h, i_t, offs_p), mask_p)
        b_B = load_float(address_4d(B, i_b, i_h // G, i_t, offs_n), mask_n)
        b_C = load_float(address_4d(C, i_b, i_h // G, i_t, offs_n), mask_n)
        b_dt = load_float(address_4d(dt, i_b, i_h, i_t, offs_dt), mask_dt)
        if dt_bias is not None:
            b_dt += load_float(address_2d(dt_bias, i_h, offs_dt), mask_dt)
        if SOFTPLUS:
            b_dt = softplus(b_dt)
        if cu_seqlens is not None:
            b_dt = tl.where(eos - bos > 1, clamp(b_dt, dt_min, dt_max), b_dt)
        b_h *= precise_decay_of(b_A * (b_dt if TIED else b_dt[:, None]))
        b_h = tl.fma((b_dt * b_x)[:, None], b_B[None, :], b_h)
        b_y = tl.sum(tl.where(mask_n[None, :], b_h * b_C[None, :], 0.0), 1)
        if D is not None:
            b_y += load_float(address_2d(D, i_h, offs_p), mask_p) * b_x
        if z is not None:
            b_z = load_float(address_4d(z, i_b, i_h, i_t, offs_p), mask_p)
            b_y *= b_z * sigmoid(b_z, False)[0]
        tl.store(address_4d(y, i_b, i_h, i_t, offs_p), b_y, mask_p)
    tl.store(own, b_h, mask & in_pool)
