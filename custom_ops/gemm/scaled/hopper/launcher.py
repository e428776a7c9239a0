"""The launch of the scaled GEMM by warpgroups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.hopper.descriptors import descriptor
from opweld.custom_ops.common.tiles import tma_can_read
from opweld.custom_ops.gemm.dense.epilogue import Extension
from opweld.custom_ops.gemm.scaled.config import RANK_STEP, Tiling
from opweld.custom_ops.gemm.scaled.hopper import kernel
from opweld.custom_ops.gemm.scaled.operands import Layer, Scaled
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import contiguous, launch, strided
from opweld.fake_impls.quantize import SCALE_BLOCK

# A row number, with a tile past it, must fit in 32 bits.
_MAX_ROWS = 1 << 30


def fits(x: Scaled, layers: Sequence[Layer], dtype: torch.dtype) -> bool:
    """Triton stores in vectors only where it knows a row's length for a multiple of 16."""
    is_whole = all(layer.width % 16 == 0 for layer in layers) and len(x.codes) <= _MAX_ROWS
    are_alike = len({(layer.by_blocks, _scale_strides(layer), _bias_form(layer)) for layer in layers}) == 1
    is_dense = all(each is None or each.shape[-1] == 1 or each.stride(-1) == 1 for layer in layers for each in layer)
    readable = tma_can_read(x.codes, *(layer.codes for layer in layers))
    return dtype != torch.float32 and is_whole and are_alike and is_dense and readable


def multiply(
    outs: Sequence[Tensor],
    x: Scaled,
    layers: Sequence[Layer],
    extension: Extension | None,
    tiling: Tiling,
    num_tiles: int,
    **shared: Any,
) -> None:
    """`layers` has a gate's up layer too."""
    weights = [*(descriptor(layer.codes, tiling.piece_n, SCALE_BLOCK) for layer in layers), None, None]
    bias = layers[0].bias
    launch(
        kernel.scaled_by_warpgroups,
        min(num_tiles, device_info(x.codes.device).num_sms),
        x.codes.device,
        outs=tuple(outs),
        x=descriptor(x.codes, tiling.block_m, SCALE_BLOCK),
        x_scales=strided(contiguous(x.scales) if tiling.x_by_blocks and x.scales.stride(1) != 1 else x.scales),
        **{f"weight_{index}": weights[index] for index in range(3)},
        low=extension and descriptor(extension[0], tiling.block_m, RANK_STEP),
        factors=extension and descriptor(extension[1], tiling.piece_n, RANK_STEP),
        weight_scales=tuple(layer.scales for layer in layers),
        scale_strides=_scale_strides(layers[0]),
        biases=None if bias is None else tuple(layer.bias for layer in layers),
        bias_stride=None if bias is None else bias.stride(0),
        widths=tuple(layer.width for layer in layers[: tiling.layers]),
        T=tiling,
        num_warps=4,
        **shared,
    )


def _scale_strides(layer: Layer) -> tuple[int, ...]:
    return (strided(layer.scales) or ())[1:3]


def _bias_form(layer: Layer) -> object:
    return None if layer.bias is None else (layer.bias.dtype, (strided(layer.bias) or ())[1])
