"""Models whose attention an indexer chooses, against transformers' own code."""

import pytest
import torch
import transformers

import opweld
from tests import models
from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, ops_run
from tests.hf.support import DETAILS, assert_generates_alike, gradients_of, prompt, twins
from tests.marks import slow_among
from tests.models import INDEXED, QWEN4, padded_batch, tiny_model

# The indexers and the gathered attentions of each.
SITES = {"deepseek_v32": [2, 2], "glm_moe_dsa": [1, 2], "qwen4_text": [1, 1]}
FAMILIES = [family for family in SITES if family in transformers.CONFIG_MAPPING]

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _qwen4(monkeypatch):
    monkeypatch.setitem(models.CONFIGS, "qwen4_text", QWEN4)


def is_quadratic(node):
    if not torch.is_tensor(x := node.meta.get("example_value")):
        return False
    stored = [size for size, stride in zip(x.shape, x.stride(), strict=True) if str(stride) != "0"]
    return sum(isinstance(size, torch.SymInt) and size.node.hint >= 37 for size in stored) > 1


def calls_of(recorder):
    return [len(recorder.calls(op)) for op in ("indexer_topk", "sparse_mla")]


@pytest.mark.parametrize("family", slow_among(FAMILIES, {"glm_moe_dsa"}))
@torch.no_grad()
def test_a_plain_call_has_one_graph_for_any_length_and_padding(family, device):
    model, recorder = tiny_model(family, device=device), Recorder(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    for length in (37, 24):
        input_ids, right = padded_batch(2, length, device).values()
        for mask in (right, right.flip(1)):
            for tensor in (input_ids, mask):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
            assert_close(*([each(input_ids, attention_mask=mask).logits] for each in (compiled, model)))
    assert len(recorder.graphs) == 1 and calls_of(recorder) == SITES[family], recorder.reasons
    assert not list(filter(is_quadratic, recorder.graphs[0].graph.nodes))


@pytest.mark.skipif("qwen4_text" not in FAMILIES, reason="this release has no Qwen4")
@torch.no_grad()
def test_keys_are_gathered_where_whole_heads_are_rotated(device):
    """The rest of each query is then an empty slice, which the model joins to it."""
    rope = QWEN4["rope_parameters"] | {"partial_rotary_factor": 1.0}
    model = tiny_model("qwen4_text", device=device, rope_parameters=rope, indexer_head_dim=QWEN4["head_dim"])
    recorder, inputs = Recorder(functionalize=False), padded_batch(2, 19, device)
    assert_close(*([each(**inputs).logits] for each in (torch.compile(model, backend=recorder), model)))
    assert calls_of(recorder) == SITES["qwen4_text"], recorder.reasons


@pytest.mark.parametrize("family", slow_among(INDEXED, {"deepseek_v32"}))
def test_trains_with_checkpointed_layers(family, device):
    model, recorder = tiny_model(family, device=device).train(), Recorder()
    model.gradient_checkpointing_enable()
    compiled, inputs = torch.compile(model, backend=recorder, fullgraph=True), padded_batch(2, 19, device)
    assert_close(*(gradients_of(forward, model, **inputs, use_cache=False) for forward in (compiled, model)))
    assert calls_of(recorder) == SITES[family], recorder.reasons


@pytest.mark.parametrize("family", slow_among(FAMILIES, {"glm_moe_dsa"}))
def test_generates_the_same_tokens_and_logits(family, recorder, replays, device):
    ours, plain = twins(family, device)
    for length in (19, 11):
        assert_generates_alike(ours, plain, **prompt(length, device, new=6))
    assert len(recorder.graphs) == 2 and len(replays) == 1
    assert calls_of(recorder)[0] == 2 * SITES[family][0], recorder.reasons


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_growth_and_a_second_turn(family, steps, device, monkeypatch):
    monkeypatch.setattr("opweld.hf.cache._LEAST_CAPACITY", 8)
    monkeypatch.setattr("opweld.hf.cache._RESERVED_TOKENS", 1)
    ours, plain = twins(family, device)
    assert_generates_alike(ours, plain, **prompt(7, device, new=4), num_beams=2)
    first, expected = assert_generates_alike(ours, plain, **prompt(14, device, batch=1, new=6))
    history = torch.cat((first.sequences, prompt(5, device, batch=1)["input_ids"]), 1)
    mask = torch.ones_like(history)
    mask[:, :3] = 0
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, **DETAILS}
    turns = [
        model.generate(history, attention_mask=mask, past_key_values=turn.past_key_values, **settings)
        for model, turn in ((ours, first), (plain, expected))
    ]
    assert_close(*(turn.logits for turn in turns))
    assert steps[-3:] == [6, 1, 1]


def test_what_cannot_run_them_says_why(device):
    model = tiny_model("deepseek_v32", device=device)
    with pytest.raises(ValueError, match='must be "16-bit"'):
        opweld.accelerate(model, "fp8")
    with pytest.raises(ValueError, match="the model's cache has a Static"):
        opweld.speculate(model, "ngram")


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_kernels")
def test_through_inductor(device):
    model, inputs = tiny_model("deepseek_v32", device=device, num_hidden_layers=1), padded_batch(2, 37, device)
    compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
    for tensor in inputs.values():
        torch._dynamo.mark_dynamic(tensor, 1)
    assert_close(gradients_of(compiled, model, **inputs), gradients_of(model, model, **inputs))
    assert {"indexer_topk", "sparse_mla", "sparse_attn_backward"} <= ops_run(gradients_of, compiled, model, **inputs)


@pytest.mark.gpu
def test_generate_replays_one_cuda_graph(recordings):
    assert_generates_alike(*twins("deepseek_v32", "cuda"), **prompt(19, "cuda", new=12))
    assert len(recordings) == 1
