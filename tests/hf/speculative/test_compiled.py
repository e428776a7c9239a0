from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opweld
from opweld.graph_passes.cudagraphs.stepping import step_of
from opweld.graph_passes.repeats.traces import Trace
from tests.graph_passes.harness import ALWAYS
from tests.hf.speculative.pairs import assert_decodes_alike, pair, prompts


def calls_in(graph, op):
    return sum(node.target in (op, op.default) for node in graph.graph.nodes)


@pytest.mark.slow
def test_a_hybrids_round_is_one_fused_graph_for_all_lengths(recorder, device):
    model, head = pair("qwen3_5_text", "head", device)
    speculator = opweld.speculate(model, head, drafts=1)
    results = [assert_decodes_alike(speculator, model, **prompts(length, device, new=8)) for length in (19, 70, 1)]
    assert 0 < sum(result.accepted for result in results) < sum(result.drafted for result in results)

    _, _, round_graph = recorder.graphs
    attention = {"rope_cache_append": 2, "cache_attention": 2}
    delta_net = {
        "causal_conv1d": 1,
        "recurrent_gated_delta_rule": 1,
        "causal_conv1d_update": 1,
        "gated_delta_update": 1,
    }
    expected = attention | delta_net | {"accept_drafts": 2, "fused_gate_up": 3}
    assert {name: calls_in(round_graph, getattr(torch.ops.opweld, name)) for name in expected} == expected
    assert not recorder.calls("index_copy_")
    assert not recorder.calls("repeat_interleave")

    # A replay has nothing to copy in, and only the report to copy out.
    assert step_of(round_graph.graph).copied == []
    assert len(round_graph.graph.output_node().args[0]) == 1


def test_a_new_temperature_compiles_nothing(recorder, device):
    model, drafter = pair("llama", "model", device, num_hidden_layers=1)
    speculator = opweld.speculate(model, drafter, drafts=1)
    greedy = model.generate(**prompts(9, device, new=6))
    for temperature, top_p, is_greedy in ((5.0, 0.9, False), (1e-5, 0.9, True), (5.0, 1e-5, True)):
        result = speculator.generate(**prompts(9, device, new=6), do_sample=True, temperature=temperature, top_p=top_p)
        assert torch.equal(result.sequences, greedy) == is_greedy
    assert len(recorder.graphs) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "kind"), [("llama", "model"), ("qwen3_5_text", "model"), ("qwen3_5_text", "head")])
def test_cuda_graphs(family, kind, recordings):
    torch.compiler.reset()
    model, drafter = pair(family, kind, "cuda")
    speculator = opweld.speculate(model, drafter, options=ALWAYS)
    result = assert_decodes_alike(speculator, model, **prompts(19, "cuda", new=32))
    assert 0 < result.accepted < result.drafted
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_decodes_alike(speculator, model, **prompts(70, "cuda"), eos_token_id=int(result.sequences[0, -1]))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(assert_decodes_alike, speculator, model, **prompts(2, "cuda")).result()
    assert len(recordings) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["16-bit", "int8-group64"])
def test_sampling_from_a_cuda_graph_draws_the_uncompiled_tokens(cache, recordings):
    torch.compiler.reset()
    model, drafter = pair("llama", "model", "cuda", num_hidden_layers=1, head_dim=64)
    speculator, results = opweld.speculate(model, drafter, 2, cache, ALWAYS), []
    for stance in ("default", "force_eager", "default"):
        with torch.compiler.set_stance(stance):
            torch.manual_seed(0)
            results.append(speculator.generate(**prompts(9, "cuda"), do_sample=True, top_p=0.9).sequences.tolist())
    assert results[0] == results[1] == results[2]
    assert len(recordings) == 1


def test_a_hook_that_is_added_between_calls_takes_effect(recorder, device, caplog):
    model, drafter = pair("llama", "model", device, num_hidden_layers=1)
    speculator, inputs = opweld.speculate(model, drafter, drafts=1), prompts(9, device, new=4)
    before = assert_decodes_alike(speculator, model, **inputs)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * -3)
    assert not torch.equal(assert_decodes_alike(speculator, model, **inputs).sequences, before.sequences)
    assert "model.model.layers.0.mlp has a hook" in caplog.text


@pytest.mark.slow
def test_a_round_of_deep_models_copies_their_layers(recorder, device, monkeypatch):
    recorder.functionalize, copied, repeat = False, [], Trace.repeat
    monkeypatch.setattr(Trace, "repeat", lambda *arguments: copied.append(len(recorder.graphs)) or repeat(*arguments))
    model, drafter = pair("llama", "model", device, num_hidden_layers=4)
    assert_decodes_alike(opweld.speculate(model, drafter, drafts=2), model, **prompts(9, device, new=8))
    assert set(copied) == set(range(len(recorder.graphs)))
