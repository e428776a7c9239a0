"""Test and benchmark cases of the quantised products. The layers have Llama 3.1 8B's sizes."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense.cases import HIDDEN, KEYS, SWIGLU_INPUTS, SWIGLU_OUTPUTS, WIDTH
from opweld.custom_ops.gemm.quantized import ops
from opweld.custom_ops.gemm.quantized.packing import pack
from opweld.custom_ops.gemm.quantized.rounding import round_matrix
from opweld.custom_ops.gemm.quantized.row_packing import pack_rows
from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.layers.norm.cases import sample_input_norm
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

OUTPUTS, INPUTS = WIDTH, HIDDEN

_SAMPLED_FORMATS = (
    "int4-group32", "nvfp4", "fp8-block128", "int8", "mxfp4", "fp8", "int4", "int8-group48", "int4-group4096",
)  # fmt: skip
_FORMATS = ("int4", "int8", "fp8", "fp8-block128", "nvfp4", "mxfp4")

Packer = Callable[..., tuple[Tensor, str]]


def quantized(weight: Tensor, format: str) -> tuple[Tensor, str]:
    """The data and the layout of a matrix, or of a stack of them. With "w8a8-" before it, a format rounds inputs."""
    rounded = (round_matrix(each, format.removeprefix("w8a8-")) for each in weight.reshape(-1, *weight.shape[-2:]))
    packed = [pack_rows(each) if format.startswith("w8a8-") else pack(*each) for each in rounded]
    data = torch.stack([data for data, _ in packed])
    return data.view(*weight.shape[:-2], *data.shape[1:]), packed[0][1].name


def sample_packer(draw: Draw) -> Packer:
    """Makes weights of one format. Beside what rounding gives, 8-bit codes may have zero points, as in GPTQ."""
    format, stored = draw.choice(*_SAMPLED_FORMATS), draw.choice(torch.bfloat16, torch.float16)
    shifted = format.startswith("int8") and draw.choice(False, True)

    def make(*shape: int) -> tuple[Tensor, str]:
        matrices = []
        for matrix in draw.floats(shape, stored, shape[-1] ** -0.5).reshape(-1, *shape[-2:]):
            rounded = round_matrix(matrix, format)
            if shifted:
                rounded = rounded._replace(zeros=rounded.codes[:, : rounded.scales.shape[1]], scales=rounded.scales / 2)
            data, layout = pack(*rounded)
            matrices.append(data)
        return draw.lay_out(torch.stack(matrices) if len(shape) == 3 else data), layout.name

    return make


def _sample_input(draw: Draw) -> Arguments:
    rows, inputs = draw.choice((1,), (), (2, 7), (24,), (70,), (0,)), draw.choice(256, 1, 200, 1024)
    return {"x": draw.floats((*rows, inputs)), **draw.choice({}, sample_input_norm(draw, inputs))}


def sample_bias(draw: Draw, *shape: int) -> Tensor | None:
    return draw.choice(None, draw.floats(shape))


def _sample_dense(draw: Draw) -> Arguments:
    *experts, outputs, inputs = draw.choice((64, 256), (1, 1), (3, 37, 200))
    weight, layout = sample_packer(draw)(*experts, outputs, inputs)
    return {"weight": weight, "layout": layout, "outputs": outputs, "inputs": inputs, "dtype": draw.dtype}


def _sample_linear(draw: Draw) -> Arguments:
    arguments, outputs = _sample_input(draw), draw.choice(64, 1, 139)
    weight, layout = sample_packer(draw)(outputs, arguments["x"].shape[-1])
    residual = draw.choice(None, draw.floats((*arguments["x"].shape[:-1], outputs)))
    layer = {"weight": weight, "layout": layout, "outputs": outputs, "bias": sample_bias(draw, outputs)}
    return arguments | layer | {"residual": residual}


def _sample_qkv(draw: Draw) -> Arguments:
    arguments, make = _sample_input(draw), sample_packer(draw)
    arguments |= {"v_weight": None, "outputs": draw.choice([64, 16, 16], [70, 1, 41], [5, 32])}
    for name, outputs in zip("qkv", arguments["outputs"], strict=False):
        weight, layout = make(outputs, arguments["x"].shape[-1])
        arguments |= {f"{name}_weight": weight, f"{name}_bias": sample_bias(draw, outputs), "layout": layout}
    return arguments


def _sample_gate_up(draw: Draw) -> Arguments:
    arguments, make, outputs = _sample_input(draw), sample_packer(draw), draw.choice(32, 96, 1, 75)
    inputs, joined = arguments["x"].shape[-1], draw.choice(False, True)
    gate_weight, layout = make(2 * outputs if joined else outputs, inputs)
    weights = {"gate_weight": gate_weight, "up_weight": None if joined else make(outputs, inputs)[0]}
    biases = {name: sample_bias(draw, outputs) for name in ("gate_bias", "up_bias")}
    return arguments | weights | biases | {"layout": layout, "outputs": outputs} | sample_gating(draw)


def _layer(device: torch.device, format: str, outputs: int, inputs: int) -> tuple[Tensor, str]:
    return quantized(normal(device, outputs, inputs, scale=inputs**-0.5), format)


def _dense_workload(device: torch.device) -> Arguments:
    weight, layout = _layer(device, "int4", OUTPUTS, INPUTS)
    return {"weight": weight, "layout": layout, "outputs": OUTPUTS, "inputs": INPUTS, "dtype": torch.bfloat16}


def _linear_workload(device: torch.device, format: str, rows: int, outputs: int, inputs: int) -> Arguments:
    weight, layout = _layer(device, format, outputs, inputs)
    return {"x": normal(device, rows, inputs), "weight": weight, "layout": layout, "outputs": outputs}


def _qkv_workload(device: torch.device, format: str, rows: int) -> Arguments:
    outputs = [INPUTS, KEYS, KEYS]
    (q, layout), (k, _), (v, _) = (_layer(device, format, count, INPUTS) for count in outputs)
    layers = {"q_weight": q, "k_weight": k, "v_weight": v, "layout": layout, "outputs": outputs}
    return {"x": normal(device, rows, INPUTS), **layers, "norm_weight": normal(device, INPUTS), "eps": 1e-5}


def _swiglu_workload(device: torch.device, format: str, rows: int) -> Arguments:
    weight, layout = _layer(device, format, 2 * SWIGLU_OUTPUTS, SWIGLU_INPUTS)
    layers = {"gate_weight": weight, "up_weight": None, "layout": layout, "outputs": SWIGLU_OUTPUTS}
    return {"x": normal(device, rows, SWIGLU_INPUTS), **layers}


def by_format_and_rows(
    make: Callable[..., Arguments], formats: tuple[str, ...], counts: tuple[int, ...], name: str = "M", **sizes: int
) -> Mapping[str, Callable[[torch.device], Arguments]]:
    return {
        f"{each}-{name}{rows}": partial(make, format=each, rows=rows, **sizes) for each in formats for rows in counts
    }


def product_cost(arguments: Arguments, layers: int = 1) -> Cost:
    (rows, inputs), outputs = arguments["x"].shape, arguments["outputs"]
    return Cost(bytes_of(*arguments.values()) + 2 * rows * outputs, 2 * rows * inputs * outputs * layers)


SCALES_THE_SUM = Exemption(
    Waived.PROPAGATION,
    NOT_FINITE,
    "The reference scales each code and takes off its zero point, where the kernel does so to their sum.",
)
_REFUSED_WEIGHTS = Exemption(
    Waived.ALL, rf"{NOT_FINITE} in (\w*(?<!norm_)weight|w13|w2)$", "`QuantizedWeight` refuses to pack such values."
)
EXEMPTIONS = (SCALES_THE_SUM, _REFUSED_WEIGHTS)

CASES = (
    OpCase.of(ops.dequantize, _sample_dense, {"int4": _dense_workload}, exemptions=(_REFUSED_WEIGHTS,)),
    OpCase.of(
        ops.quantized_linear,
        _sample_linear,
        {
            **by_format_and_rows(_linear_workload, _FORMATS, (1, 4, 16, 64, 256, 2048), outputs=OUTPUTS, inputs=INPUTS),
            **by_format_and_rows(
                _linear_workload, ("int4",), (1, 16, 64, 256), "down-M", outputs=INPUTS, inputs=OUTPUTS
            ),
        },
        differentiable=("x", "bias", "residual"),
        frozen_by=("eps",),
        measure=product_cost,
        exemptions=EXEMPTIONS,
    ),
    OpCase.of(
        ops.quantized_qkv, _sample_qkv, by_format_and_rows(_qkv_workload, ("int4",), (1, 16)), exemptions=EXEMPTIONS
    ),
    OpCase.of(
        ops.quantized_gate_up,
        _sample_gate_up,
        by_format_and_rows(
            _swiglu_workload, ("int4", "nvfp4", "fp8"), (1, 4, 16, 17, 32, 64, 128, 256, 1024, 4096), "T"
        ),
        differentiable=("x", "gate_bias", "up_bias"),
        frozen_by=("eps",),
        measure=partial(product_cost, layers=2),
        exemptions=EXEMPTIONS,
    ),
)
