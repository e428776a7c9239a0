"""Test and benchmark cases of the layers with adapters. The workloads have Llama 3.1 8B's sizes."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense.cases import HIDDEN, KEYS, TOKENS, WIDTH
from opweld.custom_ops.gemm.lora import ops, reference
from opweld.custom_ops.gemm.lora.steps import Stage
from opweld.custom_ops.gemm.quantized.cases import sample_packer
from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.runtime.case import (
    NOT_FINITE,
    Arguments,
    Cost,
    Draw,
    Exemption,
    OpCase,
    Waived,
    bytes_of,
    normal,
)
from opweld.fake_impls.lora import MLP_PREFIXES, PREFIXES, Layer, noise_shape


def _named(function: Callable[..., Any], arguments: Sequence[Any], named: Arguments) -> Arguments:
    call = inspect.signature(function).bind(*arguments, **named)
    call.apply_defaults()
    return call.arguments


def _results(stage: Stage, x: Tensor, up: Any = None) -> list[Tensor]:
    x = gated_activation(x, up, *stage.group.gating) if stage.group.gating else x
    return reference.layers(x, stage.group, stage.rounds_adapters, stage.noise, stage.dropout_p)


def _lora_linear(*arguments: Any, **named: Any) -> tuple[Tensor | None, ...]:
    call = _named(ops.lora_linear, arguments, named)
    return (*_results(ops.stage_of(call), call["x"], call["up"]), None, None)[:3]


def _gated_mlp(*arguments: Any, **named: Any) -> Tensor:
    first, second = ops.stages_of(call := _named(ops.gated_mlp, arguments, named))
    return _results(second, *_results(first, call["x"]))[0]


def _sample_layers(draw: Draw, rows: Sequence[int], shapes: dict[str, tuple[int, int]], base: str) -> Arguments:
    """`shapes` has each layer's outputs and inputs, by its prefix."""
    ranks, stored = draw.choice((16, 16, 16), (4, 0, 7), (0, 40, 24), (0, 0, 0)), draw.choice(draw.dtype, torch.float32)
    pack, arguments = sample_packer(draw), Arguments()
    for (prefix, shape), rank in zip(shapes.items(), ranks, strict=False):
        if base == "quantised":
            arguments[f"{prefix}weight"], layout = pack(*shape)
            if arguments.setdefault("layout", layout) != layout:  # One group may span a narrow layer.
                return _sample_layers(draw, rows, shapes, "dense")
        else:
            arguments[f"{prefix}weight"] = None if base == "elsewhere" else draw.floats(shape, scale=shape[1] ** -0.5)
        if base == "elsewhere":
            rank, arguments[f"{prefix}bias"] = rank or 8, draw.floats((*rows, shape[0]))
        else:
            arguments[f"{prefix}bias"] = draw.choice(None, draw.floats(shape[:1]))
        if rank:
            arguments[f"{prefix}a"] = draw.floats((rank, shape[1]), stored, shape[1] ** -0.5)
            arguments[f"{prefix}b"] = draw.floats((shape[0], rank), stored, rank**-0.5)
    return arguments | {
        "scales": [2.0, 0.7, -1.0][: len(shapes)],
        "outputs": [outputs for outputs, _ in shapes.values()],
        "rounds_adapters": draw.choice(False, True),
        "dropout_p": draw.choice(0.0, 0.0, 0.25),
    }


def _sample_noise(draw: Draw, arguments: Arguments, *prefixes: str) -> Tensor | None:
    factors = [arguments[name] for prefix in prefixes if (name := f"{prefix}a") in arguments]
    if not factors or not arguments["dropout_p"]:
        return None
    shape = noise_shape(arguments["x"], len(factors), factors[0].shape[1])
    return draw.lay_out(draw.integers(shape, -(2**31), 2**31 - 1).int())


_ROWS = ((40,), (3, 50), (5,), (), (0,))


