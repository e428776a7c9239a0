"""Which kernel each op goes to: the skinny GEMM for few rows, and for more the one by warpgroups or the tiled one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opweld.custom_ops.common.activations.glu import gating_arguments
from opweld.custom_ops.gemm.dense import config, skinny, tiled
from opweld.custom_ops.gemm.dense.epilogue import Epilogue, Layer
from opweld.custom_ops.gemm.dense.operands import pair_up
from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, norm_argument, normed_apart
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.gluon_internals import GLUON

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.gemm.dense.hopper import launcher as hopper


def matmul(out: Tensor, input: Tensor, other: Tensor, bias: Tensor | None, activation: str | None) -> None:
    if out.numel() == 0:
        return
    input, weight = input if input.dim() > 1 else input[None], other.mT if other.dim() > 1 else other[None]
    epilogue = Epilogue.of(activation)
    if input.shape[-1] == 0:
        tiled.split_k_reduce(out, None, weight.shape[-2], bias, epilogue)
        return
    a, b, batch = pair_up(input, weight)
    (M, K), N = a.shape[2:], b.shape[2]
    if batch == (1, 1) and a.base.numel() == M * K:  # Rows that broadcasting makes are no view of the input.
        input, weight = a.base, b.base[(0,) * (b.base.dim() - 2)]
        if N == 1 and bias is None:  # A column of results lies in memory as a row would.
            input, weight, M, N = weight, input.reshape(M, K), 1, M
        if config.is_skinny(out.dtype, M, N, K):
            skinny.multiply([out], [(weight, bias)], input, NO_NORM, epilogue, is_matmul=True)
            return
    tiled.multiply(out, a, b, bias, epilogue, batch)


def fused_linear(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> None:
    *norm, activation, gate, is_constant = rest
    project([out], [(weight, bias)], x, norm_argument(*norm), Epilogue.of(activation, residual, gate), is_constant)


def fused_qkv(outs: tuple[Tensor, Tensor, Tensor], x: Tensor, *rest: Any) -> None:
    layers = [(weight, bias) for weight, bias in zip(rest[:3], rest[3:6], strict=True) if weight is not None]
    project(outs[: len(layers)], layers, x, norm_argument(*rest[6:9]), Epilogue(), rest[9])


def fused_gate_up(out: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor, *rest: Any) -> None:
    gate, up = zip((gate_weight, up_weight), rest[:2], strict=True)
    project([out], [gate], x, norm_argument(*rest[6:9]), Epilogue(gating_arguments(*rest[2:6]), up), rest[9])


def linear_swiglu(out: Tensor, x: Tensor, weight: Tensor) -> None:
    half = weight.shape[0] // 2
    fused_gate_up(out, x, weight[:half], weight[half:], None, None, "silu", 1.0, None, 0.0, *NO_NORM, False)


def project(
    outs: Sequence[Tensor],
    layers: Sequence[Layer],
    x: Tensor,
    norm: Norm,
    epilogue: Epilogue,
    is_constant: bool = False,
) -> None:
    if not any(out.numel() for out in outs):
        return
    gpu, K = device_info(x.device), x.shape[-1]
    if x.numel() <= config.MAX_SKINNY_M * K:
        skinny.multiply(outs, layers, x, norm, epilogue, is_constant=is_constant)
        return
    rows = normed_apart(x, norm).reshape(-1, K)
    operands = [*layers, epilogue.up] if epilogue.up else layers
    splits = len(operands) == 1 and config.wants_split_k(gpu.num_sms, rows.shape[0], outs[0].shape[-1], K)
    if gpu.specializes_warps and not splits and hopper.fits(rows, operands):
        hopper.multiply(outs, layers, rows, epilogue)
        return
    for out, layer in zip(outs, layers, strict=True):
        if out.numel():
            tiled.multiply_layer(out, layer, rows, epilogue)
