"""Test and benchmark cases of the elementwise ops."""

from functools import partial

import torch

from opweld.custom_ops.primitives.elementwise import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal
from opweld.fake_impls.elementwise import FUNCTIONS

# A gibibyte of bfloat16.
GIBIBYTE = (32768, 16384)

_SHAPES = ((3, 96), (2, 5, 7), (), (1,), (0, 8), (4, 0), (4100,), (70, 130), (2, 3, 4, 5))


def _sample_add(draw: Draw) -> Arguments:
    shape = draw.choice(*_SHAPES)
    own, other = ([draw.choice(size, size, 1) for size in shape] for _ in range(2))
    return {
        "input": draw.floats(own),
        "other": draw.floats(other[draw.choice(0, 1) :], draw.choice(draw.dtype, torch.float32)),
        "alpha": draw.choice(1.0, -0.5),
    }


def _sample_activation(draw: Draw) -> Arguments:
    input = draw.floats(draw.choice(*_SHAPES), scale=draw.choice(1.0, 20.0))
    return {"input": input, "function": draw.choice(*FUNCTIONS)}


def _sample_transpose(draw: Draw) -> Arguments:
    shape = draw.choice(*_SHAPES)
    rank = max(len(shape), 1)
    return {"input": draw.floats(shape), "dim0": draw.integer(0, rank - 1), "dim1": -draw.integer(1, rank)}


def _gibibyte(device: torch.device, **settings: object) -> Arguments:
    return {"input": normal(device, *GIBIBYTE), **settings}


def _add_workload(device: torch.device, *, bias: bool) -> Arguments:
    return _gibibyte(device, other=normal(device, *GIBIBYTE[1 if bias else 0 :]))


CASES = (
    OpCase.of(
        ops.add,
        _sample_add,
        {"1GiB": partial(_add_workload, bias=False), "1GiB-bias": partial(_add_workload, bias=True)},
        differentiable=("input", "other"),
    ),
    OpCase.of(
        ops.activation,
        _sample_activation,
        {f"1GiB-{function}": partial(_gibibyte, function=function) for function in FUNCTIONS},
        differentiable=("input",),
    ),
    OpCase.of(ops.transpose, _sample_transpose, {"1GiB": _gibibyte}, differentiable=("input",)),
)
