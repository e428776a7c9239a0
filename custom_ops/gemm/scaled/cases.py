"""Test and benchmark cases of the scaled products. The layers have Llama 3.1 8B's sizes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense.cases import HIDDEN, KEYS, TOKENS, WIDTH
from opweld.custom_ops.gemm.scaled import ops
from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.layers.quantize.cases import decoded, sample_static_scale
from opweld.custom_ops.layers.quantize.reference import quantize_blocks, quantize_rows
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls.elementwise import FUNCTIONS

# Rows, outputs and inputs.
SHAPES = {"up": (TOKENS, WIDTH, HIDDEN), "down": (TOKENS, HIDDEN, WIDTH), "rows256": (256, WIDTH, HIDDEN)}
STORED = ("x", *(prefix + name for prefix in ("", "q_", "k_", "v_", "gate_", "up_") for name in ("weight", "scales")))
STORED += ("x_scales", "weight_scales", "static_scale")


def rounded(values: Tensor, format: str, scaling: str, is_weight: bool) -> tuple[Tensor, Tensor]:
    """`scaling` is "row", "block" or "tensor"."""
    if scaling == "block" and is_weight:
        return quantize_blocks(values)[:2]  # type: ignore[return-value]
    if scaling == "tensor":
        count = len(values) if values.dim() == 3 and is_weight else 1
        codes, scales = quantize_rows(torch.cat((values.new_ones(count, 1) / 64, values.reshape(count, -1)), 1), format)
        return codes[:, 1:].reshape(values.shape), scales[..., None] if values.dim() == 3 and is_weight else scales[0]
    return quantize_rows(values, "fp8-block128" if scaling == "block" else format)


class Operands(NamedTuple):
    """Draws the operands of one call."""

    draw: Draw
    format: str
    scaling: str
    """Of the weights."""

    @staticmethod
    def of(draw: Draw) -> "Operands":
        return Operands(
            draw, *draw.choice(*(("fp8-exact", each) for each in ("row", "block", "tensor")), ("int8", "row"))
        )

    def input(self, *shape: int) -> Arguments:
        scaling = self.draw.choice("row", "tensor", "row" if self.format == "int8" else "block")
        parts = rounded(self.draw.floats(shape), self.format, scaling, is_weight=False)
        return dict(zip(("x", "x_scales"), map(self.draw.lay_out, parts), strict=True)) | {"out_dtype": self.draw.dtype}

    def layer(self, prefix: str, *shape: int) -> Arguments:
        parts = rounded(self.draw.floats(shape, scale=shape[-1] ** -0.5), self.format, self.scaling, is_weight=True)
        names = (f"{prefix}weight", f"{prefix or 'weight_'}scales")
        bias = {f"{prefix}bias": self.draw.choice(None, self.draw.floats(shape[:-1]))}
        return dict(zip(names, map(self.draw.lay_out, parts), strict=True)) | bias


def _sample_input(operands: Operands) -> tuple[Arguments, int]:
    rows, inputs = operands.draw.choice((40,), (3, 50), (), (0,)), operands.draw.choice(272, 128, 70, 1)
    return operands.input(*rows, inputs), inputs


def _sample_linear(draw: Draw) -> Arguments:
    (arguments, inputs), outputs = _sample_input(operands := Operands.of(draw)), draw.choice(144, 16, 37, 1)
    rows = arguments["x"].shape[:-1]
    leading = draw.choice([draw.choice(1, size) for size in rows], [])
    return {
        **arguments,
        **operands.layer("", outputs, inputs),
        "residual": draw.choice(None, draw.floats((*rows, outputs))),
        "activation": draw.choice(None, draw.choice(*FUNCTIONS)),
        "gate": draw.choice(None, draw.floats((*leading, outputs))),
    }


def _sample_qkv(draw: Draw) -> Arguments:
    arguments, inputs = _sample_input(operands := Operands.of(draw))
    arguments |= {"v_weight": None, "v_scales": None}
    for prefix, outputs in zip(("q_", "k_", "v_"), draw.choice((144, 16, 16), (19, 41), (32, 48)), strict=False):
        arguments |= operands.layer(prefix, outputs, inputs)
    return arguments


def _sample_gate_up(draw: Draw) -> Arguments:
    (arguments, inputs), outputs = _sample_input(operands := Operands.of(draw)), draw.choice(144, 16, 37)
    return (
        arguments
        | operands.layer("gate_", outputs, inputs)
        | operands.layer("up_", outputs, inputs)
        | sample_gating(draw)
    )


def _sample_quantizing(draw: Draw) -> Arguments:
    (arguments, inputs), outputs = _sample_input(operands := Operands.of(draw)), draw.choice(144, 256, 37)
    arguments |= operands.layer("", outputs, inputs) | sample_static_scale(draw)
    if draw.choice(True, False):
        return arguments | operands.layer("up_", outputs, inputs) | {"activation": "silu"} | sample_gating(draw)
    return arguments | {"up_weight": None, "up_scales": None, "activation": draw.choice(None, "gelu_tanh", "sigmoid")}


def workload(device: torch.device, scaling: str, rows: int, layers: Mapping[str, tuple[int, ...]]) -> Arguments:
    """`scaling` may also be "int8", which is by row."""
    format, scaling = ("int8", "row") if scaling == "int8" else ("fp8-exact", scaling)
    inputs = next(iter(layers.values()))[-1]
    x, x_scales = rounded(normal(device, rows, inputs), format, scaling, is_weight=False)
    arguments = {"x": x.clone(memory_format=torch.contiguous_format), "x_scales": x_scales, "out_dtype": torch.bfloat16}
    for prefix, shape in layers.items():
        weight, scales = rounded(normal(device, *shape, scale=inputs**-0.5), format, scaling, is_weight=True)
        arguments |= {
            f"{prefix}weight": weight.clone(memory_format=torch.contiguous_format),
            f"{prefix or 'weight_'}scales": scales,
        }
    return arguments


def cost(arguments: Arguments, results: int = 0) -> Cost:
    """`results` are the bytes of a row's outputs, if they are not one of 16 bits for each of the weights' rows."""
    rows, inputs = arguments["x"].shape
    outputs = sum(value.shape[-2] for name, value in arguments.items() if name.endswith("weight"))
    return Cost(bytes_of(*arguments.values()) + rows * (results or 2 * outputs), 2 * rows * outputs * inputs)


def _case(op: Op, sample: Callable[[Draw], Arguments], layers: dict[str, int], results: int = 0) -> OpCase:
    shapes = {prefix: (outputs, HIDDEN) for prefix, outputs in layers.items()}
    workloads = {each: partial(workload, scaling=each, rows=TOKENS, layers=shapes) for each in ("row", "block")}
    return OpCase.of(op, sample, workloads, measure=partial(cost, results=results), stored=STORED)


def _quantizing_workload(device: torch.device) -> Arguments:
    return workload(device, "row", TOKENS, dict.fromkeys(("", "up_"), (WIDTH, HIDDEN))) | {"activation": "silu"}


CASES = (
    OpCase.of(
        ops.scaled_linear,
        _sample_linear,
        {
            f"{scaling}-{name}": partial(workload, scaling=scaling, rows=rows, layers={"": (outputs, inputs)})
            for scaling in ("row", "block", "int8")
            for name, (rows, outputs, inputs) in SHAPES.items()
        },
        measure=cost,
        stored=STORED,
    ),
    _case(ops.scaled_qkv, _sample_qkv, {"q_": HIDDEN, "k_": KEYS, "v_": KEYS}),
    _case(ops.scaled_gate_up, _sample_gate_up, {"gate_": WIDTH, "up_": WIDTH}, 2 * WIDTH),
    OpCase.of(
        ops.scaled_linear_quantize,
        _sample_quantizing,
        {"gate-up": _quantizing_workload},
        measure=partial(cost, results=WIDTH),
        stored=STORED,
        decode=decoded,
    ),
)
