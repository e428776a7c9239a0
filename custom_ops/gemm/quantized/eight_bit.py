"""Layers whose weights have a `RowLayout` round their activations to 8 bits too, where that is faster."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gating_arguments
from opweld.custom_ops.gemm.quantized.row_packing import layer_of, views_of
from opweld.custom_ops.gemm.quantized.source import aligned
from opweld.custom_ops.gemm.scaled.gemm import multiply, multiply_halves
from opweld.custom_ops.gemm.scaled.operands import Epilogue, Output, Scaled
from opweld.custom_ops.layers.quantize import launchers as quantize
from opweld.custom_ops.runtime.devices import device_info
from opweld.fake_impls.quantize import empty_rows
from opweld.fake_impls.weight_layout import RowLayout, parse_layout

MOST_WIDE_ROWS = 32
"""Up to so many rows, a product takes as long as reading its weights, and keeps its activations as they are."""
LACKS_FP8 = "this GPU has no FP8 tensor cores, which came with sm_89, so activations stay in 16 bits"

log = logging.getLogger("opweld")


def rounding_layout(name: str, x: Tensor) -> RowLayout | None:
    """The layout, if x is to be rounded. In float64 nothing is."""
    layout = parse_layout(name)
    if not isinstance(layout, RowLayout) or x.numel() <= MOST_WIDE_ROWS * x.shape[-1] or x.dtype == torch.float64:
        return None
    if layout.format != "int8" and not device_info(x.device).has_fp8:
        say_that_fp8_is_lacking()
        return None
    return layout


@functools.cache
def say_that_fp8_is_lacking() -> None:
    log.warning("opweld: %s", LACKS_FP8)


def static_scale_of(layout: RowLayout, weights: Sequence[Tensor], outputs: Sequence[int], inputs: int) -> Tensor | None:
    """Layers that share a launch take the largest of their scales, which calibration makes equal."""
    scales = (views_of(aligned(data), layout, width, inputs)[2] for data, width in zip(weights, outputs, strict=True))
    return functools.reduce(torch.maximum, scales) if layout.static else None


def project(
    outs: Sequence[Tensor],
    x: Tensor,
    layout: RowLayout,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    norm: Sequence[Any],
    residual: Tensor | None = None,
    gating: Sequence[Any] | None = None,
) -> None:
    """With `gating`, the weights are a gate and its up layer, or one that holds both."""
    K, is_joined = x.shape[-1], gating is not None and len(weights) == 1
    widths = [outs[0].shape[-1] * (1 + is_joined)] * len(weights) if gating else [out.shape[-1] for out in outs]
    format, static_scale = layout.activations, static_scale_of(layout, weights, widths, K)
    rows, (norm_weight, eps, weight_offset) = empty_rows(x, x.shape, format), norm
    if eps is None:
        quantize.quantize_rows(rows, x, format, static_scale)
    else:
        unmodulated = (None, None, None, None, 1.0, None)
        settings = (eps, False, norm_weight, None, weight_offset, False, *unmodulated, static_scale)
        quantize.norm_quantize((*rows, None), x, format, *settings)
    given = zip(weights, widths, [None] if is_joined else biases, strict=True)
    layers = [layer_of(aligned(data), layout, width, K, bias) for data, width, bias in given]
    if gating is None:
        multiply([*map(Output, outs)], Scaled(*rows), layers, Epilogue(residual=residual))
    elif is_joined:
        both = None if biases[0] is None and biases[1] is None else _joined(biases, outs[0])
        multiply_halves(Output(outs[0]), Scaled(*rows), layers[0]._replace(bias=both), gating)
    else:
        multiply([Output(outs[0])], Scaled(*rows), layers[:1], Epilogue(gating_arguments(*gating), layers[1]))


def _joined(biases: Sequence[Tensor | None], out: Tensor) -> Tensor:
    return torch.cat([out.new_zeros(out.shape[-1]) if bias is None else bias for bias in biases])[None]
