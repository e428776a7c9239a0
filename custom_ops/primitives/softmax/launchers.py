"""Launches of the softmax kernels."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.lookback import lookback_arguments
from opweld.custom_ops.common.matrices import Matrices, axes_of
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.primitives.softmax import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.checks import empty


def softmax(out: Tensor, input: Tensor, dim: int, dtype: torch.dtype | None) -> None:
    _launch(out, input, None, dim)


def softmax_backward(out: Tensor, grad: Tensor, output: Tensor, dim: int) -> None:
    _launch(out, output, grad, dim)


def _launch(out: Tensor, x: Tensor, grad: Tensor | None, dim: int) -> None:
    if out.numel() == 0:
        return
    axes = axes_of(out.shape, out, x, grad)
    matrices = Matrices.along(axes.pop(dim), axes)
    bytes_per_element = sum(read.element_size() for read in (x, grad) if read is not None)
    tiles = config.tiles_for(device_info(out.device), matrices, bytes_per_element)
    row_blocks = matrices.row_blocks(tiles.block_m)
    arguments: dict[str, Any] = matrices.operands(out=out, x=x, grad=grad) | {"sizes": matrices.sizes}
    if config.takes_lookback(matrices):
        rows, chunks = matrices.row_blocks(1), ceil_div(matrices.columns.size, config.CHUNK)
        arguments |= lookback_arguments(out, rows, chunks, config.CHUNK * bytes_per_element, config.CHUNK_WARPS)
        arguments |= {"BLOCK_N": config.CHUNK, "num_warps": config.CHUNK_WARPS, **pdl_options(device_info(out.device))}
        launch(kernels.softmax_with_lookback, rows * chunks + arguments["lag"], out.device, **arguments)
        return
    arguments |= {"BLOCK_M": tiles.block_m, "BLOCK_N": tiles.block_n, "num_warps": tiles.num_warps}
    if tiles.block_n >= matrices.columns.size:
        launch(kernels.softmax_in_registers, row_blocks, out.device, **arguments)
        return

    is_split = tiles.num_splits > 1
    partial_stats = empty(out, (row_blocks * tiles.block_m, 2, tiles.num_splits), torch.float32) if is_split else None
    for reduce, normalize in [(True, False), (False, True)] if is_split else [(True, True)]:
        launch(
            kernels.softmax_online,
            row_blocks * tiles.num_splits,
            out.device,
            partial_stats=partial_stats,
            num_splits=tiles.num_splits,
            REDUCE=reduce,
            NORMALIZE=normalize,
            BLOCK_SPLITS=config.MAX_SPLITS,
            STAGES=tiles.num_stages,
            **arguments,
        )
