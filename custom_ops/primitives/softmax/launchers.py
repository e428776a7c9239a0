"""Launches of the softmax kernels."""

import torch
from torch import Tensor

from opweld.custom_ops.common.matrices import Matrices, axes_of
from opweld.custom_ops.primitives.softmax import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import launch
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
    bands = matrices.row_blocks(tiles.rows)
    arguments = matrices.operands(out=out, x=x, grad=grad)
    arguments |= {"sizes": matrices.sizes, "ROWS": tiles.rows, "COLUMNS": tiles.columns, "num_warps": tiles.warps}
    if tiles.columns >= matrices.columns.size:
        launch(kernels.softmax_in_registers, bands, out.device, **arguments)
        return

    is_sliced = tiles.slices > 1
    summaries = empty(out, (bands * tiles.rows, 2, config.MOST_SLICES), torch.float32) if is_sliced else None
    for summarize, finish in [(True, False), (False, True)] if is_sliced else [(True, True)]:
        launch(
            kernels.softmax_online,
            bands * tiles.slices,
            out.device,
            summaries=summaries,
            slice_count=tiles.slices,
            SUMMARIZE=summarize,
            FINISH=finish,
            SLICES=config.MOST_SLICES,
            STAGES=tiles.stages,
            **arguments,
        )
