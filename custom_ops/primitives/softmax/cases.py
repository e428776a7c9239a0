"""Test and benchmark cases of softmax."""

from functools import partial

import torch

from opweld.custom_ops.primitives.softmax import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal


def _sample(draw: Draw) -> Arguments:
    shape = draw.choice((3, 96), (2, 5, 7), (), (1,), (0, 8), (4, 0), (3, 5000), (2, 16400), (600, 40), (2, 3, 4, 5))
    return {
        "input": draw.floats(shape, scale=draw.choice(1.0, 10.0)),
        "dim": draw.choice(-1, 0, len(shape) // 2),
        "dtype": draw.choice(None, torch.float32),
    }


def _workload(device: torch.device, *, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Arguments:
    return {"input": normal(device, rows, width).to(dtype), "dim": -1}


# All but the one of few rows are a gibibyte.
_SHAPES = ((131072, 4096), (32768, 16384), (4096, 131072), (2048, 262144), (8, 131072))
_WORKLOADS = {f"{rows}x{width}": partial(_workload, rows=rows, width=width) for rows, width in _SHAPES}
_WORKLOADS["2048x131072-fp32"] = partial(_workload, rows=2048, width=131072, dtype=torch.float32)

CASES = (OpCase.of(ops.softmax, _sample, _WORKLOADS, differentiable=("input",)),)
