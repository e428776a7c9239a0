"""Test and benchmark cases of sums and dot products."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.primitives.elementwise.cases import GIBIBYTE
from opweld.custom_ops.primitives.reduction import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal

_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}


def _sample_sum(draw: Draw) -> Arguments:
    shape = draw.choice((3, 96), (2, 5, 7), (), (1,), (0, 8), (20000,), (300, 70), (2, 9000), (2, 3, 4, 5))
    dim = [draw.choice(index, index - len(shape)) for index in range(len(shape)) if draw.choice(True, False)]
    settings = {"dim": dim or None, "keepdim": draw.choice(False, True), "dtype": draw.choice(None, torch.float32)}
    return {"input": draw.floats(shape), **settings}


def _sample_dot(draw: Draw) -> Arguments:
    shape = (draw.choice(96, 20000, 7, 1, 0, 8192),)
    return {"input": draw.floats(shape), "tensor": draw.floats(shape), "dtype": draw.choice(None, torch.float32)}


def _gibibyte(device: torch.device, dtype: torch.dtype) -> Tensor:
    rows, columns = GIBIBYTE
    return normal(device, 2 * rows // dtype.itemsize, columns, scale=4.0 if dtype == torch.int8 else 1.0).to(dtype)


def _sum_workload(device: torch.device, *, dtype: torch.dtype, dim: Sequence[int] | None = None) -> Arguments:
    return {"input": _gibibyte(device, dtype), "dim": dim}


def _dot_workload(device: torch.device, *, dtype: torch.dtype) -> Arguments:
    return {name: _gibibyte(device, dtype).flatten() for name in ("input", "tensor")}


CASES = (
    OpCase.of(
        ops.sum,
        _sample_sum,
        {f"1GiB-{name}": partial(_sum_workload, dtype=dtype) for name, dtype in _DTYPES.items()}
        | {f"1GiB-dim{dim}": partial(_sum_workload, dtype=torch.bfloat16, dim=[dim]) for dim in (0, 1)},
        differentiable=("input",),
        forward_only=("1GiB-int8",),
    ),
    OpCase.of(
        ops.dot,
        _sample_dot,
        {f"1GiB-{name}": partial(_dot_workload, dtype=dtype) for name, dtype in _DTYPES.items()},
        differentiable=("input", "tensor"),
        forward_only=("1GiB-int8",),
    ),
)
