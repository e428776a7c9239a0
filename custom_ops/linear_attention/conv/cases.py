"""Test and benchmark cases of the causal convolution. The workloads are those of Qwen3.5-9B."""

from functools import partial

import torch

from opweld.custom_ops.linear_attention import varlen_cases
from opweld.custom_ops.linear_attention.conv import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal

CHANNELS, TAPS = 8192, 4


def _sample_filter(draw: Draw, batch: int, length: int) -> Arguments:
    width, taps = draw.choice((32, 4), (5, 3), (1, 4), (144, 2), (7, 8), (16, 1), (0, 4))
    parameter_dtype = draw.choice(draw.dtype, torch.float32)
    by_token = draw.choice(True, False)
    return {
        "x": draw.floats((batch, length, width)).mT if by_token else draw.floats((batch, width, length)),
        "weight": draw.floats((width, taps), parameter_dtype, scale=taps**-0.5),
        "bias": draw.choice(None, draw.floats((width,), parameter_dtype)),
        "activation": draw.choice("silu", None),
    }


def _with_history(draw: Draw, arguments: Arguments, slots: int) -> Arguments:
    width, taps = arguments["weight"].shape
    return arguments | {"history": draw.floats((slots, width, taps - 1 + draw.choice(1, 0, 17)))}


def _sample_conv(draw: Draw) -> Arguments:
    batch, length = draw.choice((1, 11), (2, 2), (1, 1), (1, 19), (2, 0), (0, 3), (2, 7))
    arguments, start = _sample_filter(draw, batch, length), draw.choice("history", "varlen", "zeros")
    if start == "varlen" and batch == 1:
        bounds = draw.integers((draw.choice(4, 1, 9),), 0, length + 1).sort().values
        return arguments | {"cu_seqlens": draw.lay_out(bounds)}
    return _with_history(draw, arguments, batch) if start == "history" else arguments


def _sample_varlen_update(draw: Draw) -> Arguments:
    lengths, slots = draw.choice((1, 12, 0, 2), (1, 1, 0), (3, 4), (19,), (0,), ()), draw.choice(4, 4, 0)
    length, step = varlen_cases.sample_step(draw, lengths, slots)
    if draw.choice(False, False, True):
        step["state_indices"], slots = None, len(lengths)
    return _with_history(draw, _sample_filter(draw, 1, length), slots) | step


def _sample_update(draw: Draw) -> Arguments:
    if draw.choice(False, True):
        return _sample_varlen_update(draw)
    batch, length = draw.choice((2, 1), (1, 1), (3, 2), (1, 5), (1, 9), (0, 1), (1, 0))
    arguments, slots = _sample_filter(draw, batch, length), batch
    if draw.choice(False, True):
        slots = draw.choice(4, 1, 0)
        # Distinct, and from two before the first slot to one past the last.
        arguments["state_indices"] = draw.lay_out(draw.floats((slots + 3,)).argsort()[:batch] - 2)
    return _with_history(draw, arguments, slots) | {"steps": draw.choice(None, draw.integers((batch,), -1, length + 1))}


def _workload(device: torch.device, batch: int, length: int, history: bool) -> Arguments:
    arguments = {"x": normal(device, batch, length, CHANNELS).mT, "weight": normal(device, CHANNELS, TAPS, scale=0.5)}
    return arguments | {"history": normal(device, batch, CHANNELS, TAPS)} if history else arguments


def _varlen_update(lengths: list[int], device: torch.device) -> Arguments:
    pool = {"history": normal(device, len(lengths), CHANNELS, TAPS)}
    return _workload(device, 1, sum(lengths), history=False) | pool | varlen_cases.step_of(device, lengths)


def _update_cost(arguments: Arguments) -> Cost:
    return Cost(2 * bytes_of(arguments["x"], arguments["history"]) + bytes_of(arguments["weight"]), 0)


CASES = (
    OpCase.of(
        ops.causal_conv1d,
        _sample_conv,
        {
            "T4096": partial(_workload, batch=1, length=4096, history=False),
            "T4": partial(_workload, batch=1, length=4, history=True),
        },
        differentiable=ops.DIFFERENTIABLE,
    ),
    OpCase.of(
        ops.causal_conv1d_update,
        _sample_update,
        {f"B{batch}": partial(_workload, batch=batch, length=1, history=True) for batch in (1, 64)}
        | {name: partial(_varlen_update, lengths) for name, lengths in varlen_cases.WORKLOADS.items()},
        measure=_update_cost,
    ),
)
