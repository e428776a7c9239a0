"""The launch of the layers that multiply by warpgroups."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.hopper.descriptors import descriptor
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tma_can_read
from opweld.custom_ops.gemm.dense.epilogue import Epilogue, Extension, Layer
from opweld.custom_ops.gemm.dense.hopper import config, kernel
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided_rows

# A row number of three layers, with a tile past it, must fit in 32 bits.
_MAX_ROWS = 1 << 29


def fits(x: Tensor, layers: Sequence[Layer]) -> bool:
    """Triton stores in vectors only where it knows a row's length for a multiple of 16."""
    weights, biases = zip(*layers, strict=True)
    is_whole = all(weight.shape[0] % 16 == 0 for weight in weights) and x.shape[0] <= _MAX_ROWS
    is_narrow = x.dtype != torch.float32 and all(bias is None or bias.dtype == x.dtype for bias in biases)
    return is_whole and is_narrow and tma_can_read(x, *weights)


def fits_transposed(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return weights[0].shape[1] % 16 == 0 and len(grads[0]) <= _MAX_ROWS and tma_can_read(*grads, *weights)


def multiply(
    outs: Sequence[Tensor], layers: Sequence[Layer], x: Tensor, epilogue: Epilogue, extension: Extension | None = None
) -> None:
    """A gated product also writes its two projections, if `outs` has room for them."""
    operands = layers if epilogue.up is None else [*layers, epilogue.up]
    shared = {
        **_numbered("out", outs),
        **_numbered("bias", [contiguous(bias) for _, bias in operands]),
        **epilogue.residual_arguments(outs[0]),
        "projections": None,
        **epilogue.function,
    }
    widths, weights = [weight.shape[0] for weight, _ in layers], [weight for weight, _ in operands]
    _launch([x], weights, widths, len(operands) // len(layers), 0, extension, shared)


def multiply_transposed(
    outs: Sequence[Tensor | None],
    grads: Sequence[Tensor],
    weights: Sequence[Tensor],
    projections: Sequence[Tensor] | None,
    function: dict[str, Any],
    extension: Extension | None,
) -> None:
    """The sum of each `grad @ weight`.

    If the layers' input is the gated activation of `projections`, `outs` get their gradients, and that activation.
    """
    N = weights[0].shape[1]
    shared = {
        **_numbered("out", outs),
        **_numbered("bias", [None]),
        **dict.fromkeys(("residual", "gate", "rows_per_gate")),
        "projections": projections and (strided_rows(projections[0], N), strided_rows(projections[1], N)),
        **function,
    }
    _launch(grads, weights, [N], 1, len(grads), extension, shared)


def _launch(
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    widths: Sequence[int],
    parts: int,
    segments: int,
    extension: Extension | None,
    shared: dict[str, Any],
) -> None:
    gpu, M, depths = device_info(xs[0].device), len(xs[0]), [x.shape[1] for x in xs]
    low, factors = extension or (None, None)
    for tiles, first_row, end_row, num_tiles in config.bands_of(gpu, M, widths, sum(depths), parts):
        block_n, block_k = tiles.block_n // parts, tiles.block_k
        left, right = (tiles.block_m, block_k), (block_k, block_n) if segments else (block_n, block_k)
        ends = list(itertools.accumulate(ceil_div(depth, block_k) for depth in depths))
        launch(
            kernel.linear_by_warpgroups,
            min(num_tiles, gpu.num_sms),
            xs[0].device,
            **_numbered("x", [descriptor(x, *left) for x in xs]),
            **_numbered("weight", [descriptor(weight, *right) for weight in weights]),
            low=None if low is None else descriptor(low, *left),
            factors=None if factors is None else descriptor(factors, *right),
            **_numbered("end_k", [*ends, ends[-1], ends[-1]]),
            low_rows=M,
            first_row=first_row,
            M=end_row,
            **_numbered("N", [*widths, 0, 0]),
            num_tiles=num_tiles,
            k_tiles=ends[-1] + (0 if low is None else ceil_div(low.shape[1], block_k)),
            T=config.Tiling(len(widths), parts, tiles.block_m, block_n, block_k, tiles.stages, tiles.group_m, segments),
            num_warps=4,
            **shared,
            **pdl_options(gpu),
        )


def _numbered(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """Triton 3.6 takes no descriptor within a tuple, and mishandles a None there."""
    return {f"{name}_{index}": value for index, value in enumerate([*values, None, None][:3])}
