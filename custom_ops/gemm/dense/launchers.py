"""Which kernel each op goes to: the skinny GEMM for few rows, or the tiled one."""

from typing import Any

from torch import Tensor

from opweld.custom_ops.common.activations.glu import gating_arguments
from opweld.custom_ops.gemm.dense import config, skinny, tiled
from opweld.custom_ops.gemm.dense.operands import pair_up
from opweld.custom_ops.layers.norm.prologue import NO_NORM, norm_argument, normed_apart


def matmul(out: Tensor, input: Tensor, other: Tensor, bias: Tensor | None, activation: str | None) -> None:
    if out.numel() == 0:
        return
    input, weight = input if input.dim() > 1 else input[None], other.mT if other.dim() > 1 else other[None]
    if input.shape[-1] == 0:
        tiled.sum_splits(out, None, weight.shape[-2], bias, activation)
        return
    left, right, batch = pair_up(input, weight)
    (rows, depth), columns = left.shape[2:], right.shape[2]
    if batch == (1, 1) and left.base.numel() == rows * depth:  # Rows that broadcasting makes are no view of the input.
        input, weight = left.base, right.base[(0,) * (right.base.dim() - 2)]
        if columns == 1 and bias is None:  # A column of results lies in memory as a row would.
            input, weight, rows, columns = weight, input.reshape(rows, depth), 1, rows
        if config.streams_its_weight(out.dtype, rows, columns, depth):
            skinny.multiply([out], [(weight, bias)], input, NO_NORM, activation=activation, is_matmul=True)
            return
    tiled.multiply(out, left, right, bias, activation, batch)


def fused_linear(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *norm: Any
) -> None:
    skinny.multiply([out], [(weight, bias)], x, norm_argument(*norm), residual=residual)


def fused_qkv(outs: tuple[Tensor, Tensor, Tensor], x: Tensor, *rest: Any) -> None:
    layers = [(weight, bias) for weight, bias in zip(rest[:3], rest[3:6], strict=True) if weight is not None]
    skinny.multiply(outs[: len(layers)], layers, x, norm_argument(*rest[6:]))


def fused_gate_up(
    out: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    *rest: Any,
) -> None:
    gating, norm = gating_arguments(*rest[:4]), norm_argument(*rest[4:])
    gate, up, inputs = (gate_weight, gate_bias), (up_weight, up_bias), x.shape[-1]
    if x.numel() <= config.MAX_SKINNY_M * inputs or out.numel() == 0:
        skinny.multiply([out], [gate], x, norm, up=up, gating=gating)
    else:
        tiled.multiply_gated(out, normed_apart(x, norm).reshape(-1, inputs), gate, up, gating)


def linear_swiglu(out: Tensor, x: Tensor, weight: Tensor) -> None:
    fused_gate_up(out, x, *weight.tensor_split(2), None, None, "silu", 1.0, None, 0.0, *NO_NORM)
