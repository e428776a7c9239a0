"""The passes of a sum or a dot product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.custom_ops.common.matrices import Axis, Matrices, axes_of, merged
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.primitives.reduction import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.checks import empty
from opweld.fake_impls.reduction import summed_shape


def sum(out: Tensor, input: Tensor, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> None:
    _sum_to(out.reshape(summed_shape(input.shape, dim, keepdim=True)), input)


def dot(out: Tensor, input: Tensor, tensor: Tensor, dtype: torch.dtype | None) -> None:
    _sum_to(out, input, tensor)


def _sum_to(out: Tensor, x: Tensor, factor: Tensor | None = None) -> None:
    """Sum over the dimensions along which `out` would broadcast to `x`."""
    if x.numel() == 0:
        out.zero_()
        return
    matrices = _matrices_of(out, x, factor)
    block_m, block_n = config.tile_shape(matrices)
    num_pid_n = ceil_div(matrices.columns.size, block_n)

    # What this pass leaves unsummed goes to further copies of the output, one after another.
    strides, length = [], out.numel()
    for axis in (matrices.rows, matrices.columns._replace(size=num_pid_n), *matrices.stack):
        is_unsummed = axis.strides[0] == 0 and axis.size > 1
        strides.append(length if is_unsummed else axis.strides[0])
        length *= axis.size if is_unsummed else 1
    sums = out if length == out.numel() else empty(x, (length // out.numel(), out.numel()), _accumulator_of(x))

    gpu = device_info(x.device)
    as_bytes = gpu.arch < 89 and x.dtype.is_floating_point
    if as_bytes:
        x, factor = _e4m3_as_bytes(x), None if factor is None else _e4m3_as_bytes(factor)
    launch(
        kernels.sum_tiles,
        matrices.row_blocks(block_m) * num_pid_n,
        out.device,
        **matrices.operands(sums=None, x=x, factor=factor) | {"sums": (sums, *strides)},
        sizes=matrices.sizes,
        E4M3_AS_BYTES=as_bytes,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        **pdl_options(gpu),
        num_warps=config.num_warps(matrices, block_m * block_n * x.element_size() * (1 if factor is None else 2)),
    )
    if sums is not out:
        _sum_to(out.reshape(-1), sums)


def _matrices_of(out: Tensor, x: Tensor, factor: Tensor | None) -> Matrices:
    """The columns are the summed axis that lies closest in memory. Any other is left to a later pass."""
    axes = axes_of(x.shape, out, x, factor)
    kept = [axis for axis in axes if axis.strides[0]]
    summed = sorted((axis for axis in axes if not axis.strides[0]), key=lambda axis: -axis.strides[1])
    *later, columns = merged(summed) or [Axis(1, (0, 0, 0))]
    return Matrices.along(columns, [*later, *kept])


def _accumulator_of(x: Tensor) -> torch.dtype:
    if x.dtype.is_floating_point:
        return torch.float32
    return torch.int32 if x.element_size() == 1 else torch.int64


def _e4m3_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor
