"""The 4-bit layers' Gluon kernel: on a Hopper GPU if there is one, and otherwise in the simulator."""

import pytest
import torch

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.quantized import launchers
from opweld.custom_ops.gemm.quantized.hopper import config, kernel, launcher
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops import gluon_simulator


@pytest.fixture
def kernels(device, monkeypatch):
    """Those that were launched. With four SMs, a program takes several tiles, and a last wave of two is split."""
    real, launched = devices.device_info(torch.empty(0, device=device).device), []
    if not real.is_hopper:
        pytest.skip("needs a Hopper GPU, or none")
    for module in (launchers, launcher):
        monkeypatch.setattr(module, "device_info", lambda device: real._replace(specializes_warps=True, num_sms=4))
    monkeypatch.setattr(config, "_MIN_STEPS", 1)
    run = Launch.run if device == "cuda" else gluon_simulator.simulate
    with intercepted_launches(lambda launch: (launched.append(launch.kernel), run(launch))):
        yield launched


def packed(scheme, outputs, inputs, device):
    """Integers come with a group size, a dtype of scales and whether they have zero points."""
    if isinstance(scheme, str):
        return opweld.QuantizedWeight.quantize(torch.randn(outputs, inputs) * inputs**-0.5, scheme).to(device)
    group, dtype, has_zeros = scheme
    codes, zeros = (torch.randint(16, (outputs, size), dtype=torch.uint8) for size in (inputs, inputs // group))
    scales = ((torch.rand(zeros.shape) + 0.5) * inputs**-0.5 / 6).to(dtype)
    return opweld.QuantizedWeight.from_codes(codes, "int4", scales, group, zeros if has_zeros else None).to(device)


SCHEMES = {
    "int4": (128, torch.bfloat16, True),
    "int4-group32": (32, torch.float16, False),
    "int4-group48": (48, torch.float32, True),
    "int4-channel": (384, torch.float32, True),
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
}
BOTH = {kernel.quantized_gemm_by_warpgroups, kernel.reduce_splits}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_format_meets_the_contract(scheme, dtype, kernels, randn, device):
    weight = packed(SCHEMES[scheme], 560, 384, device)
    shapes = {"x": (2, 75, 384), "bias": (560,), "residual": (2, 75, 560)}
    tensors = {name: randn(*shape, dtype=dtype, grad=False) for name, shape in shapes.items()}
    arguments = tensors | {"weight": weight.data, "layout": weight.layout, "outputs": 560}
    assert_meets_contract(CASES["quantized_linear"], arguments, differentiate=False)
    assert set(kernels) == BOTH


@pytest.mark.parametrize("rows", [config.MIN_ROWS, 300])
def test_three_layers_share_a_launch(rows, kernels, randn, device):
    outputs = {"q": 270, "k": 7, "v": 128}
    weights = {name: packed(SCHEMES["int4"], size, 256, device) for name, size in outputs.items()}
    arguments = {f"{name}_weight": weight.data for name, weight in weights.items()}
    arguments |= {"layout": weights["q"].layout, "outputs": list(outputs.values()), "v_bias": randn(128, grad=False)}
    assert_meets_contract(CASES["quantized_qkv"], arguments | {"x": randn(rows, 256, dtype=torch.bfloat16, grad=False)})
    assert kernel.quantized_gemm_by_warpgroups in kernels


@pytest.mark.parametrize("is_one_weight", [False, True])
def test_a_gate_meets_its_up_layer(is_one_weight, kernels, randn, device):
    gate, up = (packed("nvfp4", 288 * (1 + is_one_weight), 256, device) for _ in range(2))
    arguments = {"gate_weight": gate.data, "up_weight": None if is_one_weight else up.data, "layout": gate.layout}
    arguments |= {"outputs": 288, "up_bias": randn(288, grad=False), "alpha": 1.702, "limit": 1.5, "up_offset": 1.0}
    x = randn(150, 256, dtype=torch.bfloat16, grad=False)
    assert_meets_contract(CASES["quantized_gate_up"], arguments | {"x": x}, differentiate=False)
    assert set(kernels) == BOTH
