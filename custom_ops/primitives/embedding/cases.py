"""Test and benchmark cases of the embedding."""

from functools import partial

import torch

from opweld.custom_ops.primitives.embedding import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal


def _sample(draw: Draw) -> Arguments:
    rows, width = draw.choice((11, 96), (150, 7), (1, 1), (3, 2100), (5, 0), (0, 8))
    shape = draw.choice((2, 9), (70,), (), (0,), (2, 3, 4)) if width < 1024 else (5,)
    return {
        "input": draw.integers(shape, *draw.choice((0, max(rows - 1, 0)), (-2, rows + 1))),
        "weight": draw.floats((rows, width)),
        "padding_idx": draw.choice(None, 0, -1) if rows else None,
        "scale_grad_by_freq": draw.choice(False, True),
    }


def _workload(device: torch.device, *, skewed: bool, rows: int = 131072, width: int = 4096) -> Arguments:
    """As many tokens as rows: each row once, or by Zipf's law as in text."""
    input = (rows ** torch.rand(rows, device=device)).long() - 1 if skewed else torch.randperm(rows, device=device)
    return {"input": input, "weight": normal(device, rows, width)}


def _cost(arguments: Arguments) -> Cost:
    input, weight = arguments["input"], arguments["weight"]
    return Cost(bytes_of(input) + (input.unique().numel() + input.numel()) * bytes_of(weight[0]), 0)


_WORKLOADS = {"1GiB": partial(_workload, skewed=False), "1GiB-zipf": partial(_workload, skewed=True)}

CASES = (OpCase.of(ops.embedding, _sample, _WORKLOADS, differentiable=("weight",), measure=_cost),)
