"""Launches of the convolution kernels."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.layers.norm.launchers import sum_partials
from opweld.custom_ops.linear_attention.conv import backward, config, forward
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty


def causal_conv1d(out: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
    if x.numel() == 0:
        return
    gpu, (batch, D, T) = device_info(x.device), x.shape
    tiles = config.forward_tiles(gpu, batch, D, T, weight.shape[1], x.element_size())
    launch(
        forward.causal_conv1d_forward,
        _num_spans(x, tiles) * ceil_div(D, tiles.block_d),
        x.device,
        out=out,
        state_indices=None,
        steps=None,
        cu_seqlens=None,
        num_seqs=None,
        num_slots=batch,
        BLOCK_STATE=None,
        ONE_DENSE_TILE=False,
        **_operands(tiles, x, weight, *rest),
        **pdl_options(gpu),
    )


def causal_conv1d_update(
    out: Tensor,
    x: Tensor,
    history: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state_indices: Tensor | None,
    steps: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    """Only the first W - 1 tokens of a varlen sequence see past its start.

    So the whole row is convolved as one sequence, in parallel over its tokens. Then a program for each sequence puts
    those tokens right. It alone reads and writes that history.
    """
    gpu, (batch, D, T) = device_info(x.device), x.shape
    num_seqs = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if x.numel() == 0 or num_seqs == 0:
        out.zero_()
        return
    pool = history if history.numel() else None
    if cu_seqlens is not None:
        tiles = config.varlen_update_tiles(gpu, num_seqs, D, T, weight.shape[1])
        if tiles.span < T:
            causal_conv1d(out, x, weight, bias, None, activation, None)
    elif pool is not None:
        tiles = config.whole_sequence_tiles(gpu, batch, D, T)
    else:
        causal_conv1d(out, x, weight, bias, None, activation, None)
        return
    operands = _operands(tiles, x, weight, bias, pool, activation, None)
    if cu_seqlens is not None:
        _, _, stride_d, stride_t = operands["x"]
        operands["x"] = (x, stride_t, stride_d, stride_t)
    block_state = None if pool is None else min(power_of_two_above(pool.shape[2]), config.MAX_BLOCK_STATE)
    launch(
        forward.causal_conv1d_forward,
        num_seqs * ceil_div(D, tiles.block_d),
        x.device,
        out=out,
        state_indices=contiguous(state_indices),
        steps=contiguous(steps),
        cu_seqlens=contiguous(cu_seqlens),
        num_seqs=None if cu_seqlens is None else num_seqs,
        num_slots=history.shape[0],
        BLOCK_STATE=block_state,
        ONE_DENSE_TILE=history.shape[2] == block_state and history.stride()[1:] == (block_state, 1),
        **operands,
        **pdl_options(gpu),
    )


def causal_conv1d_backward(
    outputs: tuple[Tensor, Tensor, Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    *rest: Any,
) -> None:
    grad_x, grad_weight, grad_bias, grad_history = outputs
    if x.numel() == 0:
        for output in outputs:
            output.zero_()
        return
    (batch, D, T), W = x.shape, weight.shape[1]
    if history is not None and history.shape[2] >= W:
        grad_history.zero_()  # The kernel writes only the columns that a window reaches.
    tiles = config.backward_tiles(device_info(x.device), batch, D, T, W, x.element_size())
    num_spans = _num_spans(x, tiles)
    weight_partials = empty(x, (num_spans, D * W), torch.float32)
    bias_partials = None if bias is None else empty(x, (num_spans, D), torch.float32)
    launch(
        backward.causal_conv1d_backward,
        num_spans * ceil_div(D, tiles.block_d),
        x.device,
        grad_x=grad_x,
        grad_history=None if history is None else grad_history,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        grad=strided(grad),
        maxnreg=config.MAX_BACKWARD_REGISTERS,
        **_operands(tiles, x, weight, bias, history, *rest),
    )
    sum_partials(grad_weight, weight_partials)
    if bias_partials is not None:
        sum_partials(grad_bias, bias_partials)


def _num_spans(x: Tensor, tiles: config.ConvTiles) -> int:
    """The spans of all the sequences."""
    return x.shape[0] * ceil_div(x.shape[2], tiles.span)


def _operands(
    tiles: config.ConvTiles,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None,
) -> dict[str, Any]:
    """The arguments that forward and backward both take."""
    W = weight.shape[1]
    return {
        "x": strided(x),
        "weight": contiguous(weight),
        "bias": contiguous(bias),
        "history": strided(history),
        "positions": None if cu_seqlens is None else _positions(cu_seqlens, x.shape[2], W),
        "D": x.shape[1],
        "T": x.shape[2],
        "span": tiles.span,
        "ACTIVATION": activation,
        "state_len": 0 if history is None else history.shape[2],
        "W": W,
        "BLOCK_W": power_of_two_above(W),
        "BLOCK_D": tiles.block_d,
        "BLOCK_T": tiles.block_t,
        "num_warps": tiles.num_warps,
    }


def _positions(cu_seqlens: Tensor, T: int, W: int) -> Tensor:
    positions, num_bounds = empty(cu_seqlens, (T,), torch.int32), cu_seqlens.shape[0]
    launch(
        forward.find_positions,
        ceil_div(T, config.SEARCHED_TOKENS),
        positions.device,
        positions=positions,
        cu_seqlens=contiguous(cu_seqlens),
        T=T,
        num_bounds=num_bounds,
        W=W,
        BLOCK_T=config.SEARCHED_TOKENS,
    )
    return positions
