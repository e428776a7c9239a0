"""The launch of the layers that multiply by warpgroups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tma_can_read
from opweld.custom_ops.gemm.dense.epilogue import Epilogue, Layer
from opweld.custom_ops.gemm.dense.hopper import config, kernel
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch

# A row number, with a tile past it, must fit in 32 bits.
_MAX_ROWS = 1 << 30


def fits(x: Tensor, layers: Sequence[Layer]) -> bool:
    """Triton stores in vectors only where it knows a row's length for a multiple of 16."""
    weights, biases = zip(*layers, strict=True)
    is_whole = all(weight.shape[0] % 16 == 0 for weight in weights) and x.shape[0] <= _MAX_ROWS
    is_narrow = x.dtype != torch.float32 and all(bias is None or bias.dtype == x.dtype for bias in biases)
    return is_whole and is_narrow and tma_can_read(x, *weights)


def multiply(outs: Sequence[Tensor], layers: Sequence[Layer], x: Tensor, epilogue: Epilogue) -> None:
    gpu, (M, K), widths = device_info(x.device), x.shape, [weight.shape[0] for weight, _ in layers]
    parts, operands = (1, layers) if epilogue.up is None else (2, [*layers, epilogue.up])
    shared = {
        **_numbered("out", outs),
        **_numbered("bias", [contiguous(bias) for _, bias in operands]),
        **_numbered("N", [*widths, 0, 0]),
        **epilogue.residual_arguments(outs[0]),
        **epilogue.function,
        **pdl_options(gpu),
    }
    for tiles, first_row, end_row, num_tiles in config.bands_of(gpu, M, widths, K, parts):
        block_n = tiles.block_n // parts
        weights = [_descriptor(weight, block_n, tiles.block_k) for weight, _ in operands]
        launch(
            kernel.linear_by_warpgroups,
            min(num_tiles, gpu.num_sms),
            x.device,
            x=_descriptor(x, tiles.block_m, tiles.block_k),
            **_numbered("weight", weights),
            first_row=first_row,
            M=end_row,
            num_tiles=num_tiles,
            k_tiles=ceil_div(K, tiles.block_k),
            T=config.Tiling(len(layers), parts, tiles.block_m, block_n, tiles.block_k, tiles.stages, tiles.group_m),
            num_warps=4,
            **shared,
        )


def _numbered(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """Triton 3.6 takes no descriptor within a tuple, and mishandles a None there."""
    return {f"{name}_{index}": value for index, value in enumerate([*values, None, None][:3])}


def _descriptor(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = NVMMASharedLayout(min(2 * columns, 128), 16)
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), [rows, columns], layout)
