"""Mamba-2's scan and its decode step, with the signatures of mamba_ssm."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld import custom_ops  # noqa: F401  (registers the ops)
from opweld.fake_impls.checks import Checks

_ops = torch.ops.opweld


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Mamba-2's scan over whole sequences, with gradients, and with mamba_ssm's signature.

    Each head has a state h of [P, N]. A token decays it and writes to it, `h = exp(dt * A) * h + dt * outer(x, B)`, and
    reads it, `y = h @ C + D * x`.

    It works on chunks of up to 64 tokens. A NaN or an infinity can spoil all of its chunk, earlier tokens included.

    Args:
        x: [batch, T, heads, P].
        dt: [batch, T, heads]. The time step is `dt + dt_bias`, through a softplus if `dt_softplus`, and then clamped
            to `dt_limit`.
        A, dt_bias: [heads]. A is negative.
        B, C: [batch, T, groups, N] in x's dtype, with N up to 256. Consecutive heads share a group.
        chunk_size: Accepted and not needed. The kernels choose their own chunks.
        D: [heads], or [heads, P], which is applied in torch.
        z: Shaped as x. The result is multiplied by its SiLU, in torch.
        initial_states: [sequences, heads, P, N]. Zeros by default.
        seq_idx: [batch, T]. The state is forgotten wherever it changes. A NaN is not.
        cu_seqlens: The bounds of sequences that lie end to end in a batch of 1, on the device. Unlike in mamba_ssm,
            they keep the sequences apart without `seq_idx`, and each has an initial state of its own. Tokens outside
            the bounds give zeros.
        return_final_states: Also returns each row's last state, in float32.
        return_varlen_states: Also returns that of each sequence in `cu_seqlens`.

    Returns:
        y, which is shaped as x. If states are asked for, `(y, final states, varlen states)` without the others.
    """
    checks = Checks("mamba_chunk_scan_combined", x.device)
    checks.tensor("z", z, shape=x.shape)
    if return_varlen_states and cu_seqlens is None:
        raise checks.refuse("cu_seqlens", None, "given with return_varlen_states")
    by_channel = D if D is not None and D.dim() == 2 else None
    checks.tensor("D", by_channel, shape=x.shape[2:])
    least, most = dt_limit
    if not least <= most:
        raise checks.refuse("dt_limit", dt_limit, "a lower limit and then an upper one")
    tensors = (D if by_channel is None else None, dt_bias, initial_states, seq_idx, cu_seqlens)
    steps = (dt_softplus, least, None if most == math.inf else most)
    y, states = _ops.ssm_chunk_scan(x, dt, A, B, C, *tensors, *steps, return_final_states or return_varlen_states)
    if by_channel is not None:
        y = y + by_channel * (x if cu_seqlens is None else _within(x, cu_seqlens))
    if z is not None:
        y = y * F.silu(z if cu_seqlens is None else _within(z, cu_seqlens))
    results = [y.to(x.dtype)]
    if return_final_states:
        results.append(states if cu_seqlens is None else states[-1:])
    if return_varlen_states:
        results.append(states)
    return tuple(results) if len(results) > 1 else results[0]


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One decode step of Mamba or Mamba-2, which updates `state` in place, with mamba_ssm's signature.

    The recurrence is that of `mamba_chunk_scan_combined`, in float32 and with no limits on the time step. It has no
    gradients. With a state of [batch, P, N], all the other arguments lack their heads or groups too.

    Args:
        state: [batch, heads, P, N], with N up to 256.
        x, z: [batch, heads, P].
        dt: [batch, heads, P].
        A: [heads, P, N]. If it, dt and dt_bias are expanded from one value for each head, or have sizes of 1 there, a
            head's decay is computed once.
        B, C: [batch, groups, N].
        D, dt_bias: [heads, P].
        state_batch_indices: [batch]: each sequence's slot in a state of [slots, heads, P, N]. Two sequences must not
            share one. A slot out of range, such as -1, reads as zeros and is not written.

    Returns:
        y, with x's shape and dtype.
    """
    if state.dim() != 3:
        return _ops.selective_state_update(x, dt, A, B, C, state, D, z, dt_bias, dt_softplus, state_batch_indices)
    x, dt, B, C, state = (each.unsqueeze(1) for each in (x, dt, B, C, state))
    D, dt_bias = (None if each is None else each[None] for each in (D, dt_bias))
    z = None if z is None else z.unsqueeze(1)
    return selective_state_update(state, x, dt, A[None], B, C, D, z, dt_bias, dt_softplus, state_batch_indices)[:, 0]


def _within(tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
    """With zeros outside the sequences."""
    places = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None]
    return tokens.where((places >= cu_seqlens[0]) & (places < cu_seqlens[-1]), 0)
