import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers

import opweld
from tests.graph_passes.harness import Recorder
from tests.models import padded_batch, tiny_model

pytestmark = pytest.mark.newest

LLAMA_SITES = Counter({"attention": 2, "rope": 2, "norm": 5, "mlp": 2, "linear": 2, "embedding": 1})
# An MLP that is declined still has its activation to offer, and two layers on one input.
ON_A_CPU = LLAMA_SITES + Counter(glu=2, linear=2)


def normalize(x):
    return F.rms_norm(x, (8,))


def test_every_match_on_a_cpu_is_declined_with_its_line():
    report = opweld.explain(tiny_model("llama"), **padded_batch())
    assert report.matched == ON_A_CPU == Counter(site.kind for site in report.declined)
    assert not report.fused
    assert all("NVIDIA GPU" in site.reason for site in report.declined)
    norm = next(site for site in report.declined if site.kind == "norm")
    path, line = norm.source.rsplit(":", 1)
    with open(path) as source:
        assert "rsqrt" in source.readlines()[int(line) - 1]


def test_the_model_runs_unfused_even_when_all_would_be_fused(monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    model, inputs, outputs = tiny_model("llama"), padded_batch(), []
    report = opweld.explain(lambda: outputs.append(model(**inputs).logits))
    assert report.fused == LLAMA_SITES
    assert not report.declined
    assert torch.equal(outputs[0], torch.compile(model, backend="eager")(**inputs).logits)


def test_the_table():
    report = opweld.Report(graphs=2)
    report.add_fused("norm")
    for _ in range(2):
        report.add_declined("attention", "/models/net.py:12", "dropout is active")
    assert str(report).splitlines() == [
        "kind       matched  fused  declined",
        "---------  -------  -----  --------",
        "attention        2      0         2",
        "norm             1      1         0",
        "",
        "declined   sites  source     reason",
        "---------  -----  ---------  -----------------",
        "attention      2  net.py:12  dropout is active",
        "",
        "Graph breaks cut the call into 2 graphs; no site is matched across a break.",
    ]
    assert str(opweld.explain(lambda x: x + 1, torch.ones(2))) == "Nothing matched."


def test_graph_breaks_and_many_calls():
    def program(x, lock):
        x = normalize(x)
        torch._dynamo.graph_break()
        return normalize(x)

    for rows in range(1, 12):  # more than Dynamo's limit of recompilations
        report = opweld.explain(program, torch.ones(rows, 8), lock=threading.Lock())
        assert (report.matched, report.graphs) == ({"norm": 2}, 2)


def test_a_compiled_model_keeps_its_code_and_its_static_shapes():
    recorder = Recorder(functionalize=False)
    compiled = torch.compile(normalize, backend=recorder)
    opweld.explain(normalize, torch.ones(5, 8))
    compiled(torch.ones(3, 8))
    assert opweld.explain(compiled, torch.ones(4, 8)).matched == {"norm": 1}
    compiled(torch.ones(3, 8))
    assert len(recorder.graphs) == 1
    assert type(recorder.argument("rms_norm", "x").shape[0]) is int


def test_buffers_arguments_and_random_state_are_left_as_they_were():
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    model.append(torch.nn.LayerNorm(8))
    x, mean, random_state = -torch.eye(8) + 0.5, model[1].running_mean, torch.get_rng_state()
    assert opweld.explain(model, x).matched == {"norm": 1}
    assert x.min() == -0.5
    assert model[1].running_mean is mean
    assert not mean.any()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_kv_cache_is_left_as_it_was():
    model, tokens = tiny_model("llama"), padded_batch()["input_ids"]
    cache = transformers.DynamicCache(config=model.config)
    model(tokens, past_key_values=cache)
    assert opweld.explain(model, tokens[:, :1], past_key_values=cache).matched == ON_A_CPU
    assert cache.get_seq_length() == tokens.shape[1]


def test_a_name_is_not_a_model():
    with pytest.raises(TypeError, match="needs a module or a function, got str"):
        opweld.explain("llama")
