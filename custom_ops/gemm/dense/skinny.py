"""The launch of the skinny GEMM, for so few rows that its time is that of reading the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.gemm.dense import config, skinny_kernels
from opweld.custom_ops.gemm.dense.epilogue import Epilogue, Layer
from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, normed_apart
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision


def multiply(
    outs: Sequence[Tensor],
    layers: Sequence[Layer],
    x: Tensor,
    norm: Norm,
    epilogue: Epilogue,
    is_matmul: bool = False,
    is_constant: bool = False,
) -> None:
    """Unlike a layer's, the K of `matmul` can be a length that varies, and its TF32 would have to be rounded."""
    if not any(out.numel() for out in outs):
        return
    gpu, K, widths = device_info(x.device), x.shape[-1], [weight.shape[0] for weight, _ in layers]
    M, up = x.numel() // K, epilogue.up
    transposed = is_matmul and layers[0][0].stride(0) == 1 and layers[0][0].stride(1) > 1
    if M == 1 and is_constant and gpu.has_pdl:
        tiles = config.constant_gemv_tiles(sum(widths), K, gated=up is not None)
    elif transposed:
        tiles = config.transposed_skinny_tiles(gpu, x.dtype, M, widths[0])
    else:
        tiles = config.skinny_tiles(gpu, x.dtype, M, sum(widths), K, gated=up is not None)
    if tiles.block_m > 1:
        x, norm = normed_apart(x, norm), NO_NORM
    later_bytes = (K - tiles.early_steps * tiles.block_k) * x.element_size()
    prefetches = 0 if transposed else ceil_div(min(config.PREFETCH_BYTES, later_bytes), config.PREFETCH_STEP_BYTES)
    launch(
        skinny_kernels.skinny_gemm,
        ceil_div(M, tiles.block_m) * sum(ceil_div(width, tiles.block_n) for width in widths),
        x.device,
        outs=tuple(outs),
        layers=tuple(map(_layer_argument, layers)),
        up=up and _layer_argument(up),
        x=strided_rows(x, K),
        norm=norm,
        **epilogue.residual_arguments(outs[0]),
        M=M,
        dynamic_k=K if is_matmul else None,
        early_programs=gpu.num_sms,
        **epilogue.function,
        GATED=up is not None,
        LAYERS=len(layers),
        STATIC_K=None if is_matmul else K,
        SLICES=tiles.num_warps,
        EARLY_STEPS=tiles.early_steps,
        PREFETCHES=power_of_two_above(prefetches) if prefetches > 0 else 0,
        PREFETCH_STEP=config.PREFETCH_STEP_BYTES // x.element_size(),
        PRECISION="ieee" if is_matmul and x.dtype == torch.float32 else dot_precision(x.dtype),
        **tiles.arguments(),
        **pdl_options(gpu),
    )


def _layer_argument(layer: Layer) -> tuple[Any, ...]:
    weight, bias = layer
    return *(strided(weight) or ()), contiguous(bias), weight.shape[0]
