"""The causal convolution of [B, D, T] by W taps. A program owns BLOCK_D channels of a span of one sequence's tokens.

The history is what Mamba and flash-linear-attention call the conv state.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import value_and_slope
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tiles import address_3d
from opweld.custom_ops.common.varlen import find_seq_idx
from opweld.custom_ops.linear_attention.conv.window import (
    apply_filter,
    load_filter,
    load_positions,
    load_tokens,
    load_window,
    slide,
)
from opweld.custom_ops.linear_attention.varlen import load_bound, zero_padding


@triton.jit
def locate_span(
    D: tl.tensor, T: tl.tensor, span: tl.tensor, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's sequence, its first token and its channels."""
    num_pid_d, num_spans = tl.cdiv(D, BLOCK_D), (T - 1) // span + 1
    pid_t = tl.program_id(0) // num_pid_d
    offs_d = (tl.program_id(0) % num_pid_d).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)
    return (pid_t // num_spans).to(tl.int64), (pid_t % num_spans).to(tl.int64) * span, offs_d


@triton.jit(do_not_specialize=["T", "span", "state_len", "num_seqs", "num_slots"])
def causal_conv1d_forward(
    out: tl.tensor,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    history: tl.tuple,
    positions: tl.tensor,
    state_indices: tl.tensor,
    steps: tl.tensor,
    cu_seqlens: tl.tensor,
    D: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    num_seqs: tl.tensor,
    num_slots: tl.tensor,
    state_len: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    ONE_DENSE_TILE: tl.constexpr,
    W: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With BLOCK_STATE, the history is updated that many columns at a time, and a span is a whole sequence.

    With `cu_seqlens`, a program has the first span of a varlen sequence, and puts all its tokens through the history.
    The batch stride of x is then one token, so that a sequence's first token serves as its index in the batch.
    """
    i_b, start_t, offs_d = locate_span(D, T, span if cu_seqlens is None else T, BLOCK_D)
    mask = offs_d < D
    if ONE_DENSE_TILE:  # As constants, these let a channel's history be stored in one instruction.
        history, state_len = (history[0], history[1], BLOCK_STATE, 1), BLOCK_STATE
    if BLOCK_STATE is not None:
        prefetch(weight + tl.minimum(offs_d, D - 1) * W, USE_GDC)
        if state_indices is None:
            prefetch(address_3d(history, i_b, tl.minimum(offs_d, D - 1), 0), USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    slot, state_mask, num_steps = i_b, mask, T
    if steps is not None:
        num_steps = tl.minimum(tl.maximum(tl.load(steps + i_b), 0), T)
    if state_indices is not None:
        slot = tl.load(state_indices + i_b)
        state_mask = mask & (slot >= 0) & (slot < num_slots)
    length, tokens_apart = T, T
    if cu_seqlens is not None:
        bos, eos = load_bound(cu_seqlens, i_b, T), load_bound(cu_seqlens, i_b + 1, T)
        zero_padding(out + offs_d, D, mask, cu_seqlens, i_b, num_seqs, T)
        if bos >= eos:
            return
        i_b, tokens_apart, length, num_steps = bos.to(tl.int64), 1, eos - bos, eos - bos
    window = load_window(x, history, i_b, slot, offs_d, start_t, mask, state_mask, state_len, W)
    w, b = load_filter(weight, bias, offs_d, mask, W, BLOCK_W)

    end = tl.minimum(start_t + span, length)
    for token in range(start_t, end, BLOCK_T):
        count = tl.minimum(end - token, BLOCK_T).to(tl.int32)
        inputs = load_tokens(x, i_b, offs_d, token, count, mask, BLOCK_T)
        position = load_positions(positions, token, count, W, BLOCK_T)
        target = out + (i_b * tokens_apart + token) * D + offs_d
        for STEP in tl.static_range(BLOCK_T):
            window = slide(window, inputs[STEP])
            acc = apply_filter(window, w, b, position[STEP], W)
            tl.store(target, value_and_slope(acc, ACTIVATION)[0], mask & (count > STEP))
            target += D

    if BLOCK_STATE is not None:
        _shift_history(history, x, i_b, slot, offs_d, num_steps, state_mask, state_len, BLOCK_STATE)


@triton.jit
def _shift_history(
    history: tl.tuple,
    x: tl.tuple,
    i_b: tl.tensor,
    slot: tl.tensor,
    offs_d: tl.tensor,
    num_steps: tl.tensor,
    state_mask: tl.tensor,
    state_len: tl.tensor,
    BLOCK_STATE: tl.constexpr,
) -> None:
    """Columns move towards the start, so going up from there overwrites none that is still to be read."""
    surviving = tl.maximum(state_len - num_steps, 0).to(tl.int32)
    older = address_3d(history, slot, offs_d[:, None], num_steps)
    newer = address_3d(x, i_b, offs_d[:, None], num_steps - state_len)
    for start_state in range(0, state_len, BLOCK_STATE):
        offs_state = start_state + tl.arange(0, BLOCK_STATE)[None, :]
        mask = state_mask[:, None] & (offs_state < state_len)
        values = tl.load(older + offs_state.to(tl.int64) * history[3], mask & (offs_state < surviving), 0.0)
        values = tl.load(newer + offs_state.to(tl.int64) * x[3], mask & (offs_state >= surviving), values)
        tl.debug_barrier()  # Another thread may not yet have read what this one is about to overwrite.
        tl.store(address_3d(history, slot, offs_d[:, None], offs_state), values, mask)


@triton.jit(do_not_specialize=["T", "num_bounds"])
def find_positions(
    positions: tl.tensor,
    cu_seqlens: tl.tensor,
    T: tl.tensor,
    num_bounds: tl.tensor,
    W: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Each token's position in its sequence, up to W. Those outside `cu_seqlens` are a sequence at each end."""
    offs_t = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    bos = tl.load(cu_seqlens + find_seq_idx(cu_seqlens, num_bounds, offs_t), num_bounds > 0, 0)
    bos = tl.where(bos <= offs_t, tl.maximum(bos, 0), 0)
    tl.store(positions + offs_t, tl.minimum(offs_t - bos, W), offs_t < T)
