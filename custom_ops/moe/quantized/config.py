"""Tiles of the quantised grouped GEMM."""

import torch

from opweld.custom_ops.gemm.quantized.config import FEW_ROWS, FLOAT32_TILES, Tiles, many_row_tiles, sliced_tiles
from opweld.custom_ops.gemm.quantized.source import Format
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div


def expert_tiles(gpu: DeviceInfo, dtype: torch.dtype, format: Format, pairs: int, experts: int) -> Tiles:
    """They grow with an expert's mean load, since each expert pads its last tile."""
    if dtype == torch.float32:
        return FLOAT32_TILES
    load = ceil_div(pairs, experts)
    if load <= FEW_ROWS // 2:
        return sliced_tiles(format, 2 * load, slices=8 // format.in_word)
    return many_row_tiles(gpu, format, 3 * load // 2)
