"""Launches of the gated activation kernel."""

from typing import Any

from torch import Tensor

from opweld.custom_ops.common.activations.glu import gating_arguments
from opweld.custom_ops.layers.glu import config, kernels
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided_rows


def gated_activation(out: Tensor, gate: Tensor, up: Tensor, *gating: Any) -> None:
    _launch(out, None, None, gate, up, *gating)


def gated_activation_backward(
    outputs: tuple[Tensor, Tensor], grad: Tensor, gate: Tensor, up: Tensor, *gating: Any
) -> None:
    _launch(*outputs, grad, gate, up, *gating)


def _launch(out: Tensor, grad_up: Tensor | None, grad: Tensor | None, gate: Tensor, up: Tensor, *gating: Any) -> None:
    if gate.numel() == 0:
        return
    N = gate.shape[-1] if gate.dim() else 1
    M = gate.numel() // N
    block_m, block_n = config.tile_shape(N)
    launch(
        kernels.gated_activation,
        ceil_div(M, block_m) * ceil_div(N, block_n),
        gate.device,
        out=out,
        grad_up=grad_up,
        grad=strided_rows(grad, N),
        gate=strided_rows(gate, N),
        up=strided_rows(up, N),
        M=M,
        N=N,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        **gating_arguments(*gating),
    )
