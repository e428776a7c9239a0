"""The linear layers' Gluon kernel: on a Hopper GPU if there is one, and otherwise in the simulator."""

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.dense import launchers
from opweld.custom_ops.gemm.dense.hopper import config, kernel, launcher
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops import gluon_simulator


@pytest.fixture
def launches(device, monkeypatch):
    """With two SMs, a program takes several tiles."""
    real, launched = devices.device_info(torch.empty(0, device=device).device), []
    if not real.is_hopper:
        pytest.skip("needs a Hopper GPU, or none")
    for module in (launchers, launcher):
        monkeypatch.setattr(module, "device_info", lambda device: real._replace(specializes_warps=True, num_sms=2))
    run = Launch.run if device == "cuda" else gluon_simulator.simulate
    with intercepted_launches(lambda launch: (launched.append(launch), run(launch))):
        yield launched


def check(op, shapes, settings, randn, launches, dtype=torch.bfloat16):
    tensors = {name: randn(*shape, dtype=dtype, grad=False) for name, shape in shapes.items()}
    scaled = {name: x * x.shape[-1] ** -0.5 if name.endswith("weight") else x for name, x in tensors.items()}
    assert_meets_contract(CASES[op], scaled | settings)
    assert {launch.kernel for launch in launches} == {kernel.linear_by_warpgroups}


LAYER = {"x": (3, 50, 200), "weight": (272, 200)}
# The op, the tensors' shapes, and the other arguments.
CALLS = {
    "gelu": ("fused_linear", LAYER | {"bias": (272,)}, {"activation": "gelu"}),
    "a gate for each sequence": ("fused_linear", LAYER | {"residual": (3, 50, 272), "gate": (3, 1, 272)}, {}),
    "a layer scale": ("fused_linear", LAYER | {"residual": (3, 50, 272), "gate": (272,), "bias": (272,)}, {}),
    "one step": ("fused_linear", {"x": (300, 8), "weight": (528, 8)}, {"activation": "relu"}),
    "three layers": (
        "fused_qkv",
        {"x": (150, 72), "q_weight": (272, 72), "k_weight": (16, 72), "v_weight": (80, 72), "v_bias": (80,)},
        {},
    ),
    "two layers": (
        "fused_qkv",
        {"x": (70, 600), "q_weight": (48, 600), "k_weight": (272, 600), "q_bias": (48,), "k_bias": (272,)},
        {},
    ),
    "gated": (
        "fused_gate_up",
        {"x": (150, 200), "gate_weight": (144, 200), "up_weight": (144, 200), "up_bias": (144,)},
        {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0},
    ),
}


@pytest.mark.parametrize("tiles", config.CANDIDATES, ids=lambda tiles: f"{tiles.block_m}x{tiles.block_n}")
@pytest.mark.parametrize("name", CALLS)
def test_each_tile_meets_the_contract(name, tiles, launches, randn, monkeypatch):
    monkeypatch.setattr(config, "CANDIDATES", (tiles,))
    check(*CALLS[name], randn, launches)


def test_a_last_wave_has_a_launch_of_its_own(launches, randn, monkeypatch):
    monkeypatch.setattr(config, "_LAUNCH_NANOSECONDS", 0)
    shapes = {"x": (2, 150, 64), "weight": (256, 64), "residual": (2, 150, 256), "gate": (2, 1, 256)}
    check("fused_linear", shapes, {}, randn, launches, torch.float16)
    assert {launch.arguments["first_row"] for launch in launches} == {0, 256}


@pytest.mark.parametrize("M", [33, 128, 1000, 4608, 25216])
@pytest.mark.parametrize("widths", [[768], [3072], [2048, 512, 512]], ids=str)
def test_the_launches_cover_each_row_once(M, widths):
    bands = config.bands_of(devices.H100, M, widths, 3072, parts=1)
    assert [band.first_row for band in bands] + [M] == [0] + [band.end_row for band in bands]
