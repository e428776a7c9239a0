"""Launches of the quantisers."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.quantization import Quantization
from opweld.custom_ops.layers.norm import launchers as norm
from opweld.custom_ops.layers.norm.config import WIDEST_FORWARD_ROW
from opweld.custom_ops.layers.quantize import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import as_bytes, ceil_div, contiguous, launch, strided, strided_rows
from opweld.fake_impls.checks import empty
from opweld.fake_impls.quantize import blocks_in


class Pairs(NamedTuple):
    """The rows are those of experts, sorted."""

    sorted_token_ids: Tensor
    top_k: int | None
    """With this, x has a row for each token, and not for each sorted pair."""
    topk_ids: Tensor | None = None
    """For a static scale, of which each expert has its own."""


def quantize_rows(
    outputs: tuple[Tensor, Tensor], x: Tensor, format: str, static_scale: Tensor | None, pairs: Pairs | None = None
) -> None:
    (codes, scales), gpu, N = outputs, device_info(x.device), x.shape[-1]
    rounding, M = Quantization.of(format, gpu), codes.numel() // N
    tiles = config.row_tiles(N, rounding.by_blocks)
    launch(
        kernels.quantize_rows,
        ceil_div(M, tiles.block_m) * (ceil_div(N, tiles.block_n) if rounding.by_blocks else 1),
        x.device,
        codes=as_bytes(codes),
        scales=scales,
        x=strided_rows(x, N),
        static_scale=strided(None if static_scale is None else static_scale.reshape(-1)),
        pairs=pairs and pairs.sorted_token_ids,
        topk_ids=contiguous(pairs.topk_ids) if pairs and static_scale is not None else None,
        experts=None if static_scale is None else static_scale.numel(),
        M=M,
        N=N,
        TOP_K=pairs and pairs.top_k,
        IS_WIDE=tiles.block_n < N and not rounding.by_blocks,
        Q=rounding,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        num_warps=tiles.num_warps,
        **pdl_options(gpu),
    )


def norm_quantize(outputs: tuple[Tensor, Tensor, Tensor | None], x: Tensor, format: str, *rest: Any) -> None:
    codes, scales, total = outputs
    eps, center, weight, bias, weight_offset, rounds, residual, gate, scale, shift, scale_offset, *last = rest
    total, (out_dtype, static_scale), N = None if residual is None else total, last, x.shape[-1]
    dtype = out_dtype or (x if total is None else total).dtype
    settings = (total, x, residual, N, weight, bias, eps, weight_offset, rounds, center)
    modulation = {"x_gate": gate, "scale": scale, "shift": shift, "scale_offset": scale_offset}
    if N <= WIDEST_FORWARD_ROW:
        quantized = norm.Quantized(scales, static_scale, dtype, Quantization.of(format, device_info(x.device)))
        norm.normalize(as_bytes(codes), *settings, **modulation, quantized=quantized)
    else:
        norm.normalize(normed := empty(x, dtype=dtype), *settings, **modulation)
        quantize_rows((codes, scales), normed, format, static_scale)


def quantize_blocks(
    outputs: tuple[Tensor, ...],
    x: Tensor,
    rows: int,
    transposed_rows: int,
    table: Tensor | None = None,
    gating: tuple[Tensor, str] | None = None,
) -> None:
    """With the `table` of a grouped GEMM, the transpose has a block of columns for each of its tiles.

    `gating` is an up layer's result and an activation, of which x is the gate.
    """
    codes, scales, transposed_codes, transposed_scales = outputs
    gpu, (*stack, M, N) = device_info(x.device), x.shape
    num_pid_m = blocks_in(M) if table is None else transposed_scales.shape[-1]
    launch(
        kernels.quantize_blocks,
        math.prod(stack) * num_pid_m * blocks_in(N) * bool(rows or transposed_rows),
        x.device,
        codes=as_bytes(codes) if rows else None,
        scales=scales if rows else None,
        transposed_codes=as_bytes(transposed_codes) if transposed_rows else None,
        transposed_scales=transposed_scales if transposed_rows else None,
        x=strided(x, rank=3),
        up=gating and strided(gating[0], rank=3),
        table=table,
        M=M,
        N=N,
        num_pid_m=num_pid_m,
        ACTIVATION=gating and gating[1],
        ROWS=rows,
        TRANSPOSED_ROWS=transposed_rows,
        Q=Quantization.of("fp8-block128", gpu),
        num_warps=config.BLOCK_WARPS,
        **pdl_options(gpu),
    )
