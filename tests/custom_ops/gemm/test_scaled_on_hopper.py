"""The scaled GEMM's Gluon kernel: on a Hopper GPU if there is one, and otherwise in the simulator."""

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.scaled import config, gemm
from opweld.custom_ops.gemm.scaled.cases import rounded
from opweld.custom_ops.gemm.scaled.hopper import kernel, launcher
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops import gluon_simulator
from tests.custom_ops.gemm.eight_bit import experts_call
from tests.graph_passes.harness import cases


@pytest.fixture
def products(device, monkeypatch):
    """The kernels of the scaled products that were launched. With two SMs, a program takes several tiles."""
    real, launched = devices.device_info(torch.empty(0, device=device).device), []
    if not real.is_hopper:
        pytest.skip("needs a Hopper GPU, or none")
    for module in (gemm, launcher):
        monkeypatch.setattr(module, "device_info", lambda device: real._replace(specializes_warps=True, num_sms=2))
    monkeypatch.setattr(torch.autograd, "grad", torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad))
    run = Launch.run if device == "cuda" else gluon_simulator.simulate
    with intercepted_launches(lambda launch: (launched.append(launch.kernel), run(launch))):
        yield
    assert {each for each in launched if "scaled" in each.__name__} == {kernel.scaled_by_warpgroups}


def call_of(shapes, scalings, randn, dtype=torch.bfloat16):
    format, (of_x, of_weights) = (
        "int8" if scalings == "int8" else "fp8-exact",
        ("row",) * 2 if scalings == "int8" else scalings,
    )
    call = {"out_dtype": dtype}
    for name, shape in shapes.items():
        values = randn(*shape, dtype=dtype, grad=False)
        if name == "x":
            call["x"], call["x_scales"] = (
                each.clone(memory_format=torch.contiguous_format) for each in rounded(values, format, of_x, False)
            )
        elif name.endswith("weight"):
            parts = rounded(values * shape[-1] ** -0.5, format, of_weights, True)
            call[name], call[f"{name.removesuffix('weight') or 'weight_'}scales"] = (
                each.clone(memory_format=torch.contiguous_format) for each in parts
            )
        else:
            call[name] = values
    return call


LAYER = {"x": (3, 50, 400), "weight": (272, 400)}
GATED = {"x": (150, 272), "gate_weight": (144, 272), "up_weight": (144, 272)}
THREE = {"x": (150, 144), "q_weight": (272, 144), "k_weight": (16, 144), "v_weight": (80, 144)}
ROW, BLOCK = ("row", "row"), ("block", "block")
# The op, the tensors' shapes, the scalings of x and of the weights, and the other arguments.
CALLS = {
    "gelu": ("scaled_linear", LAYER | {"bias": (272,)}, ROW, {"activation": "gelu"}),
    "by tensor": ("scaled_linear", LAYER, ("tensor", "tensor"), {}),
    "gated residual": ("scaled_linear", LAYER | {"residual": (3, 50, 272), "gate": (3, 1, 272)}, ("block", "row"), {}),
    "blocks of weights": ("scaled_linear", LAYER | {"bias": (272,)}, ("row", "block"), {}),
    "int8": ("scaled_linear", LAYER | {"residual": (3, 50, 272)}, "int8", {}),
    "few rows in one step": ("scaled_linear", {"x": (5, 16), "weight": (528, 16)}, BLOCK, {}),
    "three layers": ("scaled_qkv", THREE | {"q_bias": (272,), "k_bias": (16,), "v_bias": (80,)}, ROW, {}),
    "gated": ("scaled_gate_up", GATED | {"gate_bias": (144,), "up_bias": (144,)}, BLOCK, {"limit": 1.5}),
    "quantised": (
        "scaled_linear_quantize",
        LAYER,
        ROW,
        {"up_weight": None, "up_scales": None, "activation": "sigmoid"},
    ),
    "gated and quantised": ("scaled_linear_quantize", LAYER | {"up_weight": (272, 400)}, BLOCK, {"activation": "silu"}),
}


@pytest.mark.parametrize("call", **cases(CALLS))
def test_each_epilogue_meets_the_contract(call, products, randn):
    op, shapes, scalings, settings = call
    assert_meets_contract(CASES[op], call_of(shapes, scalings, randn) | settings)


@pytest.mark.parametrize("tiles", config.BY_WARPGROUPS, ids=lambda tiles: "x".join(map(str, tiles[:3])))
def test_each_tile_meets_the_contract(tiles, products, randn, monkeypatch):
    monkeypatch.setattr(config, "BY_WARPGROUPS", [tiles])
    op, shapes = ("scaled_gate_up", GATED) if tiles.pieces == 2 and tiles.piece_n == 64 else ("scaled_qkv", THREE)
    assert_meets_contract(CASES[op], call_of(shapes, BLOCK, randn, torch.float16))


@pytest.mark.parametrize("scalings", [ROW, BLOCK, "int8"], ids=str)
def test_groups_of_rows_meet_the_contract(scalings, products, randn, device):
    call = call_of({"x": (300, 272), "weight": (3, 144, 272), "bias": (3, 144)}, scalings, randn)
    assert_meets_contract(CASES["scaled_group_gemm"], call | {"sizes": torch.tensor([140, 0, 70], device=device)})


@pytest.mark.parametrize(("format", "static"), [("fp8", True), ("fp8-block128", False), ("int8", False)])
def test_quantised_experts_meet_the_contract(format, static, products, randn):
    assert_meets_contract(
        CASES["quantized_moe"], experts_call(randn, format, static, 70, 144, 128), differentiate=False
    )


def test_training_meets_the_contract(products, randn):
    shapes = {"x": (150, 144), "up": (150, 144), "weight": (272, 144), "second_weight": (16, 144)}
    call = {name: randn(*shape, dtype=torch.bfloat16, grad=False) for name, shape in shapes.items()}
    assert_meets_contract(CASES["fp8_linear_forward"], call)


def test_experts_train_within_the_contract(products, randn, device):
    shapes = {"x": (150, 144), "w13": (3, 256, 144), "w2": (3, 144, 128), "topk_weights": (150, 2)}
    call = {name: randn(*shape, dtype=torch.bfloat16, grad=False) / 4 for name, shape in shapes.items()}
    assert_meets_contract(CASES["fp8_moe_forward"], call | {"topk_ids": 2 * torch.randint(2, (150, 2), device=device)})
