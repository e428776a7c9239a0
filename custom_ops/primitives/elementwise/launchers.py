"""Launches of the elementwise kernel."""

import torch
from torch import Tensor

from opweld.custom_ops.common.matrices import Matrices, axes_of, merged
from opweld.custom_ops.primitives.elementwise import config, kernels
from opweld.custom_ops.primitives.elementwise.reference import alpha_in
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.conventions import FP8


def add(out: Tensor, input: Tensor, other: Tensor, alpha: float) -> None:
    _launch("add", out, input, other, alpha_in(out.dtype, alpha))


def activation(out: Tensor, input: Tensor, function: str) -> None:
    _launch(function, out, input)


def activation_backward(out: Tensor, grad: Tensor, input: Tensor, function: str) -> None:
    _launch(function, out, input, grad)


def transpose(out: Tensor, input: Tensor, dim0: int, dim1: int) -> None:
    if input.dtype in FP8:  # Before sm_89, Triton refuses even to move e4m3.
        out, input = out.view(torch.uint8), input.view(torch.uint8)
    _launch("copy", out, input.transpose(dim0, dim1))


def _launch(function: str, out: Tensor, x: Tensor, other: Tensor | None = None, alpha: float | None = None) -> None:
    if out.numel() == 0:
        return
    axes = axes_of(out.shape, out, x, other)
    *others, last = merged(axes) or axes
    matrices = Matrices.along(last, others)
    block_m, block_n = config.tile_shape(matrices, out.element_size())
    launch(
        kernels.elementwise,
        matrices.row_blocks(block_m) * ceil_div(last.size, block_n),
        out.device,
        **matrices.operands(out=out, x=x, other=other),
        sizes=matrices.sizes,
        alpha=alpha,
        FUNCTION=function,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=config.num_warps(block_m * block_n),
    )
