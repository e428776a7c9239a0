"""Mamba-2's layer in plain torch. For each token and head, with the B and C of the head's group:

    dt = clamp(softplus(dt + dt_bias), dt_min, dt_max)
    h = exp(dt * A) * h + dt * outer(x, B)
    y = h @ C + D * x

The recurrent form computes in float32. The chunked one multiplies matrices in the inputs' dtype, as attention does.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.linear_attention.delta.reference import LONG_SEQUENCE, STEEPEST_DECAY
from opweld.custom_ops.linear_attention.varlen import each_sequence
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype

_CHUNK_SIZE = 64


def ssm_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    return_final_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    wide = accumulator_dtype(x)
    dt = _time_steps(dt.to(wide), dt_bias, dt_softplus).clamp(dt_min, dt_max)
    log_decays = dt * A.to(wide)
    if seq_idx is not None:
        is_first = seq_idx != torch.cat((seq_idx[:, :1], seq_idx[:, :-1]), 1)
        log_decays = log_decays.masked_fill(is_first[..., None], STEEPEST_DECAY)
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    initial = dt.new_zeros(count, *x.shape[2:], B.shape[3]) if initial_states is None else initial_states.to(wide)
    if cu_seqlens is None:
        y, final = _by_chunks(x, dt, log_decays, B, C, D, initial)
    else:
        y, final = dt.new_zeros(x.shape), initial.clone()
        for index, (bos, eos) in enumerate(itertools.pairwise(cu_seqlens.clamp(0, x.shape[1]).tolist())):
            own = (slice(None), slice(bos, eos))
            state = initial[index, None]
            y[own], final[index, None] = _by_chunks(x[own], dt[own], log_decays[own], B[own], C[own], D, state)
    return y.to(x.dtype), final if return_final_states else None


def ssm_chunk_scan_backward(
    grad: Tensor,
    grad_final_states: Tensor | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
) -> tuple[Tensor | None, ...]:
    def forward(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *optional: Tensor | None) -> object:
        D, dt_bias, state = optional
        return ssm_chunk_scan(x, dt, A, B, C, D, dt_bias, state, seq_idx, cu_seqlens, dt_softplus, dt_min, dt_max, True)

    return reference_gradients(forward, (x, dt, A, B, C, D, dt_bias, initial_states), (grad, grad_final_states))


def ssm_varlen_update(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor | None = None,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float = 0.0,
    dt_max: float | None = None,
) -> Tensor:
    y, T, wide = x.new_zeros(x.shape), x.shape[1], accumulator_dtype(x)
    dt, A = _time_steps(dt.to(wide), dt_bias, dt_softplus), A.to(wide)
    for own, slot in each_sequence(cu_seqlens, state_indices, T):
        length, state = own.stop - own.start, _read_pool(states, slot, wide)
        steps = dt[:, own] if length == 1 else dt[:, own].clamp(dt_min, dt_max)
        if length >= LONG_SEQUENCE and len(cu_seqlens) - 1 < T:
            y[:, own], state = _by_chunks(x[:, own], steps, steps * A, B[:, own], C[:, own], D, state)
        else:
            skip = None if D is None else D[:, None]
            for t, step in enumerate(steps[..., None].unbind(1), own.start):
                y[:, t], state = one_token(x[:, t], step, A[:, None, None], B[:, t], C[:, t], skip, state)
        _write_pool(states, slot, state)
    return y


def selective_state_update(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    wide = accumulator_dtype(x)
    slots = torch.arange(len(x), device=x.device) if state_batch_indices is None else state_batch_indices
    dt = _time_steps(dt.to(wide), dt_bias, dt_softplus)
    y, final = one_token(x, dt, A.to(wide), B, C, D, _read_pool(state, slots, wide))
    _write_pool(state, slots, final)
    return (y if z is None else y * F.silu(z.to(wide))).to(x.dtype)


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _read_pool(states: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """A slot out of range reads as zeros, and is not written."""
    in_pool = (slots >= 0) & (slots < len(states))
    read = states.new_zeros(len(slots), *states.shape[1:], dtype=dtype)
    read[in_pool] = states[slots[in_pool]].to(dtype)
    return read


def _write_pool(states: Tensor, slots: Tensor, new: Tensor) -> None:
    in_pool = (slots >= 0) & (slots < len(states))
    states[slots[in_pool]] = new[in_pool].to(states.dtype)


def _for_each_head(by_group: Tensor, heads: int) -> Tensor:
    return by_group.repeat_interleave(heads // by_group.shape[1], dim=1)


def one_token(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, h: Tensor
) -> tuple[Tensor, Tensor]:
    """dt and D broadcast to x, which is [batch, heads, P], and A to the state."""
    x = x.to(h.dtype)
    B, C = (_for_each_head(each.to(h.dtype), x.shape[1])[:, :, None] for each in (B, C))
    h = (dt[..., None] * A).exp() * h + (dt * x)[..., None] * B
    y = (h * C).sum(3)
    return y if D is None else y + D.to(h.dtype) * x, h


def _by_chunks(
    x: Tensor, dt: Tensor, log_decays: Tensor, B: Tensor, C: Tensor, D: Tensor | None, h: Tensor
) -> tuple[Tensor, Tensor]:
    dtype, wide, heads = x.dtype, h.dtype, x.shape[2]

    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left.to(dtype) @ right.to(dtype)).to(wide)

    ys, x = [], x.to(wide)
    tokens = (x, dt[..., None], log_decays.clamp(min=STEEPEST_DECAY)[..., None], B.to(wide), C.to(wide))
    chunks = (each.transpose(1, 2).split(_CHUNK_SIZE, dim=2) for each in tokens)
    for b_x, b_dt, b_a, b_B, b_C in zip(*chunks, strict=True):
        c, c_last = b_a.cumsum(2), b_a.sum(2, keepdim=True)
        weights = (_for_each_head(product(b_C, b_B.mT), heads) * (c - c.mT).tril().exp() * b_dt.mT).tril()
        ys.append(c.exp() * product(_for_each_head(b_C, heads), h.mT) + product(weights, b_x))
        h = c_last.exp() * h + product(((c[:, :, -1:] - c).exp() * b_dt * b_x).mT, _for_each_head(b_B, heads))
    y = torch.cat(ys, dim=2).transpose(1, 2)
    return y if D is None else y + D.to(wide)[:, None] * x, h
