"""The experts' Gluon kernel: on a Hopper GPU if there is one, and otherwise in the simulator."""

from unittest import mock

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.moe.experts import grouped_gemm, ops
from opweld.custom_ops.moe.experts.hopper import launcher
from opweld.custom_ops.runtime import devices, replay
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.testing.accuracy import assert_meets_contract, results_of
from tests.custom_ops import gluon_simulator
from tests.custom_ops.moe.bounded import bounded_case, pairs_in
from tests.graph_passes.harness import cases


@pytest.fixture
def on_hopper(device, monkeypatch):
    """With two SMs, a program takes several tiles."""
    real = devices.device_info(torch.empty(0, device=device).device)
    if not real.is_hopper:
        pytest.skip("needs a Hopper GPU, or none")
    for module in (grouped_gemm, launcher):
        monkeypatch.setattr(module, "device_info", lambda device: real._replace(specializes_warps=True, num_sms=2))
    monkeypatch.setattr(torch.autograd, "grad", torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad))


@pytest.fixture
def forms(on_hopper, device):
    """Those of the products by warpgroups, and the names of the other kernels."""
    seen, run = set(), Launch.run if device == "cuda" else gluon_simulator.simulate

    def note(launch):
        seen.add(launch.arguments["T"].form if launch.kernel.is_gluon() else launch.kernel.__name__)
        run(launch)

    with intercepted_launches(note):
        yield seen


def weight(randn, experts, outputs, inputs, dtype, transposed):
    stored = randn(experts, *((inputs, outputs) if transposed else (outputs, inputs)), dtype=dtype, grad=False)
    return (stored.mT if transposed else stored) * inputs**-0.5


def layer(randn, hidden=80, width=144, dtype=torch.bfloat16, transposed=False, biased=False, **settings):
    """Its experts have two tiles and a few rows, none, one row, and half a tile and a row. Some rows have no expert."""
    ids = torch.tensor([0] * 270 + [2] + [3] * 65 + [-1] * 50 + [4] * 14)
    x = randn(len(ids) // 2, hidden, dtype=dtype, grad=False)
    biases = {"b13": 2 * width, "b2": hidden} if biased else {}
    return {
        "x": x,
        "w13": weight(randn, 4, 2 * width, hidden, dtype, transposed),
        "w2": weight(randn, 4, hidden, width, dtype, transposed),
        "topk_weights": randn(len(x), 2, dtype=torch.float32, grad=False),
        "topk_ids": ids[torch.randperm(len(ids))].view(-1, 2).to(x.device),
        **{name: randn(4, size, dtype=dtype, grad=False) for name, size in biases.items()},
        **settings,
    }


GPT_OSS = {"transposed": True, "biased": True, "interleaved": True, "alpha": 1.702, "limit": 1.5, "up_offset": 1.0}
LAYERS = {
    "halves": ({"width": 272}, {"halves", "derivative"}),
    "gelu, of two tiles": ({"hidden": 272, "width": 16, "activation": "gelu_tanh"}, {"halves", "derivative"}),
    "float16 with biases": ({"dtype": torch.float16, "biased": True}, {"halves", "_gate_backward"}),
    "as in gpt-oss": (GPT_OSS, {"interleaved", "_gate_backward"}),
    "transposed halves": ({"transposed": True}, {"_grouped_gemm", "derivative"}),
}


@pytest.mark.parametrize(("settings", "expected"), **cases(LAYERS))
def test_a_layer_and_its_gradients_meet_the_contract(settings, expected, forms, randn):
    assert_meets_contract(CASES["fused_moe"], layer(randn, **settings))
    assert forms >= expected | {"plain", "outer"} and "_outer_products" not in forms


def test_only_the_pairs_of_an_expert_need_a_row(forms, randn):
    call = layer(randn)
    assert_meets_contract(bounded_case(pairs_in(call)), call)
    assert forms >= {"halves", "derivative", "plain", "outer"}


def test_a_layer_with_no_row_of_any_expert(forms, randn):
    call = layer(randn)
    found = results_of(CASES["fused_moe"].op, CASES["fused_moe"], call | {"topk_ids": call["topk_ids"] * 0 - 1}, True)
    assert not any(result.any() for result in found.values()) and "derivative" in forms


@pytest.mark.slow
def test_frozen_experts_give_the_same_gradient_to_their_input(forms, randn):
    call = layer(randn)
    x, w2 = call["x"].requires_grad_(), call["w2"].clone().requires_grad_()
    (frozen,) = torch.autograd.grad(ops.fused_moe(**call).square().sum(), x)
    assert "derivative" in forms and "outer" not in forms
    assert torch.equal(frozen, torch.autograd.grad(ops.fused_moe(**call | {"w2": w2}).square().sum(), (x, w2))[0])


@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_product_keeps_each_experts_rows_to_itself(transposed, forms, randn):
    """The tiles of the first and the last expert reach into rows that are not finite."""
    x, sizes = randn(400, 48, dtype=torch.bfloat16, grad=False), torch.tensor([130, 70, 150])
    call = {"x": x, "weight": weight(randn, 3, 272, 48, x.dtype, transposed), "sizes": sizes.to(x.device)}
    assert_meets_contract(CASES["group_gemm"], call)
    x[130:200] = x[350:] = torch.nan
    found = results_of(CASES["group_gemm"].op, CASES["group_gemm"], call, True)
    assert found["gradient of weight"][::2].isfinite().all() and not found["output 0"][350:].any()
    assert found["output 0"].isnan().any(1).sum() == 70 and forms >= {"plain", "outer"}


def test_both_directions_can_be_replayed(on_hopper, randn, monkeypatch):
    replays = []
    for step in (ops.fused_moe_forward, ops.fused_moe_backward):

        def watched(arguments, step=step):
            with mock.patch.object(Launch, "run"), mock.patch.object(Launch, "prepared"):
                result, found = replay._watch(step._compute, arguments)
            replays.append(found)
            return result

        monkeypatch.setattr(step, "replays", watched)
    results_of(CASES["fused_moe"].op, CASES["fused_moe"], layer(randn), True)
    assert len(replays) == 2 and all(replays)
