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
    num_embeddings, N = weight.shape
    lookup = {"indices": strided(input.reshape(-1)), "table": strided(weight), "num_embeddings": num_embeddings}
    _launch_over(kernels.embedding_forward, input.numel(), N, out.device, out=out, **lookup)


def embedding_backward(
    out: Tensor, grad: Tensor, input: Tensor, num_embeddings: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> None:
    if out.numel() == 0 or input.numel() == 0:
        out.zero_()
        return
    # Indices out of range sort before the first segment or after the last. Narrow keys halve a radix sort.
    keys, order = input.flatten().clamp(-1, num_embeddings).int().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(num_embeddings + 1, dtype=torch.int32, device=out.device))
    blocks, N = input.numel() // config.BLOCK_K, grad.shape[-1]
    shared = {
        "block_sums": strided(empty(grad, (blocks, N), torch.float32)),
        "grad": strided_rows(grad, N),
        "order": order,
        "BLOCK_K": config.BLOCK_K,
    }
    _launch_over(kernels.sum_blocks, blocks, N, out.device, keys=keys, **shared)
    _launch_over(
        kernels.sum_segments,
        num_embeddings,
        N,
        out.device,
        grad_table=out,
        starts=starts,
        padding_idx=-1 if padding_idx is None else padding_idx % num_embeddings,
        SCALE_BY_FREQ=scale_grad_by_freq,
        **shared,
    )


def _launch_over(kernel: Any, M: int, N: int, device: torch.device, **arguments: Any) -> None:
    block_m, block_n = config.tile_shape(N)
    programs = ceil_div(M, block_m) * ceil_div(N, block_n)
    launch(kernel, programs, device, sizes=(M, N), BLOCK_M=block_m, BLOCK_N=block_n, **arguments)
