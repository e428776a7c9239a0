"""Test and benchmark cases of the fused linear layers. The workloads are those of Llama 3.1 8B."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.gemm.linear import ops
from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.layers.norm.cases import sample_input_norm
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal

HIDDEN, KEYS, WIDTH = 4096, 1024, 14336
SWIGLU_OUTPUTS, SWIGLU_INPUTS = 17408, 5120
PREFILL_ROWS = (128, 1024, 4096, 16384)


def _sample_input(draw: Draw) -> Arguments:
    rows, inputs = draw.choice((1, 1), (), (1,), (2, 3), (16,), (37,), (0,)), draw.choice(256, 1, 70, 2100)
    return {"x": draw.floats((*rows, inputs)), **sample_input_norm(draw, inputs)}


def _sample_layer(draw: Draw, x: Tensor, prefix: str, outputs: int) -> Arguments:
    weight = draw.floats((outputs, x.shape[-1]), scale=x.shape[-1] ** -0.5)
    return {f"{prefix}weight": weight, f"{prefix}bias": draw.choice(None, draw.floats((outputs,)))}


def _sample_linear(draw: Draw) -> Arguments:
    arguments, outputs = _sample_input(draw), draw.choice(64, 1, 115, 0)
    residual = draw.choice(None, draw.floats((*arguments["x"].shape[:-1], outputs)))
    return arguments | _sample_layer(draw, arguments["x"], "", outputs) | {"residual": residual}


def _sample_qkv(draw: Draw) -> Arguments:
    arguments = _sample_input(draw)
    for prefix, outputs in zip(("q_", "k_", "v_"), draw.choice((64, 16, 16), (19, 0, 41), (5, 1)), strict=False):
        arguments |= _sample_layer(draw, arguments["x"], prefix, outputs)
    return arguments


def _sample_gate_up(draw: Draw) -> Arguments:
    arguments, outputs = _sample_input(draw), draw.choice(64, 1, 115)
    for prefix in ("gate_", "up_"):
        arguments |= _sample_layer(draw, arguments["x"], prefix, outputs)
    return arguments | sample_gating(draw)


def _sample_swiglu(draw: Draw) -> Arguments:
    rows, (outputs, inputs) = (
        draw.choice((3,), (), (2, 35), (150,), (0,)),
        draw.choice((32, 64), (1, 1), (75, 136), (0, 8)),
    )
    return {"x": draw.floats((*rows, inputs)), "weight": draw.floats((2 * outputs, inputs), scale=inputs**-0.5)}


def _swiglu(device: torch.device, rows: int) -> Arguments:
    weight = normal(device, 2 * SWIGLU_OUTPUTS, SWIGLU_INPUTS, scale=SWIGLU_INPUTS**-0.5)
    return {"x": normal(device, rows, SWIGLU_INPUTS), "weight": weight}


def _swiglu_cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["weight"]
    return Cost(bytes_of(x, weight) + len(x) * len(weight), 2 * len(x) * weight.numel())


def _down(device: torch.device, rows: int) -> Arguments:
    weight = normal(device, HIDDEN, WIDTH, scale=WIDTH**-0.5)
    return {"x": normal(device, rows, WIDTH), "weight": weight, "residual": normal(device, rows, HIDDEN)}


def _after_norm(device: torch.device, rows: int, **outputs: int) -> Arguments:
    weights = {name: normal(device, count, HIDDEN, scale=HIDDEN**-0.5) for name, count in outputs.items()}
    return {"x": normal(device, rows, HIDDEN), **weights, "norm_weight": normal(device, HIDDEN), "eps": 1e-5}


def _prefill(device: torch.device, rows: int) -> Arguments:
    arguments = _after_norm(device, rows, gate_weight=WIDTH, up_weight=WIDTH)
    return {name: arguments[name] for name in ("x", "gate_weight", "up_weight")}


def _gate_up_cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["gate_weight"]
    return Cost(bytes_of(*arguments.values()) + len(x) * len(weight) * x.element_size(), 4 * len(x) * weight.numel())


def _workloads(make: Callable[..., Arguments], **named: int) -> dict[str, Callable[[torch.device], Arguments]]:
    return {f"M{rows}": partial(make, rows=rows, **named) for rows in (1, 8, 32)}


CASES = (
    OpCase.of(ops.fused_linear, _sample_linear, _workloads(_down)),
    OpCase.of(ops.fused_qkv, _sample_qkv, _workloads(_after_norm, q_weight=HIDDEN, k_weight=KEYS, v_weight=KEYS)),
    OpCase.of(
        ops.fused_gate_up,
        _sample_gate_up,
        _workloads(_after_norm, gate_weight=WIDTH, up_weight=WIDTH)
        | {f"T{rows}": partial(_prefill, rows=rows) for rows in PREFILL_ROWS},
        measure=_gate_up_cost,
    ),
    OpCase.of(
        ops.linear_swiglu,
        _sample_swiglu,
        {f"T{rows}": partial(_swiglu, rows=rows) for rows in (1, 16, 64, 256, 4096)},
        differentiable=("x", "weight"),
        measure=_swiglu_cost,
    ),
)
