"""Launches of the marlin products."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized.launchers import multiply, write_dense
from opweld.custom_ops.gemm.quantized.source import Format, Plane, Source, aligned, whole_group
from opweld.fake_impls.checks import empty
from opweld.fake_impls.marlin import ACROSS, TILE_INTS, bits_of, strip_of
from opweld.fake_impls.weight_layout import TILE_INPUTS


def marlin_w4a16(
    out: Tensor,
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    format: str,
    batch_first: bool,
) -> None:
    if not batch_first:
        out, inputs = out.transpose(0, 1), inputs.transpose(0, 1)
    multiply([out], inputs, [_source(weights, scales, zeros, group_size, format)], [bias], out_strides=out.stride())


def marlin_w8a16(out: Tensor, inputs: Tensor, weights: Tensor, scales: Tensor, *rest: Any) -> None:
    marlin_w4a16(out, inputs, weights, scales, None, *rest)


def marlin_backward(
    grad_inputs: Tensor,
    grad: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    format: str,
    batch_first: bool,
) -> None:
    if not batch_first:
        grad_inputs, grad = grad_inputs.transpose(0, 1), grad.transpose(0, 1)
    dense = empty(grad, (len(weights), grad.shape[2], grad_inputs.shape[2]))
    write_dense(dense, _source(weights, scales, zeros, group_size, format))
    torch.bmm(grad, dense, out=grad_inputs)


def _source(weights: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, format: str) -> Source:
    bits, across, tile_bytes = bits_of(format), format.endswith(ACROSS), 4 * TILE_INTS
    (_, k_tiles, strips, _), strip = weights.shape, strip_of(bits)
    K, N = k_tiles * TILE_INPUTS, strips * strip

    def plane(tensor: Tensor, field_bits: int) -> Plane:
        row_bytes = tensor.shape[-1] * tensor.element_size()
        return Plane(0, tensor.shape[1:].numel() * tensor.element_size(), strip * field_bits // 8, row_bytes)

    scale_plane, by_channel = plane(scales, 8 * scales.element_size()), bits == 8 and group_size == -1 and not across
    described = Format(
        f"int{bits}",
        K,
        whole_group(N if across else K) if group_size == -1 else group_size,
        str(scales.dtype).removeprefix("torch."),
        codes=Plane(0, k_tiles * strips * tile_bytes, tile_bytes, strips * tile_bytes),
        scales=None if by_channel else scale_plane,
        zeros=None if zeros is None else plane(zeros, 4),
        channel_scales=scale_plane if by_channel else None,
        across=across,
    )
    codes = aligned(weights)
    return Source((codes, aligned(scales), codes if zeros is None else aligned(zeros)), described)
