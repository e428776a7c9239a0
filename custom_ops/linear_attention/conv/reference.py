"""The causal convolution in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.linear_attention.varlen import each_sequence
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    history: Tensor | None = None,
    activation: str | None = "silu",
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    length, taps, wide = x.shape[2], weight.shape[1], accumulator_dtype(x)
    earlier = x.new_zeros(*x.shape[:2], taps - 1) if history is None else history
    # Joined along the tokens of [B, T, C], so that the result lies in memory as the op's does.
    inputs = torch.cat([earlier.mT, x.mT], 1).to(wide)
    positions = None if cu_seqlens is None else _positions_in_sequences(cu_seqlens, length)
    acc = inputs.new_zeros(()) if bias is None else bias.to(wide)
    for tap, w in enumerate(weight.to(wide).unbind(1)):
        lag = taps - 1 - tap
        lagged = inputs.narrow(1, earlier.shape[2] - lag, length)
        if positions is not None:
            lagged = lagged.where(positions[:, None] >= lag, 0)
        acc = acc + w * lagged
    return (acc if activation is None else F.silu(acc)).to(x.dtype).mT


def causal_conv1d_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor | None, ...]:
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None) -> Tensor:
        return causal_conv1d(x, weight, bias, history, activation, cu_seqlens)

    return reference_gradients(forward, (x, weight, bias, history), (grad,))


def causal_conv1d_update(
    x: Tensor,
    history: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = "silu",
    state_indices: Tensor | None = None,
    steps: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    if cu_seqlens is not None:
        out = x.new_zeros(x.mT.shape).mT
        for own, slot in each_sequence(cu_seqlens, state_indices, x.shape[2]):
            index = int(slot)
            earlier = history[index : index + 1] if 0 <= index < len(history) else x.new_zeros(1, *history.shape[1:])
            out[:, :, own] = causal_conv1d_update(x[:, :, own], earlier, weight, bias, activation)
        return out
    slots, channels, columns = history.shape
    pool, chosen = history, None
    if state_indices is not None:
        # One more slot, of zeros, stands for all those that are out of range.
        pool = F.pad(history, (0, 0, 0, 0, 0, 1))
        chosen = state_indices.long().where((state_indices >= 0) & (state_indices < slots), slots)
    earlier = pool if chosen is None else pool[chosen]
    out, joined = causal_conv1d(x, weight, bias, earlier, activation), torch.cat([earlier, x], 2)
    if steps is None:
        latest = joined[:, :, x.shape[2] :]
    else:
        kept = steps.clamp(0, x.shape[2])[:, None, None] + torch.arange(columns, device=x.device)
        latest = joined.gather(2, kept.expand(-1, channels, -1))
    history.copy_(latest if chosen is None else pool.index_put((chosen,), latest)[:slots])
    return out


def _positions_in_sequences(cu_seqlens: Tensor, length: int) -> Tensor:
    tokens, starts = torch.arange(length, device=cu_seqlens.device), F.pad(cu_seqlens.long(), (1, 0))
    return tokens - starts[torch.searchsorted(starts[1:], tokens, right=True)]
