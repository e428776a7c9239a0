"""The launch of the 4-bit product by warpgroups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.hopper.descriptors import descriptor
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tma_can_read
from opweld.custom_ops.gemm.quantized.hopper import config, kernel
from opweld.custom_ops.gemm.quantized.layers import Layers
from opweld.custom_ops.gemm.quantized.source import Source
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch
from opweld.fake_impls.checks import empty

_WORDS_IN_A_LINE = 64


def fits(x: Tensor, source: Source) -> bool:
    """The marlin ops' weights are several tensors. A step past the last input would read other planes as codes."""
    format, is_packed = source.format, source.tensors[0] is source.tensors[1]
    suits = is_packed and format.in_word == 4 and format.inputs % config.BLOCK_K == 0
    return suits and len(x) >= config.MIN_ROWS and x.dtype != torch.float32 and tma_can_read(x)


def multiply(
    outs: Sequence[Tensor],
    x: Tensor,
    sources: Sequence[Source],
    biases: Sequence[Tensor | None],
    layers: Layers,
    epilogue: dict[str, Any],
) -> None:
    gpu, (M, K) = device_info(x.device), x.shape
    num_tiles = ceil_div(M, config.BLOCK_M) * ceil_div(layers.num_pid_n, config.CONSUMERS)
    whole_tiles, split_k = config.shares_of(gpu, num_tiles, K // config.BLOCK_K)
    split_slots, weights = (num_tiles - whole_tiles) * config.CONSUMERS, [source.tensors[0] for source in sources]
    shared = {
        "outs": tuple(outs),
        "partials": empty(x, (max(split_slots * split_k, 1), config.BLOCK_M, config.SLOT), torch.float32),
        "weights": tuple(weights),
        "biases": tuple(outs[0] if bias is None else contiguous(bias) for bias in biases),
        "M": M,
        "whole_tiles": whole_tiles,
        "split_k": split_k,
        "F": sources[0].format,
        "L": layers,
        "num_warps": 4,
        **epilogue,
        **pdl_options(gpu),
    }
    num_items, codes = whole_tiles + (num_tiles - whole_tiles) * split_k, [_codes(weight, K) for weight in weights]
    launch(
        kernel.quantized_gemm_by_warpgroups,
        min(num_items, gpu.num_sms),
        x.device,
        x=descriptor(x, config.BLOCK_M, config.BLOCK_K),
        **{f"codes_{index}": each for index, each in enumerate([*codes, None, None][:3])},
        num_items=num_items,
        STAGES=config.STAGES,
        **shared,
    )
    programs = split_slots * config.BLOCK_M // config.REDUCE_BLOCK_M
    launch(kernel.reduce_splits, programs, x.device, BLOCK_M=config.BLOCK_M, ROWS=config.REDUCE_BLOCK_M, **shared)


def _codes(weight: Tensor, K: int) -> Any:
    lines = weight.view(torch.int16)[:, : 8 * K].unflatten(1, (-1, _WORDS_IN_A_LINE))
    return descriptor(lines, 2, config.BLOCK_K // 8, _WORDS_IN_A_LINE)
