"""Launches of the hyper-connections' kernels."""

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.layers.hyper_connections import config, kernels
from opweld.custom_ops.layers.hyper_connections.projection import project
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.fake_impls.checks import empty


def hyper_head(
    out: Tensor, streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, eps: float, norm_eps: float
) -> None:
    hyper_connection((None, None, out), streams, weight, base, scale, 0, eps, norm_eps)


def hyper_connection(
    outputs: tuple[Tensor | None, Tensor | None, Tensor],
    streams: Tensor,
    weight: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    eps: float,
    norm_eps: float,
) -> None:
    post, comb, out = outputs
    if out.numel() == 0:
        return
    (num_streams, hidden_size), (N, K), gpu = streams.shape[-2:], weight.shape, device_info(out.device)
    M = out.numel() // hidden_size
    tiles = config.projection_tiles(gpu, M, N, K, streams.element_size())
    common = {
        "products": empty(out, (M, tiles.split_k, N), torch.float32),
        "squares": empty(out, (M, tiles.split_k), torch.float32),
        "flat": strided_rows(streams, K),
        "M": M,
        "N": N,
        "SPLIT_K": tiles.split_k,
        **pdl_options(gpu),
    }
    launch(
        project,
        ceil_div(M, tiles.block_m) * tiles.split_k,
        out.device,
        weight=strided(weight),
        K=K,
        k_tiles=tiles.k_tiles,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_K=tiles.block_k,
        num_stages=3,
        **common,
    )
    streams_padded, block_d = power_of_two_above(num_streams), config.block_d(hidden_size)
    block_m = config.THREADS // streams_padded**2
    gate_programs = 0 if post is None else ceil_div(M, block_m)
    launch(
        kernels.collapse,
        gate_programs + M * ceil_div(hidden_size, block_d),
        out.device,
        out=out,
        post=post,
        comb=comb,
        base=contiguous(base),
        scale=contiguous(scale),
        hidden_size=hidden_size,
        gate_programs=gate_programs,
        iterations=iterations,
        eps=eps,
        norm_eps=norm_eps,
        STREAMS=num_streams,
        STREAMS_PADDED=streams_padded,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        **common,
    )


def hyper_mix(out: Tensor, streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> None:
    num_streams, hidden_size = streams.shape[-2:]
    block_d = config.block_d(hidden_size)
    launch(
        kernels.mix,
        update.numel() // hidden_size * ceil_div(hidden_size, block_d),
        out.device,
        out=out,
        streams=strided(streams.reshape(-1, num_streams, hidden_size)),
        update=strided_rows(update, hidden_size),
        post=strided_rows(post, num_streams),
        comb=strided(comb.reshape(-1, num_streams, num_streams)),
        hidden_size=hidden_size,
        STREAMS=num_streams,
        BLOCK_D=block_d,
        **pdl_options(device_info(out.device)),
    )
