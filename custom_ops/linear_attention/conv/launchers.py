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
    gpu, (batch, width, length) = device_info(x.device), x.shape
    tiles = config.forward_tiles(gpu, batch, width, length, weight.shape[1], x.element_size())
    launch(
        forward.convolve,
        _runs(x, tiles) * ceil_div(width, tiles.channels),
        x.device,
        out=out,
        state_indices=None,
        steps=None,
        slots=batch,
        SHIFTED_COLUMNS=None,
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
) -> None:
    if x.numel() == 0:
        return
    if history.numel() == 0:
        causal_conv1d(out, x, weight, bias, None, activation, None)
        return
    gpu, (batch, width, length) = device_info(x.device), x.shape
    tiles = config.whole_sequence_tiles(gpu, batch, width, length)
    columns = min(power_of_two_above(history.shape[2]), config.MOST_SHIFTED_COLUMNS)
    launch(
        forward.convolve,
        batch * ceil_div(width, tiles.channels),
        x.device,
        out=out,
        state_indices=contiguous(state_indices),
        steps=contiguous(steps),
        slots=history.shape[0],
        SHIFTED_COLUMNS=columns,
        ONE_DENSE_TILE=history.shape[2] == columns and history.stride()[1:] == (columns, 1),
        **_operands(tiles, x, weight, bias, history, activation, None),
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
    (batch, width, length), taps = x.shape, weight.shape[1]
    if history is not None and history.shape[2] >= taps:
        grad_history.zero_()  # The kernel writes only the columns that a window reaches.
    tiles = config.backward_tiles(device_info(x.device), batch, width, length, taps, x.element_size())
    runs = _runs(x, tiles)
    weight_partials = empty(x, (runs, width * taps), torch.float32)
    bias_partials = None if bias is None else empty(x, (runs, width), torch.float32)
    launch(
        backward.convolve_backward,
        runs * ceil_div(width, tiles.channels),
        x.device,
        grad_x=grad_x,
        grad_history=None if history is None else grad_history,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        grad=strided(grad),
        maxnreg=config.MOST_BACKWARD_REGISTERS,
        **_operands(tiles, x, weight, bias, history, *rest),
    )
    sum_partials(grad_weight, weight_partials)
    if bias_partials is not None:
        sum_partials(grad_bias, bias_partials)


def _runs(x: Tensor, tiles: config.ConvTiles) -> int:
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
    taps = weight.shape[1]
    return {
        "x": strided(x),
        "weight": contiguous(weight),
        "bias": contiguous(bias),
        "history": strided(history),
        "reaches": None if cu_seqlens is None else _reaches(cu_seqlens, x.shape[2], taps),
        "width": x.shape[1],
        "length": x.shape[2],
        "span": tiles.span,
        "ACTIVATION": activation,
        "history_length": 0 if history is None else history.shape[2],
        "TAPS": taps,
        "PADDED_TAPS": power_of_two_above(taps),
        "CHANNELS": tiles.channels,
        "TOKENS": tiles.tokens,
        "num_warps": tiles.warps,
    }


def _reaches(cu_seqlens: Tensor, length: int, taps: int) -> Tensor:
    reaches, bound_count = empty(cu_seqlens, (length,), torch.int32), cu_seqlens.shape[0]
    launch(
        forward.find_reaches,
        ceil_div(length, config.SEARCHED_TOKENS),
        reaches.device,
        reaches=reaches,
        cu_seqlens=contiguous(cu_seqlens),
        length=length,
        bound_count=bound_count,
        halvings=bound_count.bit_length(),
        TAPS=taps,
        TOKENS=config.SEARCHED_TOKENS,
    )
    return reaches
