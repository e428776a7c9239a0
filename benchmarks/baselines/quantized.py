"""Baselines for the quantised GEMMs: the same weights dense in bfloat16, and other int4 kernels on the same codes."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, OnOwnInputs, as_is
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.marlin import reference as marlin
from opweld.custom_ops.gemm.quantized.ops import dequantize
from opweld.custom_ops.gemm.quantized.packing import factors_of
from opweld.custom_ops.layers.glu.ops import gated_activation
from opweld.custom_ops.runtime.case import Arguments
from opweld.fake_impls.weight_layout import parse_strips

Layer = Callable[[Tensor], Tensor]
MakeLayer = Callable[[Tensor, str, int, int], Layer]
"""From a packed weight, its layout, its outputs and its inputs."""


def _cublas(weight: Tensor, layout: str, outputs: int, inputs: int) -> Layer:
    dense = dequantize(weight, layout, outputs, inputs, torch.bfloat16)
    return lambda x: F.linear(x, dense)


def _int4_parts(weight: Tensor, layout: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor, Tensor, int]:
    parsed = parse_strips(layout)
    codes, scales, zeros = factors_of(weight, parsed, outputs, inputs, torch.float32)
    assert zeros is not None
    return codes, scales, zeros.float(), parsed.group


def _torch_int4(*weight: Any) -> Layer:
    codes, scales, zeros, group = _int4_parts(*weight)
    packed = torch.ops.aten._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    factors = torch.stack((scales.T, ((8 - zeros) * scales).T), -1).bfloat16()
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, packed, group, factors)


def _gemlite(*weight: Any) -> Layer:
    from gemlite.helper import A16W4_HQQ_INT

    codes, scales, zeros, _ = _int4_parts(*weight)
    return A16W4_HQQ_INT(codes.device, torch.bfloat16).from_weights(codes, scales, zeros)


def _linear(make: MakeLayer) -> OnOwnInputs:
    def convert(arguments: Arguments) -> Arguments:
        x = arguments["x"]
        return {"x": x, "layer": make(arguments["weight"], arguments["layout"], arguments["outputs"], x.shape[-1])}

    return OnOwnInputs(convert, as_is(lambda x, layer: layer(x)))


def _swiglu(make: MakeLayer) -> OnOwnInputs:
    """The activation is our kernel, which runs at the speed of memory."""

    def convert(arguments: Arguments) -> Arguments:
        joined = {"weight": arguments["gate_weight"], "outputs": 2 * arguments["outputs"]}
        return _linear(make).convert(arguments | joined)

    return OnOwnInputs(convert, as_is(lambda x, layer: gated_activation(*layer(x).chunk(2, -1))))


def _dense(op: str, sizes: Callable[[Arguments], dict[str, tuple[str, int, int]]]) -> Lineup:
    """Our dense op. `sizes` gives each weight's layout, outputs and inputs."""

    def convert(arguments: Arguments) -> Arguments:
        kept = {name: value for name, value in arguments.items() if isinstance(value, Tensor) or name == "eps"}
        weights = sizes(arguments).items()
        return kept | {name: dequantize(arguments[name], *size, torch.bfloat16) for name, size in weights}

    return {f"bfloat16 {op}": OnOwnInputs(convert, as_is(CASES[op].op))}


def _qkv_sizes(arguments: Arguments) -> dict[str, tuple[str, int, int]]:
    layers = zip("qkv", arguments["outputs"], strict=True)
    return {f"{name}_weight": (arguments["layout"], outputs, arguments["x"].shape[1]) for name, outputs in layers}


def _group_sizes(arguments: Arguments) -> dict[str, tuple[str, int, int]]:
    return {"weight": (arguments["layout"], arguments["outputs"], arguments["x"].shape[1])}


def _expert_sizes(arguments: Arguments) -> dict[str, tuple[str, int, int]]:
    hidden, width = arguments["x"].shape[1], arguments["width"]
    return {"w13": (arguments["w13_layout"], 2 * width, hidden), "w2": (arguments["w2_layout"], hidden, width)}


def _marlin_dense(arguments: Arguments) -> Arguments:
    weight = (arguments["weights"], arguments["scales"], arguments.get("zeros"), arguments.get("group_size", -1))
    matrix = marlin.dense(*weight, "k16n32" if "zeros" in arguments else "k16n16", torch.bfloat16)[0]
    return {"inputs": arguments["inputs"], "weight": matrix.T.contiguous()}


_INT4: dict[str, MakeLayer] = {"cuBLAS": _cublas, "torch int4": _torch_int4}
if importlib.util.find_spec("gemlite"):
    _INT4["GemLite"] = _gemlite

LINEUPS: dict[str, Lineup] = {
    "quantized_qkv": _dense("fused_qkv", _qkv_sizes),
    "quantized_group_gemm": _dense("group_gemm", _group_sizes),
    "quantized_moe": _dense("fused_moe", _expert_sizes),
    **{
        op: {"cuBLAS": OnOwnInputs(_marlin_dense, as_is(lambda inputs, weight: F.linear(inputs, weight)))}
        for op in ("marlin_w4a16", "marlin_w8a16")
    },
    **{
        f"{op}:{workload}": {
            name: enter(make) for name, make in (_INT4 if "int4" in workload else {"cuBLAS": _cublas}).items()
        }
        for op, enter in (("quantized_linear", _linear), ("quantized_gate_up", _swiglu))
        for workload in CASES[op].workloads
    },
}
