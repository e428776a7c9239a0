"""The backend as users reach it, through Inductor."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import opweld
from opweld.custom_ops.runtime import replay
from opweld.graph_passes.options import Options
from tests.graph_passes.harness import (
    ALWAYS,
    assert_close,
    assert_graphs_were_recorded,
    assert_same_behaviour,
    cacheable,
    launches,
    observe,
    ops_run,
    replaying,
)
from tests.models import padded_batch, tiny_model


def normalize_and_gate(x, weight):
    return F.silu(F.rms_norm(x, (64,), weight, 1e-6)) * x


@pytest.mark.newest
def test_a_model_trains(device):
    model = tiny_model("qwen3_moe", device=device, num_hidden_layers=1)
    compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
    inputs = padded_batch(device=device) | {"use_cache": False}
    with cacheable():
        assert_same_behaviour(compiled, model, kwargs=inputs)
    assert {"flash_attention", "moe_route", "rope", "add_rms_norm"} <= ops_run(compiled, **inputs)


@pytest.mark.newest
def test_an_op_that_first_comes_after_a_long_chain_compiles(randn, monkeypatch):
    """Printing the chain for Inductor's log would take 2^40 steps."""

    @torch.library.custom_op("opweld_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def program(x, weight):
        for _ in range(40):
            x = x + F.linear(x, weight)
        return doubled(x)

    doubled.register_fake(torch.empty_like)
    monkeypatch.setattr("torch._inductor.ir.ExternKernel.__str__", lambda _: pytest.fail("the chain was printed"))
    operands = randn(1, 16, grad=False), randn(16, 16, grad=False) / 40
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_close([torch.compile(program, backend="opweld", options=ALWAYS)(*operands)], [program(*operands)])


@pytest.mark.newest
def test_the_usual_reshape_after_attention_is_free(randn):
    def program(q, k, v):
        heads = (q @ k.mT / 4).softmax(-1) @ v
        return heads.transpose(1, 2).contiguous().view(2, 19, 64)

    qkv = [randn(2, 4, 19, 16, grad=False) for _ in range(3)]
    result, (code,) = run_and_get_code(torch.compile(program, backend="opweld", options=ALWAYS), *qkv)
    assert_close([result], [program(*qkv)])
    assert launches(code) == ["flash_attention"]


@pytest.mark.newest
def test_a_state_is_read_before_it_is_overwritten(randn):
    def step(state, decay, update, query):
        new = state * decay + update
        doubled = new * 2
        read = (query @ query.mT).sin() @ state
        state.copy_(new)
        return doubled, read

    state, *rest = (randn(4, size, size, grad=False) for size in (16, 1, 16, 16))
    ours, eagers = state.clone(), state.clone()
    assert_close([*torch.compile(step, backend="opweld")(ours, *rest), ours], [*step(eagers, *rest), eagers])


@pytest.mark.newest
def test_generated_code_passes_the_ops_arguments_by_position(randn):
    def program(x, weight, scale):
        return torch.ops.opweld.fused_linear(x, weight, activation="gelu", eps=0.5, norm_weight=scale)

    operands = randn(3, 16, grad=False), randn(16, 16, grad=False), randn(16, grad=False)
    result, (code,) = run_and_get_code(torch.compile(program, backend="opweld"), *operands)
    assert_close([result], [program(*operands)])
    (arguments,) = [line.partition(".direct(")[2] for line in code.splitlines() if ".direct(" in line]
    assert "0.5, 0.0, 'gelu'" in arguments
    assert "=" not in arguments


@pytest.mark.newest
def test_a_call_of_fixed_sizes_finds_its_replay_once(randn, device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    layer, x = torch.nn.Linear(32, 16, False, device, torch.float16), randn(3, 32, dtype=torch.float16, grad=False)
    compiled, searches = torch.compile(layer.requires_grad_(False), backend="opweld", options=ALWAYS), []
    signature_of = replay._signature_of
    monkeypatch.setattr(replay, "_signature_of", lambda arguments: searches.append(1) or signature_of(arguments))
    for offset, searched in [(0, None)] * 3 + [(0, False), (1, True), (8, False)]:
        layer.weight.data = randn(520, dtype=torch.float16, grad=False)[offset : offset + 512].view(16, 32)
        searches.clear()
        assert_close([compiled(x)], [layer(x)])
        assert searched in (None, bool(searches))
    assert ops_run(compiled, x) == {"fused_linear"}


@pytest.mark.newest
@pytest.mark.parametrize(
    ("environment", "options", "expected"),
    [
        ("", {}, set()),
        ("always", {}, {"rms_norm", "gated_activation"}),
        ("always", {"opweld.policy": "profitable"}, set()),
        ("", ALWAYS | {"opweld.disable": ["glu"]}, {"rms_norm"}),
    ],
)
def test_options_choose_what_is_fused(environment, options, expected, randn, monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", environment)
    operands = randn(9, 64, grad=False), randn(64, grad=False)
    compiled = torch.compile(normalize_and_gate, backend="opweld", options=options)
    assert_same_behaviour(compiled, normalize_and_gate, operands)
    assert ops_run(compiled, *operands) == expected


@pytest.mark.newest
def test_inductors_options_reach_it(randn):
    seen = []
    options = ALWAYS | {"post_grad_custom_post_pass": lambda graph: seen.extend(node.target for node in graph.nodes)}
    torch.compile(normalize_and_gate, backend="opweld", options=options)(
        randn(9, 64, grad=False), randn(64, grad=False)
    )
    assert torch.ops.opweld.rms_norm.default in seen


@pytest.mark.newest
@pytest.mark.parametrize(("mode", "cuda_graphs"), [("reduce-overhead", True), ("max-autotune-no-cudagraphs", False)])
def test_the_mode_reaches_inductor(mode, cuda_graphs):
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=lambda module, *_, **__: module) as inductor:
        torch.compile(lambda x: x + 1, backend="opweld", mode=mode)(torch.ones(2))
    assert inductor.call_args.kwargs["config_patches"].get("triton.cudagraphs", False) == cuda_graphs


@pytest.mark.newest
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fastest"}, "Unrecognized mode=fastest"),
        ({"options": {"max_autotuning": True}}, "Unexpected optimization option max_autotuning"),
        ({"options": {"max_autotune": "yes"}}, "Unexpected type of attr max_autotune"),
        ({"options": {"opweld.polcy": "always"}}, "unknown option 'opweld.polcy'"),
        ({"options": {"opweld.policy": "never"}}, "opweld.policy must be 'profitable' or 'always', got 'never'"),
        (
            {"options": {"opweld.disable": ["atention"]}},
            "unknown kind 'atention': the kinds are attention, cache, conv",
        ),
        ({"options": {"opweld.disable": True}}, "must be a list of kinds"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="opweld", **arguments)(torch.ones(2))


@pytest.mark.newest
def test_a_bad_policy_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "1")
    with pytest.raises(ValueError, match="OPWELD_POLICY must be"):
        Options.parse()


PROBE = """
import torch

@torch.library.custom_op("opweld::probe", mutates_args=())
def probe(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor

probe.register_fake(lambda x, factor: torch.empty_like(x))
probe.register_autograd(lambda ctx, grad: (probe(grad, {slope}), None))
"""
DIFFERENTIATE = """
import torch
from opweld.probe import probe
from opweld.graph_passes.recording import recorded_rewrites

def program(x, rows):
    return probe(x, 1.0), torch.nn.functional.rms_norm(rows, (4,))

x = torch.ones(1, requires_grad=True)
compiled = torch.compile(program, backend="opweld", options={"opweld.policy": "always"})
with recorded_rewrites() as report:
    compiled(x, torch.ones(2, 4))[0].backward()
assert report.fused == {"norm": 1}
print(x.grad.item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_an_edited_backward_formula_is_not_served_from_the_cache(tmp_path):
    shutil.copytree(Path(opweld.__file__).parent, tmp_path / "opweld", ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def gradient_and_cache_hits(slope):
        (tmp_path / "opweld" / "probe.py").write_text(PROBE.format(slope=slope))
        command = [sys.executable, "-c", DIFFERENTIATE]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert gradient_and_cache_hits(2.0) == ["2.0", "0"]
    assert gradient_and_cache_hits(30.0) == ["30.0", "0"]
    assert gradient_and_cache_hits(2.0) == ["2.0", "1"]


@pytest.mark.newest
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_the_default_policy_fuses_attention_and_experts(family):
    model = tiny_model(family, dtype=torch.bfloat16, device="cuda")
    with torch.no_grad():
        fused = opweld.explain(model, **padded_batch(length=512, device="cuda")).fused
    assert fused["attention"] == 2
    assert fused["moe"] == fused["router"] == (0 if family == "llama" else 2)


@pytest.mark.newest
@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True], ids=["prefill", "training"])
def test_cuda_graphs_replay_on_new_data(trains, monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    model = tiny_model("qwen3_moe", device="cuda")
    compiled, inputs = replaying(model), padded_batch(device="cuda") | {"use_cache": False}
    for step in range(4):
        inputs["input_ids"] = inputs["input_ids"].roll(1)
        inputs["attention_mask"][0, -1 - step] = 0
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(trains):
            actual, expected = (observe(run, (), inputs, list(model.parameters())) for run in (compiled, model))
        for ours, eagers in zip(actual, expected, strict=True):
            assert_close(ours, eagers)
    assert_graphs_were_recorded()
