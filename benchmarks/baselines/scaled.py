"""Baselines for the products in 8 bits: torch's own on the same codes, and ours in bfloat16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, OnOwnInputs, as_is, under_inductor
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.layers.quantize.reference import dequantized
from opweld.custom_ops.runtime.case import Arguments


def _torch_scaled(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Without `use_fast_accum`, which has more error than ours."""
    return torch._scaled_mm(x, weight.T, x_scales, weight_scales.T, out_dtype=out_dtype)


def _with_scales_for_torch(arguments: Arguments) -> Arguments:
    """It wants the scales of a block of K to lie together."""
    return arguments | {"x_scales": arguments["x_scales"].T.contiguous().T}


def _torch_integers(x: Tensor, weight: Tensor, **_: object) -> None:
    """The product alone, in int32, as if scaling it cost nothing."""
    torch._int_mm(x, weight.T)


def _in_bfloat16(arguments: Arguments) -> Arguments:
    pairs = (("x", "x_scales"), ("weight", "weight_scales"))
    dense = {codes: dequantized(arguments[codes], arguments[scales], torch.bfloat16) for codes, scales in pairs}
    return dense | {name: arguments[name] for name in arguments.keys() & {"sizes"}}


_CUBLAS = OnOwnInputs(_in_bfloat16, as_is(lambda x, weight: F.linear(x, weight)))
_FP8: Lineup = {"torch FP8": OnOwnInputs(_with_scales_for_torch, as_is(_torch_scaled)), "cuBLAS in bfloat16": _CUBLAS}
_INT8: Lineup = {"torch int8": as_is(_torch_integers), "cuBLAS in bfloat16": _CUBLAS}

LINEUPS: dict[str, Lineup] = {
    **{f"scaled_linear:{name}": _INT8 if "int8" in name else _FP8 for name in CASES["scaled_linear"].workloads},
    "scaled_group_gemm": {"bfloat16 group_gemm": OnOwnInputs(_in_bfloat16, as_is(CASES["group_gemm"].op))},
    "norm_quantize": {"Inductor": under_inductor(lambda **call: CASES["norm_quantize"].reference(**call)[:2])},
    "fp8_linear_forward": {"cuBLAS in bfloat16": as_is(lambda x, weight: F.linear(x, weight))},
    "fp8_moe_forward": {"bfloat16 fused_moe": as_is(CASES["fused_moe"].op)},
}
