"""Test and benchmark cases of the hyper-connections. The workloads are those of DeepSeek-V4-Flash."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.layers.hyper_connections import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal

STREAMS, HIDDEN = 4, 4096


def _sample_streams(draw: Draw) -> Tensor:
    shapes = ((2, 3, 4, 48), (35, 4, 16), (67, 2, 24), (1, 1, 4, 1100), (3, 70), (5, 1, 1), (2, 8, 9), (0, 4, 8))
    return draw.floats(draw.choice(*shapes))


def _sample_gating(draw: Draw, is_head: bool) -> Arguments:
    streams, dtype = _sample_streams(draw), draw.choice(torch.float32, draw.dtype)
    count, channels = streams.shape[-2:]
    logits = count if is_head else (2 + count) * count
    return {
        "streams": streams,
        "weight": draw.floats((logits, count * channels), dtype, (count * channels) ** -0.5),
        "base": draw.floats((logits,), dtype),
        "scale": draw.floats((1 if is_head else 3,), dtype, 0.5),
        "eps": draw.choice(1e-6, 0.05),
        "norm_eps": draw.choice(1e-6, 0.3),
    } | ({} if is_head else {"iterations": draw.choice(3, 1, 20)})


def _sample_mix(draw: Draw) -> Arguments:
    streams = _sample_streams(draw)
    *tokens, count, channels = streams.shape
    dtype = draw.choice(draw.dtype, torch.float32)
    gates = {"post": draw.floats((*tokens, count), dtype), "comb": draw.floats((*tokens, count, count), dtype)}
    return {"streams": streams, "update": draw.floats((*tokens, channels)), **gates}


def _gating_workload(device: torch.device, tokens: int, logits: int, groups: int) -> Arguments:
    weight = normal(device, logits, STREAMS * HIDDEN, scale=0.02).float()
    gating = {"weight": weight, "base": normal(device, logits).float(), "scale": normal(device, groups).float()}
    return {"streams": normal(device, tokens, STREAMS, HIDDEN), **gating}


def _mix_workload(device: torch.device, tokens: int) -> Arguments:
    gates = {"post": normal(device, tokens, STREAMS), "comb": normal(device, tokens, STREAMS, STREAMS)}
    return {"streams": normal(device, tokens, STREAMS, HIDDEN), "update": normal(device, tokens, HIDDEN), **gates}


def _workloads(make: Callable[..., Arguments], **sizes: int) -> dict[str, Callable[[torch.device], Arguments]]:
    return {f"T{tokens}": partial(make, tokens=tokens, **sizes) for tokens in (1, 4096)}


CASES = (
    OpCase.of(
        ops.hyper_connection,
        partial(_sample_gating, is_head=False),
        _workloads(_gating_workload, logits=(2 + STREAMS) * STREAMS, groups=3),
    ),
    OpCase.of(
        ops.hyper_head, partial(_sample_gating, is_head=True), _workloads(_gating_workload, logits=STREAMS, groups=1)
    ),
    OpCase.of(ops.hyper_mix, _sample_mix, _workloads(_mix_workload)),
)
