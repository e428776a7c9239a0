"""Quantised layers get the fusions that dense ones do."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld import QuantizedWeight, linear
from tests.graph_passes.harness import Recorder, assert_close, assert_same_behaviour, cases, check
from tests.models import padded_batch, tiny_model

WIDTH = 32
OPS = ("quantized_linear", "quantized_qkv", "quantized_gate_up")


@pytest.fixture
def layers(randn, device):
    class Layers:
        w, other, wide = (QuantizedWeight.quantize(randn(n * WIDTH, WIDTH) / 6, "int4-group16") for n in (1, 1, 2))
        fp8 = QuantizedWeight.quantize(randn(WIDTH, WIDTH) / 6, "fp8")
        bias, dense = randn(2 * WIDTH, grad=False), randn(WIDTH, WIDTH, grad=False)
        order, another_order = (torch.randperm(WIDTH).to(device) for _ in range(2))

    return Layers


def norm(x):
    return F.rms_norm(x, (WIDTH,), None, 0.1)


def shared_input(x, m):
    x = norm(x)
    return linear(x, m.w), linear(x, m.wide, m.bias), linear(x, m.other)


def halves(x, m, first, second):
    both = linear(x, m.wide, m.bias).chunk(2, -1)
    return F.silu(both[first]) * both[second]


def reordered(x, m, order):
    return F.silu(linear(x.index_select(-1, m.order), m.w)) * linear(x.index_select(-1, order), m.other)


def reordered_after_a_change(x, m):
    first = linear(x.index_select(-1, m.order), m.w)
    return first, linear(x.mul_(2).index_select(-1, m.order), m.other)


def reordered_and_changed(x, m):
    rows = x.index_select(-1, m.order)
    rows[0] = 1
    return linear(rows, m.w), linear(x.index_select(-1, m.order), m.other)


ALONE, TWO, GATED = {"quantized_linear": 1}, {"quantized_linear": 2}, {"quantized_gate_up": 1}
PROGRAMS = {
    "norm and residual": (lambda x, m: x + linear(norm(x), m.w), ALONE, {}),
    "shared input": (shared_input, {"quantized_qkv": 1}, {}),
    "two layouts": (lambda x, m: (linear(x, m.w), linear(x, m.fp8)), TWO, {}),
    "beside a dense one": (lambda x, m: (linear(x, m.w), F.linear(x, m.dense)), ALONE, {"linear": 2}),
    "gated": (lambda x, m: F.gelu(linear(x, m.w)) * linear(x, m.other), GATED, {}),
    "gated in two layouts": (lambda x, m: F.gelu(linear(x, m.w)) * linear(x, m.fp8), TWO, {"glu": 1}),
    "gate first": (lambda x, m: halves(x, m, 0, 1), GATED, {}),
    "gate second": (lambda x, m: halves(x, m, 1, 0), ALONE, {"glu": 1}),
    "one order": (lambda x, m: reordered(x, m, m.order), GATED, {}),
    "two orders": (lambda x, m: reordered(x, m, m.another_order), TWO, {"glu": 1}),
    "reordered after a change": (reordered_after_a_change, TWO, {}),
    "reordered and changed": (reordered_and_changed, TWO, {}),
}


@pytest.mark.parametrize(("program", "ops", "others"), **cases(PROGRAMS))
def test_what_is_taken_in(program, ops, others, layers, randn):
    fused = {"linear": sum(ops.values())} | others
    recorder = check(lambda x: program(x, layers), randn(2, 1, WIDTH, grad=False), fused=fused)
    assert Counter({op: len(recorder.calls(op)) for op in OPS}) == Counter(ops)


def test_any_number_of_rows_is_gated_and_leaves_the_norm_alone(layers, randn):
    x = randn(50, WIDTH, grad=False)
    recorder = check(lambda x: halves(norm(x), layers, 0, 1), x, fused={"linear": 1, "norm": 1}, dynamic=True)
    assert len(recorder.calls("quantized_gate_up")) == 1


def test_training_is_no_site(layers, randn):
    check(lambda x: shared_input(x, layers), randn(2, WIDTH), fused={"norm": 1})


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"quantized_qkv": 1, "quantized_gate_up": 1, "quantized_linear": 2}),
        ("qwen3_moe", {"quantized_qkv": 1, "quantized_linear": 1, "quantized_moe": 1}),
    ],
)
def test_the_decode_step_of_a_model(family, expected, device):
    model, recorder = opweld.quantize(tiny_model(family, device=device, num_hidden_layers=1), "nvfp4"), Recorder()
    tokens = padded_batch(2, 1, device)["input_ids"]
    with torch.no_grad():
        actual = torch.compile(model, backend=recorder, fullgraph=True)(tokens, use_cache=False).logits
        assert_close([actual], [model(tokens, use_cache=False).logits])
    assert {op: len(recorder.calls(op)) for op in expected} == expected
    assert recorder.argument("quantized_qkv", "eps") == model.config.rms_norm_eps
    if family == "qwen3_moe":
        assert recorder.argument("quantized_moe", "residual") is not None


def test_a_model_trains_with_dynamic_shapes(device):
    model = opweld.quantize(tiny_model("qwen3_moe", device=device, num_hidden_layers=1), "int4-group16")
    recorder, inputs = Recorder(), padded_batch(device=device) | {"use_cache": False}
    assert_same_behaviour(torch.compile(model, backend=recorder, fullgraph=True, dynamic=True), model, kwargs=inputs)
    assert (recorder.fused["attention"], len(recorder.calls("quantized_moe"))) == (1, 1)
