"""Kimi Linear, whose delta rule has a decay for each channel, under torch.compile, in generate() and in the engine."""

import pytest
import torch

from tests.graph_passes.harness import Recorder, assert_close, assert_same_behaviour, check
from tests.graph_passes.test_hybrid_models import decode
from tests.graph_passes.test_models import Logits
from tests.hf.batching.support import alone, batched, mixed_prompts, prompts_of, small
from tests.hf.support import assert_generates_alike, notices, prompt, twins
from tests.models import padded_batch, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once]


def test_one_graph_serves_all_lengths(device):
    model, recorder = Logits(tiny_model("kimi_linear", device=device, num_hidden_layers=1)), Recorder(False)
    compiled = torch.compile(model, backend=recorder, dynamic=True, fullgraph=True)
    with torch.no_grad():
        for batch, length in [(2, 19), (3, 140), (5, 3)]:
            assert_same_behaviour(compiled, model, kwargs=padded_batch(batch, length, device))
    assert len(recorder.graphs) == 1
    assert not recorder.reasons
    assert all(map(recorder.calls, ("causal_conv1d", "chunk_gated_delta_rule", "gated_rms_norm")))
    assert recorder.argument("chunk_gated_delta_rule", "g").dim() == 4


def test_training(device):
    model = Logits(tiny_model("kimi_linear", device=device, num_hidden_layers=1))
    fused = {"conv": 1, "gated_delta": 1, "norm": 4, "mlp": 1, "linear": 2, "embedding": 1}
    check(model, **padded_batch(length=70, device=device), fused=fused, functionalize=False)


def test_steps_update_the_states_in_place(device):
    model, recorder = tiny_model("kimi_linear", experts="batched_mm", device=device), Recorder(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    assert_close(decode(model, compiled), decode(model, model))
    assert len(recorder.graphs) == len(recorder.calls("gated_delta_update")) == 1
    assert len(recorder.calls("causal_conv1d_update")) == 1


def test_generate(recorder, device, caplog):
    recorder.functionalize = False
    ours, plain = twins("kimi_linear", device)
    for length in (19, 70, 2):
        assert_generates_alike(ours, plain, **prompt(length, device))
    assert len(recorder.graphs) == 2
    assert len(recorder.calls("chunk_gated_delta_rule")) == len(recorder.calls("gated_delta_update")) == 1
    assert not notices(caplog)


def test_the_engine(recorder, device, caplog):
    recorder.functionalize = False
    ours, plain = twins("kimi_linear", device)
    for prompts in (mixed_prompts(), prompts_of(1), prompts_of(70)):
        assert batched(ours, prompts, 3, small(tokens=64)) == alone(plain, prompts, 3)
    assert len(recorder.graphs) == len(recorder.calls("gated_delta_update")) == 2
    assert not notices(caplog)
