"""The short causal convolution of linear attention, with one filter for each channel.

x is [B, C, T] and the weight is [C, W]. A history is [sequences, C, L]: the raw inputs before x, oldest first.
"""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, empty
from opweld.fake_impls.slots import check_slots

# The kernels keep a window of this many inputs in registers.
MAX_TAPS = 8


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    history: Tensor | None = None,
    activation: str | None = "silu",
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Depthwise causal convolution and its activation, after a history or within varlen sequences.

    This is not the signature of the causal-conv1d package, whose default is no activation.

    Args:
        x: [B, C, T]. It and the result's gradient are read fastest if they are stored as [B, T, C].
        weight, bias: [C, W] and [C]: a filter of up to 8 taps for each channel, whose last is on the current token.
        history: [B, C, L] in x's dtype, with `L >= W - 1`: the raw inputs before x, oldest first. It is only read.
            Zeros by default.
        activation: "silu" or None.
        cu_seqlens: The ascending bounds of sequences that lie end to end in a batch of 1, with no `history`. No window
            crosses a bound.

    Returns:
        [B, C, T], stored as [B, T, C].
    """
    _check_sequences("causal_conv1d", x, weight, bias, history, activation, cu_seqlens)
    return _empty_by_token(x)


def causal_conv1d_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of causal_conv1d for x, the weight, the bias and the history."""
    checks = _check_sequences("causal_conv1d_backward", x, weight, bias, history, activation, cu_seqlens)
    checks.tensor("grad", grad, shape=x.shape)
    grad_bias, grad_history = (absent(x) if given is None else empty(given) for given in (bias, history))
    return _empty_by_token(x), empty(weight), grad_bias, grad_history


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
    """`causal_conv1d` for a step of inference, which also updates the history in place.

    It gives the same bits as `causal_conv1d`, and has no gradients. Without `cu_seqlens`, it is fast for few tokens.

    Args:
        x: [B, C, T]. So is the result, which is stored as [B, T, C].
        history: [B, C, L] in x's dtype, with `L >= W - 1`, oldest first. It becomes the last L columns of itself
            followed by x.
        weight, bias: [C, W] and [C], for up to 8 taps.
        activation: "silu" or None.
        state_indices: [B]: each sequence's slot in a history of [slots, C, L]. Two sequences must not share one. A slot
            out of range, such as -1, reads as zeros and is not written.
        steps: [B]: the history takes in only so many of each sequence's tokens, clipped to between 0 and T. The result
            still covers all T. This is how speculative decoding drops refused tokens.
        cu_seqlens: [S + 1]: the ascending bounds of sequences of any lengths that lie end to end in a batch of 1, with
            no `steps`. `history` and `state_indices` then have S in place of B. An empty sequence leaves its slot
            alone. Tokens outside the bounds give zeros, whatever they hold.
    """
    checks = _check_filter("causal_conv1d_update", x, weight, bias, activation)
    slots = check_slots(checks, x.shape[0], state_indices, steps, cu_seqlens)
    _check_history(checks, history, x, weight, slots)
    checks.writable("history", history)
    return _empty_by_token(x)


def _empty_by_token(x: Tensor) -> Tensor:
    """A [B, C, T] tensor stored as [B, T, C], as the layers on both sides have it."""
    _, channels, length = x.shape
    return torch.empty_strided(x.shape, (length * channels, 1, channels), dtype=x.dtype, device=x.device)


def _check_filter(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, shape=("batch", "channels", "tokens"))
    checks.tensor("weight", weight, shape=(x.shape[1], "taps"))
    checks.between("the number of taps", weight.shape[1], 1, MAX_TAPS)
    checks.tensor("bias", bias, shape=x.shape[1:2])
    if activation not in ("silu", None):
        raise checks.refuse("activation", repr(activation), "'silu' or None")
    return checks


def _check_history(checks: Checks, history: Tensor | None, x: Tensor, weight: Tensor, slots: int | str) -> None:
    checks.tensor("history", history, (x.dtype,), (slots, x.shape[1], "columns"))
    if history is not None and history.shape[2] < weight.shape[1] - 1:
        needed = f"{weight.shape[1] - 1} or more for {weight.shape[1]} taps"
        raise checks.refuse("history's length", history.shape[2], needed)


def _check_sequences(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
) -> Checks:
    checks = _check_filter(op, x, weight, bias, activation)
    _check_history(checks, history, x, weight, x.shape[0])
    checks.tensor("cu_seqlens", cu_seqlens, INDICES, ("sequences + 1",))
    if cu_seqlens is not None and x.shape[0] != 1:
        raise checks.refuse("the batch size", x.shape[0], "1 with cu_seqlens, which packs sequences end to end")
    if cu_seqlens is not None and history is not None:
        raise checks.refuse("history", "given", "None with cu_seqlens")
    return checks
