"""Layers with adapters. Their Gluon kernel runs on a Hopper GPU if there is one, and otherwise in the simulator."""

from unittest import mock

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.dense.hopper import config, kernel, launcher
from opweld.custom_ops.gemm.lora import launchers, ops
from opweld.custom_ops.gemm.quantized.cases import quantized
from opweld.custom_ops.gemm.scaled import config as scaled_config
from opweld.custom_ops.gemm.scaled import gemm as scaled
from opweld.custom_ops.runtime import devices, replay
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.fake_impls.lora import MLP_PREFIXES, PREFIXES
from opweld.testing.accuracy import assert_meets_contract, results_of
from tests.custom_ops import gluon_simulator
from tests.graph_passes.harness import cases


@pytest.fixture
def on_hopper(device, monkeypatch):
    """With two SMs, a program takes several tiles."""
    real = devices.device_info(torch.empty(0, device=device).device)
    if not real.is_hopper:
        pytest.skip("needs a Hopper GPU, or none")
    for module in (launchers, launcher, scaled):
        monkeypatch.setattr(module, "device_info", lambda device: real._replace(specializes_warps=True, num_sms=2))
    monkeypatch.setattr(torch.autograd, "grad", torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad))


@pytest.fixture
def launched(on_hopper, device):
    names, run = [], Launch.run if device == "cuda" else gluon_simulator.simulate
    with intercepted_launches(lambda launch: (names.append(launch.kernel.__name__), run(launch))):
        yield names


def call_of(randn, op, widths, ranks, rows=(2, 75), inputs=80, adapters=torch.float32, format=None, **settings):
    def floats(*shape, dtype=torch.bfloat16, scale=None):
        return randn(*shape, dtype=dtype, grad=False) * (scale or shape[-1] ** -0.5)

    shapes = [(width, inputs) for width in widths]
    if op == "gated_mlp":
        shapes = [shapes[0], shapes[0], shapes[0][::-1]]
    call = {"x": floats(*rows, inputs, scale=1), "scales": [2.0, 0.5, -1.0][: len(shapes)]} | settings
    for prefix, shape, rank in zip(MLP_PREFIXES if op == "gated_mlp" else PREFIXES, shapes, ranks, strict=False):
        call[f"{prefix}weight"], call[f"{prefix}bias"] = floats(*shape), floats(shape[0])
        if format:
            call[f"{prefix}weight"], call["layout"] = quantized(call[f"{prefix}weight"], format)
        if rank:
            call[f"{prefix}a"] = floats(rank, shape[1], dtype=adapters)
            call[f"{prefix}b"] = floats(shape[0], rank, dtype=adapters)
    if "activation" in settings and op == "lora_linear":
        call["up"] = floats(*rows, inputs, scale=1)
    if settings.get("dropout_p"):
        call["noise"] = torch.ops.opweld.lora_noise(call["x"], 2, inputs)
        call |= {"down_noise": torch.ops.opweld.lora_noise(call["x"], 1, widths[0])} if op == "gated_mlp" else {}
    return call | {"outputs": [outputs for outputs, _ in shapes]}


# The op, its layers' widths and ranks, and the other arguments.
JOINED = {
    "three layers": ("lora_linear", (272, 16, 80), (16, 16, 16), {"rounds_adapters": True}),
    "a subset in float32": ("lora_linear", (48, 272, 80), (4, 0, 72), {}),
    "a gated input": ("lora_linear", (144,), (8,), {"activation": "gelu_tanh", "adapters": torch.bfloat16}),
    "a dense mlp": ("gated_mlp", (272,), (0, 0, 0), {"alpha": 1.702, "up_offset": 1.0}),
    "an mlp over int4": ("gated_mlp", (144,), (16, 24, 16), {"format": "int4", "inputs": 160, "rounds_adapters": True}),
    "an mlp with one adapter": ("gated_mlp", (144,), (0, 40, 0), {}),
}


@pytest.mark.parametrize("tiles", config.CANDIDATES[::2], ids=lambda tiles: f"{tiles.block_m}x{tiles.block_n}")
@pytest.mark.parametrize(("op", "widths", "ranks", "settings"), **cases(JOINED))
def test_the_update_and_the_gate_join_the_base_product(
    op, widths, ranks, settings, tiles, launched, randn, monkeypatch
):
    monkeypatch.setattr(config, "CANDIDATES", (tiles,))
    assert_meets_contract(CASES[op], call_of(randn, op, widths, ranks, **settings))
    assert kernel.linear_by_warpgroups.__name__ in launched and not any(name.startswith("update") for name in launched)
    assert ("gated_activation" in launched) == ("activation" in settings)


def test_backward_reads_each_activation_once_for_the_adapters(launched, randn):
    call = call_of(randn, "lora_linear", (48, 16, 16), (16, 16, 16))
    results_of(CASES["lora_linear"].op, CASES["lora_linear"], call, True)
    assert launched.count("thin_products") == 1 + 3 + 1  # x, each layer's gradient, and x again


def test_dropout_is_the_same_in_both_directions(launched, randn):
    assert_meets_contract(CASES["gated_mlp"], call_of(randn, "gated_mlp", (144,), (8, 8, 8), dropout_p=0.3))
    assert "update_gradient" in launched and "update_results" not in launched


