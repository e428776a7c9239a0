"""Launches of the linear kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING, gating_arguments
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.gemm.dense.tiled import Layer, multiply_gated
from opweld.custom_ops.gemm.linear import config, kernels
from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, norm_argument, normed_apart
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision


def fused_linear(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *norm: Any
) -> None:
    _project([out], [(weight, bias)], x, norm_argument(*norm), residual=residual)


def fused_qkv(outs: tuple[Tensor, Tensor, Tensor], x: Tensor, *rest: Any) -> None:
    layers = [(weight, bias) for weight, bias in zip(rest[:3], rest[3:6], strict=True) if weight is not None]
    _project(outs[: len(layers)], layers, x, norm_argument(*rest[6:]))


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
    if x.numel() <= config.MOST_ROWS * inputs or out.numel() == 0:
        _project([out], [gate], x, norm, up=up, gating=gating)
    else:
        multiply_gated(out, normed_apart(x, norm).reshape(-1, inputs), gate, up, gating)


def linear_swiglu(out: Tensor, x: Tensor, weight: Tensor) -> None:
    fused_gate_up(out, x, *weight.tensor_split(2), None, None, "silu", 1.0, None, 0.0, *NO_NORM)


def multiply_few_rows(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    _project([out], [(weight, bias)], x, NO_NORM, activation=activation, is_matmul=True)


def _project(
    outs: Sequence[Tensor],
    layers: Sequence[Layer],
    x: Tensor,
    norm: Norm,
    residual: Tensor | None = None,
    up: Layer | None = None,
    gating: dict[str, Any] = NO_GATING,
    activation: str | None = None,
    is_matmul: bool = False,
) -> None:
    """Unlike a layer's, the inputs of `matmul` can be a length that varies, and its TF32 would have to be rounded."""
    if not any(out.numel() for out in outs):
        return
    gpu, inputs, widths = device_info(x.device), x.shape[-1], [weight.shape[0] for weight, _ in layers]
    rows = x.numel() // inputs
    transposed = is_matmul and layers[0][0].stride(0) == 1 and layers[0][0].stride(1) > 1
    if transposed:
        tiles = config.transposed_tiles(gpu, x.dtype, rows, widths[0])
    else:
        tiles = config.tiles_of(gpu, x.dtype, rows, inputs, sum(widths), gated=up is not None)
    if tiles.rows > 1:
        x, norm = normed_apart(x, norm), NO_NORM
    prefetched = 1 if transposed else min(tiles.prefetched_bytes, inputs * x.element_size())
    launch(
        kernels.project,
        ceil_div(rows, tiles.rows) * sum(ceil_div(width, tiles.outputs) for width in widths),
        x.device,
        outs=tuple(outs),
        layers=tuple(map(_layer_argument, layers)),
        up=up and _layer_argument(up),
        x=strided_rows(x, inputs),
        norm=norm,
        residual=strided_rows(residual, widths[0]),
        row_count=rows,
        input_count=inputs if is_matmul else None,
        early_programs=0 if transposed else gpu.num_sms,
        **gating,
        UNGATED_ACTIVATION=activation,
        LAYERS=len(layers),
        INPUTS=None if is_matmul else inputs,
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        DEPTH=tiles.depth,
        SLICES=tiles.warps,
        PREFETCHES=power_of_two_above(ceil_div(prefetched, tiles.prefetch_step_bytes)),
        PREFETCH_STEP=tiles.prefetch_step_bytes // x.element_size(),
        PRECISION="ieee" if is_matmul and x.dtype == torch.float32 else dot_precision(x.dtype),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **pdl_options(gpu),
    )


def _layer_argument(layer: Layer) -> tuple[Any, ...]:
    weight, bias = layer
    return *(strided(weight) or ()), contiguous(bias), weight.shape[0]