def _sample_linear(draw: Draw) -> Arguments:
    rows, inputs, widths = draw.choice(*_ROWS), draw.choice(80, 272, 33), draw.choice((144,), (48, 16, 272), (37, 130))
    shapes = {prefix: (width, inputs) for prefix, width in zip(PREFIXES, widths, strict=False)}
    arguments = _sample_layers(draw, rows, shapes, draw.choice("dense", "dense", "quantised", "elsewhere"))
    arguments |= {"x": draw.floats((*rows, inputs))}
    arguments |= draw.choice({}, {"up": draw.floats((*rows, inputs)), **sample_gating(draw)})
    return arguments | {"noise": _sample_noise(draw, arguments, *shapes)}


def _sample_mlp(draw: Draw) -> Arguments:
    """A clamp's gradient jumps, and here it follows a product, whose rounding could decide it."""
    rows, (hidden, width) = draw.choice(*_ROWS), draw.choice((80, 144), (272, 48), (33, 37))
    shapes = dict(zip(MLP_PREFIXES, ((width, hidden), (width, hidden), (hidden, width)), strict=True))
    arguments = _sample_layers(draw, rows, shapes, draw.choice("dense", "dense", "quantised"))
    arguments |= {"x": draw.floats((*rows, hidden)), **sample_gating(draw), "limit": None}
    noises = {"noise": ("gate_", "up_"), "down_noise": ("down_",)}
    return arguments | {name: _sample_noise(draw, arguments, *prefixes) for name, prefixes in noises.items()}


def _workload(device: torch.device, shapes: dict[str, tuple[int, int]], rank: int, rounds: bool = True) -> Arguments:
    """Adapters are float32, as PEFT keeps them."""
    arguments: Arguments = {"x": normal(device, TOKENS, HIDDEN), "rounds_adapters": rounds}
    for prefix, (outputs, inputs) in shapes.items():
        arguments[f"{prefix}weight"] = normal(device, outputs, inputs, scale=inputs**-0.5)
        if rank:
            arguments[f"{prefix}a"] = normal(device, rank, inputs, scale=inputs**-0.5).float()
            arguments[f"{prefix}b"] = normal(device, outputs, rank, scale=0.01).float()
    return arguments


def _cost(arguments: Arguments) -> Cost:
    matrices = [value for name, value in arguments.items() if name != "x" and isinstance(value, Tensor)]
    return Cost(bytes_of(*arguments.values(), arguments["x"]), 2 * TOKENS * sum(each.numel() for each in matrices))


_EXEMPTIONS = (
    Exemption(
        Waived.PROPAGATION,
        NOT_FINITE,
        "Dropout hides what eager multiplies by zero, and the zeros that pad a rank make a NaN of an infinity.",
    ),
)


def _case(
    function: Callable[..., Any],
    specification: Callable[..., Any],
    sample: Callable[[Draw], Arguments],
    shapes: dict[str, tuple[int, int]],
    *inputs: str,
) -> OpCase:
    workloads = {f"8b-r{rank}": partial(_workload, shapes=shapes, rank=rank) for rank in (16, 256)}
    workloads["8b-r16-float32"] = partial(_workload, shapes=shapes, rank=16, rounds=False)
    differentiable = (*inputs, *(prefix + name for prefix in shapes for name in Layer._fields[:4]))
    op, summary = getattr(torch.ops.opweld, function.__name__).default, inspect.getdoc(function) or ""
    return OpCase(op, specification, summary, sample, workloads, differentiable, _cost, exemptions=_EXEMPTIONS)


_QKV = dict(zip(PREFIXES, ((HIDDEN, HIDDEN), (KEYS, HIDDEN), (KEYS, HIDDEN)), strict=True))
_MLP = dict(zip(MLP_PREFIXES, ((WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)), strict=True))

CASES = (
    _case(ops.lora_linear, _lora_linear, _sample_linear, _QKV, "x", "up"),
    _case(ops.gated_mlp, _gated_mlp, _sample_mlp, _MLP, "x"),
)
