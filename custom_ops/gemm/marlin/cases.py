"""Test and benchmark cases of the marlin products."""

from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.gemm.marlin import ops
from opweld.custom_ops.gemm.quantized.cases import INPUTS, OUTPUTS, SCALES_THE_SUM
from opweld.custom_ops.gemm.quantized.packing import reinterpret
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.fake_impls.marlin import ACROSS, FORMATS, SCALE_DTYPES, TILE_INTS, strip_of


def _sample_words(draw: Draw, *shape: int) -> Tensor:
    fields = draw.integers((*shape[:-1], 4 * shape[-1]), 0, 255).to(torch.uint8)
    return draw.lay_out(reinterpret(fields, torch.int32))


def _sample(draw: Draw, bits: int) -> Arguments:
    batch, rows = draw.choice((1, 3), (2, 1), (3, 20), (1, 70), (2, 0), (0, 2))
    inputs, outputs = draw.choice((256, 64), (16, 32), (208, 96))
    format, group_size, batch_first = draw.choice(*FORMATS[bits]), draw.choice(64, -1, 32, 96), draw.choice(True, False)
    grouped, other = (outputs, inputs) if format.endswith(ACROSS) else (inputs, outputs)
    groups = 1 if group_size == -1 else -(-grouped // group_size)
    arguments = {
        "inputs": draw.floats((batch, rows, inputs) if batch_first else (rows, batch, inputs)),
        "weights": _sample_words(draw, batch, inputs // 16, outputs // strip_of(bits), TILE_INTS),
        "scales": draw.floats((batch, groups, other), draw.choice(*SCALE_DTYPES[bits]), 2 ** (2 - bits) / inputs**0.5),
        "bias": draw.choice(None, draw.floats((outputs,)), draw.floats((batch, outputs))),
        "group_size": group_size,
        "format": format,
        "batch_first": batch_first,
    }
    if bits == 4:
        arguments["zeros"] = draw.choice(_sample_words(draw, batch, groups, other // 8), None)
    return arguments


def _workload(device: torch.device, bits: int, rows: int) -> Arguments:
    def words(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)

    groups = INPUTS // 128
    arguments = {
        "inputs": normal(device, 1, rows, INPUTS),
        "weights": words(1, INPUTS // 16, OUTPUTS // strip_of(bits), TILE_INTS),
    }
    if bits == 8:
        return arguments | {"scales": normal(device, 1, 1, OUTPUTS, scale=2e-4).float()}
    scales = normal(device, 1, groups, OUTPUTS, scale=3e-3)
    return arguments | {"scales": scales, "zeros": words(1, groups, OUTPUTS // 8), "group_size": 128}


def _cost(arguments: Arguments) -> Cost:
    rows = arguments["inputs"].shape[1]
    return Cost(bytes_of(*arguments.values()) + 2 * rows * OUTPUTS, 2 * rows * INPUTS * OUTPUTS)


CASES = tuple(
    OpCase.of(
        op,
        partial(_sample, bits=bits),
        {f"M{rows}": partial(_workload, bits=bits, rows=rows) for rows in (1, 16, 64, 2048)},
        differentiable=("inputs", "bias"),
        measure=_cost,
        stored=("scales",),
        exemptions=(SCALES_THE_SUM,),
    )
    for op, bits in ((ops.marlin_w4a16, 4), (ops.marlin_w8a16, 8))
)
