"""Test and benchmark cases of the gating projections. The workloads are those of Qwen3.5-9B."""

from collections.abc import Callable
from functools import partial

import torch

from opweld.custom_ops.linear_attention.gdn_gating import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal

HIDDEN, HEADS = 4096, 32


def _sample(draw: Draw) -> Arguments:
    rows, heads = draw.choice(
        ((1, 1), 4), ((37,), 32), ((), 1), ((2, 2), 3), ((2, 9), 5), ((17,), 70), ((0,), 4), ((2,), 0)
    )
    inputs = draw.choice(256, 70, 1, 8200 if heads < 5 else 300)
    weights = {name: draw.floats((heads, inputs), scale=inputs**-0.5) for name in ("a_weight", "b_weight")}
    decay = {name: draw.floats((heads,), draw.choice(torch.float32, draw.dtype)) for name in ("A_log", "dt_bias")}
    return {"x": draw.floats((*rows, inputs), scale=draw.choice(1.0, 8.0)), **weights, **decay}


def _sample_with_norm(draw: Draw) -> Arguments:
    arguments = _sample(draw)
    gain = draw.floats(arguments["x"].shape[-1:], draw.choice(draw.dtype, torch.float32))
    return arguments | {"norm_weight": gain, "eps": draw.choice(1e-6, 0.1), "weight_offset": draw.choice(1.0, 0.0)}


def _workload(device: torch.device, tokens: int, norm: bool) -> Arguments:
    weights = {name: normal(device, HEADS, HIDDEN, scale=HIDDEN**-0.5) for name in ("a_weight", "b_weight")}
    decay = {name: normal(device, HEADS).float() for name in ("A_log", "dt_bias")}
    arguments: Arguments = {"x": normal(device, tokens, HIDDEN), **weights, **decay}
    return arguments | {"norm_weight": normal(device, HIDDEN, scale=0.1), "eps": 1e-6} if norm else arguments


def _workloads(norm: bool) -> dict[str, Callable[[torch.device], Arguments]]:
    return {f"T{tokens}": partial(_workload, tokens=tokens, norm=norm) for tokens in (1, 4096)}


CASES = (
    OpCase.of(ops.gdn_gating_proj, _sample, _workloads(norm=False)),
    OpCase.of(ops.gdn_norm_gating_proj, _sample_with_norm, _workloads(norm=True)),
)
