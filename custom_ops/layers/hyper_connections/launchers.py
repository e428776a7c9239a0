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
    (count, channels), (logits, width), gpu = streams.shape[-2:], weight.shape, device_info(out.device)
    tokens = out.numel() // channels
    tiles = config.projection_tiles(gpu, tokens, logits, width, streams.element_size())
    common = {
        "products": empty(out, (tokens, tiles.splits, logits), torch.float32),
        "squares": empty(out, (tokens, tiles.splits), torch.float32),
        "flat": strided_rows(streams, width),
        "token_count": tokens,
        "LOGIT_COUNT": logits,
        "SPLITS": tiles.splits,
        **pdl_options(gpu),
    }
    launch(
        project,
        ceil_div(tokens, tiles.tokens) * tiles.splits,
        out.device,
        weight=strided(weight),
        width=width,
        steps=tiles.steps,
        TOKENS=tiles.tokens,
        LOGITS=tiles.logits,
        DEPTH=tiles.depth,
        num_stages=3,
        **common,
    )
    padded_count, tile = power_of_two_above(count), config.channel_tile(channels)
    gate_tokens = config.THREADS // padded_count**2
    gate_programs = 0 if post is None else ceil_div(tokens, gate_tokens)
    launch(
        kernels.collapse,
        gate_programs + tokens * ceil_div(channels, tile),
        out.device,
        out=out,
        post=post,
        comb=comb,
        base=contiguous(base),
        scale=contiguous(scale),
        channel_count=channels,
        gate_programs=gate_programs,
        iterations=iterations,
        eps=eps,
        norm_eps=norm_eps,
        STREAMS=count,
        PADDED_STREAMS=padded_count,
        GATE_TOKENS=gate_tokens,
        CHANNELS=tile,
        **common,
    )


def hyper_mix(out: Tensor, streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> None:
    count, channels = streams.shape[-2:]
    tile = config.channel_tile(channels)
    launch(
        kernels.mix,
        update.numel() // channels * ceil_div(channels, tile),
        out.device,
        out=out,
        streams=strided(streams.reshape(-1, count, channels)),
        update=strided_rows(update, channels),
        post=strided_rows(post, count),
        comb=strided(comb.reshape(-1, count, count)),
        channel_count=channels,
        STREAMS=count,
        CHANNELS=tile,
        **pdl_options(device_info(out.device)),
    )
