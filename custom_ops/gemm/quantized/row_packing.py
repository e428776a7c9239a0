"""Between a weight's codes and scales and the bytes of a `RowLayout`, in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized.packing import FP8_NAN
from opweld.custom_ops.gemm.quantized.rounding import Rounded
from opweld.custom_ops.gemm.scaled.operands import Layer
from opweld.custom_ops.layers.quantize.reference import dequantized
from opweld.fake_impls.quantize import FORMATS, SCALE_BLOCK
from opweld.fake_impls.weight_layout import RowLayout


def _call_method(name: str, tensor: Tensor, *arguments: Any) -> Tensor:
    return getattr(tensor, name)(*arguments)


def views_of(
    data: Any, layout: RowLayout, outputs: int, inputs: int, call: Callable[..., Any] = _call_method
) -> tuple[Any, Any, Any]:
    """The codes, the scales, and the static scale of the input or None. `call` may emit these views into a graph."""
    rows, (height, width) = layout.rows(outputs), layout.scale_shape(outputs, inputs)
    codes = call("narrow", call("narrow", call("view", data, FORMATS[layout.format]), -2, 0, outputs), -1, 0, inputs)
    tail = call("narrow", call("view", data, torch.float32), -2, rows, layout.shape(outputs, inputs)[0] - rows)
    floats = call("flatten", tail, -2)
    scales = call("unflatten", call("narrow", floats, -1, 0, height * width), -1, (height, width))
    return codes, scales, call("select", floats, -1, -1) if layout.static else None


def layer_of(data: Tensor, layout: RowLayout, outputs: int, inputs: int, bias: Tensor | None) -> Layer:
    return Layer.of(*views_of(data, layout, outputs, inputs)[:2], bias)


def pack_rows(rounded: Rounded, static_scale: Tensor | None = None) -> tuple[Tensor, RowLayout]:
    """Of a matrix that has no `obstacle_to_rows`."""
    codes, scales = rounded.codes, rounded.scales.double()
    if rounded.global_scale is not None:
        scales = scales * rounded.global_scale.reshape(-1, 1)
    by_blocks = scales.shape[1] > 1
    layout = RowLayout("fp8-block128" if by_blocks else rounded.kind, static_scale is not None)
    data = codes.new_zeros(layout.shape(*codes.shape))
    code_view, scale_view, static_view = views_of(data, layout, *codes.shape)
    code_view.view(torch.uint8).copy_(codes ^ 0x80 if rounded.kind == "int8" else codes)
    scale_view.copy_(scales[::SCALE_BLOCK] if by_blocks else scales)
    if static_scale is not None:
        static_view.copy_(static_scale.reshape(()))
    return data, layout


def obstacle_to_rows(rounded: Rounded) -> str | None:
    """Why the 8-bit tensor cores cannot take this matrix."""
    if rounded.kind not in ("fp8", "int8") or rounded.zeros is not None:
        return "its weights are neither FP8 nor symmetric int8"
    scales = rounded.scales.double() * (1 if rounded.global_scale is None else rounded.global_scale.reshape(-1, 1))
    if scales.shape[1] == 1:
        return None
    if rounded.kind == "int8" or rounded.group_size != SCALE_BLOCK:
        return f"its weights have a scale for every {rounded.group_size} inputs"
    by_block = scales[::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK, 0)[: len(scales)]
    return None if torch.equal(scales, by_block) else "its scales do not lie on a grid of 128 x 128"


def rounded_of(data: Tensor, layout: RowLayout, outputs: int, inputs: int) -> Rounded:
    """The inverse of `pack_rows`."""
    codes, scales, _ = views_of(data.clone(memory_format=torch.contiguous_format), layout, outputs, inputs)
    if layout.format == "int8":
        return Rounded(codes.view(torch.uint8) ^ 0x80, "int8", scales)
    if layout.by_blocks:
        return Rounded(codes.view(torch.uint8), "fp8", scales.repeat_interleave(SCALE_BLOCK, 0)[:outputs], SCALE_BLOCK)
    return Rounded(codes.view(torch.uint8), "fp8", scales)


def rows_are_finite(data: Tensor, layout: RowLayout, outputs: int, inputs: int) -> bool:
    codes, scales, static_scale = views_of(data.contiguous(), layout, outputs, inputs)
    has_nan = layout.format != "int8" and (codes.view(torch.uint8) & FP8_NAN).amax() == FP8_NAN
    return not has_nan and all(each is None or each.isfinite().all() for each in (scales, static_scale))


def unpack_rows(data: Tensor, layout: RowLayout, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    codes, scales, _ = views_of(data.clone(memory_format=torch.contiguous_format), layout, outputs, inputs)
    return dequantized(codes, scales, dtype)
