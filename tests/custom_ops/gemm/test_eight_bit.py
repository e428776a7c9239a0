"""Quantised layers that round their activations, and the quantisers' exact results."""

import logging
import math

import pytest
import torch

import opweld
from opweld import QuantizedWeight
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.quantized import eight_bit
from opweld.custom_ops.layers.quantize import reference
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.fake_impls import quantize
from opweld.testing.accuracy import assert_meets_contract
from opweld.testing.capture import assert_repeats
from tests.custom_ops import gpus
from tests.custom_ops.gemm.eight_bit import FORMATS, experts_call, weight_of

ops = torch.ops.opweld


def kernels_of(function):
    launched = []
    with intercepted_launches(lambda launch: launched.append(launch.kernel.__name__)):
        function()
    return launched


def layer_call(op, weight, x):
    layer = {"x": x, "layout": weight.layout}
    norm = {"norm_weight": x[0].clone(), "eps": 1e-6}
    return (
        layer
        | {
            "quantized_linear": {"weight": weight.data, "outputs": weight.outputs},
            "quantized_qkv": {"q_weight": weight.data, "k_weight": weight.data.clone(), "v_weight": None}
            | {"outputs": [weight.outputs] * 2, **norm},
            "quantized_gate_up": {"gate_weight": weight.data, "up_weight": None, "outputs": weight.outputs // 2},
        }[op]
    )


@pytest.mark.parametrize("op", ["quantized_linear", "quantized_qkv", "quantized_gate_up"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 288, 1024), (20, 70, 200), (40, 288, 272)])
@pytest.mark.parametrize("format", FORMATS)
def test_layers_meet_the_contract(op, format, rows, outputs, inputs, randn):
    weight = weight_of(randn, format, op == "quantized_qkv", outputs, inputs)
    call = layer_call(
        op, weight, randn(rows, inputs, dtype=torch.float16 if rows == 20 else torch.bfloat16, grad=False)
    )
    assert_meets_contract(CASES[op], call)
    assert_repeats(CASES[op], call)
    assert any("scaled" in name for name in kernels_of(lambda: CASES[op].op(**call))) == (rows > 32)


@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (9, 128), (40, 128), (40, 72)])
@pytest.mark.parametrize(("format", "static"), [("fp8", False), ("fp8-block128", False), ("int8", True)])
def test_experts_meet_the_contract(format, static, tokens, width, randn):
    call = experts_call(randn, format, static, tokens, 272, width)
    assert_meets_contract(CASES["quantized_moe"], call)
    assert any("scaled" in name for name in kernels_of(lambda: ops.quantized_moe(**call))) == (tokens > 32)


@pytest.mark.parametrize("format", FORMATS)
def test_both_layouts_hold_the_same_weight(format, randn):
    dense = randn(2, 150, 300, grad=False)
    by_rows = QuantizedWeight.quantize(dense, format, format)
    assert by_rows.layout == f"v2:{format}"
    assert torch.equal(by_rows.dequantize(), QuantizedWeight.quantize(dense, format).dequantize())


def test_a_gpu_without_fp8_keeps_the_activations_and_says_so_once(randn, device, monkeypatch, caplog):
    real = devices.device_info(torch.empty(0, device=device).device)
    monkeypatch.setattr(eight_bit, "device_info", lambda device: real._replace(arch=gpus.RTX_3090.arch))
    eight_bit.say_that_fp8_is_lacking.cache_clear()
    weight, x = weight_of(randn, "fp8-block128", False, 144, 272), randn(77, 272, dtype=torch.float16, grad=False)
    with caplog.at_level(logging.WARNING, "opweld"):
        results = [opweld.linear(x, weight) for _ in range(2)]
    assert caplog.text.count("no FP8 tensor cores") == 1
    torch.testing.assert_close(results[0].float(), x.float() @ weight.dequantize().T, atol=4e-3, rtol=4e-3)


def every_16_bit_value(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return values[values.isfinite()].sort().values.view(-1, 256).to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("format", "static"), [*((each, None) for each in quantize.FORMATS), ("fp8", 0.3), ("int8", 0.5)]
)
def test_rows_get_exactly_the_references_codes(format, static, dtype, device):
    values, static = every_16_bit_value(dtype, device), static and torch.tensor([static], device=device)
    x = torch.cat((values, values.T.reshape(values.shape)))
    (codes, scales), expected = ops.quantize_rows(x, format, static), reference.quantize_rows(x, format, static)
    assert torch.equal(scales, expected[1])
    assert torch.equal(codes.float(), expected[0].float())


def test_a_power_of_two_gives_a_row_the_same_values_whole_and_by_blocks(randn):
    x = randn(5, 1024, dtype=torch.bfloat16, grad=False)
    whole, by_blocks = (reference.dequantized(*ops.quantize_rows(x, each), x.dtype) for each in ("fp8", "fp8-block128"))
    assert torch.equal(whole[x.abs() > 1e-3], by_blocks[x.abs() > 1e-3])


@pytest.mark.parametrize("value", [0.0, 1e30, math.inf, math.nan])
@pytest.mark.parametrize("format", FORMATS)
def test_a_row_spoils_no_other(format, value, randn):
    weight, x = weight_of(randn, format, False, 144, 272), randn(40, 272, dtype=torch.bfloat16, grad=False)
    spoilt = x.clone()
    spoilt[7, slice(None) if value == 0 else 5] = value
    found, expected = opweld.linear(spoilt, weight), opweld.linear(x, weight)
    assert torch.equal(found[:7], expected[:7]) and torch.equal(found[8:], expected[8:])
    assert found[7].isfinite().all() if math.isfinite(value) else found[7].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [4096, 14336])
def test_the_error_is_no_more_than_that_of_torchs_scaled_product(inputs, randn):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    (x, x_scales), (weight, scales) = (
        ops.quantize_rows(randn(1024, inputs, grad=False).abs(), "fp8-exact") for _ in "xw"
    )
    exact = (x.double() * x_scales) @ (weight.double() * scales).T
    ours = ops.scaled_linear(x, x_scales, weight, scales, torch.bfloat16)
    theirs = torch._scaled_mm(x, weight.T, x_scales, scales.T, out_dtype=torch.bfloat16)
    assert (ours - exact).norm() <= 1.001 * (theirs - exact).norm()
