"""Unmodified transformers models with gated delta nets."""

import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code

from tests.graph_passes.harness import (
    ALWAYS,
    Recorder,
    assert_close,
    assert_same_behaviour,
    check,
    launches,
    observe,
    replaying,
)
from tests.graph_passes.test_models import Logits
from tests.models import padded_batch, tiny_model

DELTA_NET = ["fused_qkv", "causal_conv1d_update", "gdn_norm_gating_proj", "gated_delta_update", "gated_rms_norm"]
TRAINED = {"conv": 1, "gated_delta": 1, "norm": 4, "mlp": 1, "linear": 1, "embedding": 1}


@torch.no_grad()
def decode(model, step, *, tokens=1, steps=2):
    """The logits of each step after a prompt, and the states that they leave."""
    prompt, later = padded_batch(2, 9 + steps * tokens, model.device)["input_ids"].tensor_split([9], 1)
    cache = transformers.StaticCache(model.config, 32)
    model(prompt, past_key_values=cache)
    logits = [step(ids.clone(), past_key_values=cache).logits.clone() for ids in later.split(tokens, 1)]
    return [*logits, cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]]


def test_one_graph_serves_all_lengths(device):
    model, recorder = Logits(tiny_model("qwen3_5_text", device=device, num_hidden_layers=1)), Recorder(False)
    compiled = torch.compile(model, backend=recorder, dynamic=True, fullgraph=True)
    with torch.no_grad():
        for batch, length in [(2, 19), (3, 140), (5, 3)]:
            assert_same_behaviour(compiled, model, kwargs=padded_batch(batch, length, device))
    assert len(recorder.graphs) == 1
    assert not recorder.reasons
    assert all(map(recorder.calls, ("causal_conv1d", "gdn_gating_proj", "chunk_gated_delta_rule", "gated_rms_norm")))


@pytest.mark.newest
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_gradient_checkpointing(device):
    model = tiny_model("qwen3_5_text", device=device, num_hidden_layers=1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    recorder = check(Logits(model), **padded_batch(device=device), fused=TRAINED)
    assert recorder.calls("gated_rms_norm")[0].graph is not recorder.graphs[0].graph


@pytest.mark.newest
def test_training_under_autocast(device):
    """Normalising a short key magnifies its rounding, so the keys are wide and the gradients are judged together."""
    model = Logits(tiny_model("qwen3_5_text", device=device, num_hidden_layers=1, linear_key_head_dim=64), True)
    recorder, results = Recorder(functionalize=False), []
    for program in (torch.compile(model, backend=recorder, fullgraph=True), model):
        (logits,), _, gradients = observe(program, (), padded_batch(device=device), model.parameters())
        results.append([logits, torch.cat([gradient.flatten() for gradient in gradients])])
    assert_close(*results, precision=torch.bfloat16)
    assert recorder.fused == TRAINED


@pytest.mark.newest
@pytest.mark.parametrize(("family", "tokens"), [("qwen3_5_moe_text", 4), ("qwen3_next", 1)])
def test_steps_update_the_states_in_place(family, tokens, device):
    model, recorder = tiny_model(family, experts="batched_mm", device=device), Recorder(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    assert_close(decode(model, compiled, tokens=tokens), decode(model, model, tokens=tokens))
    assert len(recorder.graphs) == 1
    assert not recorder.reasons
    assert not recorder.calls("copy_")
    assert recorder.argument("gated_delta_update", "k").shape[2] == model.config.linear_num_key_heads
    assert recorder.argument("rope_cache_attention" if tokens == 1 else "rope_cache_append", "weight_offset") == 1
    assert len(recorder.calls("fused_moe_step")) == len(recorder.calls("fused_gate_up")) == 2


@pytest.mark.newest
@torch.no_grad()
def test_a_delta_net_decodes_in_one_chain_of_ops(device, randn):
    model = tiny_model("qwen3_5_text", dtype=torch.bfloat16, device=device)
    layer, hidden = model.model.layers[0], randn(3, 2, 1, 64, dtype=torch.bfloat16, grad=False)

    def run(step):
        cache = transformers.StaticCache(model.config, 32)
        model(padded_batch(device=device)["input_ids"], past_key_values=cache)
        outputs = [step(x.clone(), None, past_key_values=cache) for x in hidden]
        return [*outputs, cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]]

    actual, (code,) = run_and_get_code(run, torch.compile(layer, backend="opweld", options=ALWAYS, fullgraph=True))
    assert_close(actual, run(layer), torch.bfloat16)
    chain = [*DELTA_NET, "fused_linear", "fused_gate_up", "fused_linear"]
    assert launches(code) in (chain, [*chain, ""])  # Newer releases count the tokens.


@pytest.mark.newest
@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_steps_are_replayed_from_a_cuda_graph(tokens, monkeypatch, recordings):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    model = tiny_model("qwen3_5_text", device="cuda")
    assert_close(*(decode(model, step, tokens=tokens, steps=5) for step in (replaying(model), model)))
    assert len(recordings) == 1
