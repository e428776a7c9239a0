"""Test and benchmark cases of the matrix product. The layers are those of Llama 3.1 8B and 70B."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of
from opweld.fake_impls.elementwise import FUNCTIONS

SQUARES = (2048, 4096, 8192, 16384)
TOKENS = 4096
# Outputs and inputs.
LAYERS = {
    "8b-qkv": (6144, 4096),
    "8b-up": (14336, 4096),
    "8b-down": (4096, 14336),
    "70b-qkv": (10240, 8192),
    "70b-up": (28672, 8192),
    "70b-down": (8192, 28672),
}
_GEMV_LAYERS = {"8b-out": (4096, 4096)} | {name: LAYERS[name] for name in ("8b-up", "8b-down")}


def _sample_operand(draw: Draw, *shape: int, scale: float = 1.0) -> Tensor:
    if len(shape) > 1 and draw.choice(False, True):
        return draw.floats((*shape[:-2], shape[-1], shape[-2]), scale=scale).mT
    return draw.floats(shape, scale=scale)


def _sample(draw: Draw) -> Arguments:
    rows, depth, columns = draw.choice((40, 72, 56), (1, 72, 8), (5, 70, 9), (67, 37, 1), (0, 8, 8), (3, 0, 5))
    batch, other_batch = draw.choice(((), ()), ((2,), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (2,)))
    if (batch, other_batch, rows) == ((), (), 40):
        depth = draw.choice(depth, 1000)  # Deep enough to be split.
    left = draw.choice(*[(*batch, rows, depth)] * 3, (depth,))
    right = draw.choice(*[(*other_batch, depth, columns)] * 3, (depth,))
    return {
        "input": _sample_operand(draw, *left),
        "other": _sample_operand(draw, *right, scale=max(depth, 1) ** -0.5),
        "bias": draw.choice(None, draw.floats((columns,))) if len(right) > 1 else None,
        # ReLU's slope jumps where a sum is near 0, so that one rounding can outweigh a whole gradient's error.
        "activation": draw.choice(None, draw.choice(*(name for name in FUNCTIONS if name != "relu"))),
    }


class _Size(NamedTuple):
    rows: int
    columns: int
    depth: int
    layout: str
    """A letter for each operand: "t" if it is transposed, as a layer's weight is, and "n" if not."""
    dtype: torch.dtype = torch.bfloat16


def _product(device: torch.device, size: _Size) -> Arguments:
    rows, columns, depth, layout, dtype = size

    def operand(letter: str, height: int, width: int, scale: float) -> Tensor:
        shape = (width, height) if letter == "t" else (height, width)
        values = torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)
        return values.T if letter == "t" else values

    return {"input": operand(layout[0], rows, depth, 1.0), "other": operand(layout[1], depth, columns, depth**-0.5)}


def _cost(arguments: Arguments) -> Cost:
    input, other = arguments["input"], arguments["other"]
    results = input.shape[0] * other.shape[1]
    return Cost(bytes_of(input, other) + results * input.element_size(), 2 * results * input.shape[1])


_SIZES: dict[str, tuple[Any, ...]] = {
    **{f"gemm-{side}": (side, side, side, "nn") for side in SQUARES},
    **{f"gemm-{name}": (TOKENS, *layer, "nt") for name, layer in LAYERS.items()},
    **{f"tf32-{side}": (side, side, side, "nn", torch.float32) for side in SQUARES},
    **{f"tf32-{name}": (TOKENS, *LAYERS[name], "nt", torch.float32) for name in ("8b-up", "8b-down")},
    **{f"gemv-{name}-{layout}": (1, *layer, layout) for name, layer in _GEMV_LAYERS.items() for layout in ("nt", "nn")},
    **{f"rows{rows}-{layout}": (rows, *LAYERS["8b-up"], layout) for rows in (16, 128) for layout in ("nt", "nn")},
    **{f"layout-{layout}": (4096, 4096, 4096, layout) for layout in ("nt", "tn", "tt")},
    "fp16-4096": (4096, 4096, 4096, "nn", torch.float16),
    "fp32-4096": (4096, 4096, 4096, "nn", torch.float32),
    "split-512x65536": (512, 512, 65536, "tn"),
}


CASES = (
    OpCase.of(
        ops.matmul,
        _sample,
        {name: partial(_product, size=_Size(*size)) for name, size in _SIZES.items()},
        differentiable=("input", "other", "bias"),
        measure=_cost,
    ),
)
