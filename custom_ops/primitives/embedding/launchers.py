"""Launches of the embedding kernels."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.primitives.embedding import config, kernels
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided, strided_rows
from opweld.fake_impls.checks import empty


def embedding(out: Tensor, input: Tensor, weight: Tensor, padding_idx: int | None, scale_grad_by_freq: bool) -> None:
    if out.numel() == 0:
        return
    table_rows, width = weight.shape
    lookup = {"indices": strided(input.reshape(-1)), "table": strided(weight), "table_rows": table_rows}
    _launch_over(kernels.look_up, input.numel(), width, out.device, out=out, **lookup)


def embedding_backward(
    out: Tensor, grad: Tensor, input: Tensor, num_embeddings: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> None:
    if out.numel() == 0 or input.numel() == 0:
        out.zero_()
        return
    # Indices out of range sort before the first row's run or after the last one's. Narrow keys halve a radix sort.
    keys, order = input.flatten().clamp(-1, num_embeddings).int().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(num_embeddings + 1, dtype=torch.int32, device=out.device))
    blocks, width = input.numel() // config.BLOCK, grad.shape[-1]
    shared = {
        "block_sums": strided(empty(grad, (blocks, width), torch.float32)),
        "grad": strided_rows(grad, width),
        "order": order,
        "BLOCK": config.BLOCK,
    }
    _launch_over(kernels.sum_blocks, blocks, width, out.device, keys=keys, **shared)
    _launch_over(
        kernels.sum_uses,
        num_embeddings,
        width,
        out.device,
        grad_table=out,
        starts=starts,
        padding_row=-1 if padding_idx is None else padding_idx % num_embeddings,
        AVERAGE=scale_grad_by_freq,
        **shared,
    )


def _launch_over(kernel: Any, row_count: int, width: int, device: torch.device, **arguments: Any) -> None:
    rows, columns = config.tile_shape(width)
    programs = ceil_div(row_count, rows) * ceil_div(width, columns)
    launch(kernel, programs, device, sizes=(row_count, width), ROWS=rows, COLUMNS=columns, **arguments)