def test_float32_adapters_get_float32_gradients(randn):
    call = call_of(randn, "lora_linear", (144,), (16,), rows=(600,), inputs=528)
    ours, eager = (
        results_of(each, CASES["lora_linear"], call, True)
        for each in (CASES["lora_linear"].op, CASES["lora_linear"].reference)
    )
    for name in ("gradient of a", "gradient of b"):
        assert (ours[name] - eager[name]).norm() < 2e-6 * eager[name].norm()


IN_FP8 = {
    "three layers": ("lora_linear", (144, 160, 272), (16, 0, 72), {}),
    "an mlp": ("gated_mlp", (144,), (16, 16, 16), {"rounds_adapters": True}),
}


@pytest.mark.parametrize(
    "tiles", scaled_config.BY_WARPGROUPS[::5], ids=lambda tiles: f"{tiles.block_m}x{tiles.piece_n}"
)
@pytest.mark.parametrize(("op", "widths", "ranks", "settings"), **cases(IN_FP8))
def test_the_update_joins_a_product_in_fp8(op, widths, ranks, settings, tiles, launched, randn, monkeypatch):
    monkeypatch.setattr(scaled_config, "BY_WARPGROUPS", (tiles,))
    check_fp8(op, call_of(randn, op, widths, ranks, inputs=272, **settings))
    assert "scaled_by_warpgroups" in launched and "update_results" not in launched
    assert launched.count("update_gradient") == (op == "gated_mlp")  # for the gate's derivative


@pytest.mark.parametrize("op", ["lora_linear", "gated_mlp"])
def test_the_update_is_added_to_a_product_in_fp8_of_any_size(op, randn):
    check_fp8(op, call_of(randn, op, (140, 48), (16, 16, 16), inputs=272, rounds_adapters=True))


def check_fp8(op, call):
    """A last bit that differs tips a code, so the results are judged by their distance from the unrounded layers'."""
    case = CASES[op]
    ours, eager = (results_of(each, case, call | {"fp8": True}, True) for each in (case.op, case.reference))
    for name, exact in results_of(case.reference, case, call, True).items():
        if not name.endswith("weight"):
            assert (ours[name] - exact).norm() <= 1.2 * (eager[name] - exact).norm() + 0.01 * exact.norm(), name
    assert not torch.allclose(ours["output 0"], case.op(**call)[0], rtol=0.01)


REPLAYED = JOINED | {
    "dropout": ("gated_mlp", (144,), (8, 8, 8), {"dropout_p": 0.3}),
    "fp8": ("gated_mlp", (144,), (8, 8, 8), {"fp8": True, "inputs": 144}),
}


@pytest.mark.parametrize(("op", "widths", "ranks", "settings"), **cases(REPLAYED))
def test_every_step_can_be_replayed(op, widths, ranks, settings, on_hopper, randn, monkeypatch):
    """Working a step's launches out takes the host longer than they run."""
    replays = []
    for step in (ops.lora_down, ops.adapted_linear, ops.adapted_linear_backward):

        def watched(arguments, step=step):
            with mock.patch.object(Launch, "run"), mock.patch.object(Launch, "prepared"):
                result, found = replay._watch(step._compute, arguments)
            replays.append(found)
            return result

        monkeypatch.setattr(step, "replays", watched)
    results_of(CASES[op].op, CASES[op], call_of(randn, op, widths, ranks, **settings), True)
    assert replays and all(replays)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": None}, "one of a and b is None"),
        ({"scales": [1.0, 2.0]}, "scales or outputs is of another length"),
        ({"dropout_p": 0.1}, "noise is None, but must be given along with dropout_p"),
        ({"weight": None}, r"bias is of shape \[48\], but must be of shape \[2, 75, 48\]"),
    ],
)
def test_bad_arguments_are_named(change, message, randn):
    with pytest.raises(ValueError, match=message):
        torch.ops.opweld.lora_linear(**call_of(randn, "lora_linear", (48,), (4,)) | change)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("op", "widths"), [("lora_linear", (48, 16)), ("gated_mlp", (144,))])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(op, widths, value, launched, randn):
    call = call_of(randn, op, widths, (4, 7, 16))
    call["x"][1, 5, 3] = value
    found = getattr(torch.ops.opweld, op)(**call)
    for result in [found] if op == "gated_mlp" else found[:2]:
        assert not result[1, 5].isfinite().any() and (~result.isfinite()).sum() == result.shape[-1]
    assert "linear_by_warpgroups" in launched


@pytest.mark.parametrize("rows", [(2, 75), (5,)], ids=["joined", "added"])
def test_float32_adapters_keep_their_accuracy_where_their_terms_cancel(rows, launched, randn):
    call = call_of(randn, "lora_linear", (48,), (16,), rows=rows)
    call["a"][8:], call["b"][:, 8:] = call["a"][:8] * (1 + 2**-10), -call["b"][:, :8]
    call["b"] *= 1000
    low = call["x"].double() @ call["a"].double().T
    exact = call["x"].double() @ call["weight"].double().T + call["bias"] + 2 * low @ call["b"].double().T
    assert (torch.ops.opweld.lora_linear(**call)[0] - exact).norm() < 0.02 * exact.norm()
