"""Each row accepts its own drafts, and neither the batch nor the cache's growth compiles anything."""

from unittest import mock

import pytest
import torch
import transformers

import opweld
from opweld.hf import cache as caches
from tests.graph_passes.harness import ALWAYS
from tests.hf.speculative.pairs import assert_decodes_alike, pair, prompts
from tests.hf.support import notices
from tests.marks import slow_among

pytestmark = [pytest.mark.newest, pytest.mark.once]


@pytest.fixture(autouse=True)
def _small_capacities(monkeypatch):
    monkeypatch.setattr(caches, "_LEAST_CAPACITY", 16)
    monkeypatch.setattr(caches, "_RESERVED_TOKENS", 1)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "model"), ("gpt_oss", "model"), ("gpt2", "model"), ("qwen3_5_text", "head"), ("gemma2", "ngram")],
)
def test_a_batch_accepts_what_its_rows_accept_alone(family, kind, device, uncompiled, caplog):
    model, drafter = pair(family, "head" if kind == "head" else "model", device)
    if kind == "ngram":
        model.lm_head.weight.data[6:], drafter = 0, kind
    speculator, call, streamer = opweld.speculate(model, drafter), prompts(12, device, 4, new=30), mock.Mock()
    together = speculator.generate(**call, streamer=streamer)
    assert together.sequences.tolist() == model.generate(**call).tolist()
    streamed = [put.args[0].view(4, -1) for put in streamer.put.mock_calls]
    assert torch.cat(streamed, 1).tolist() == together.sequences.tolist()
    rows = zip(call["input_ids"].split(1), call["attention_mask"].split(1), strict=True)
    alone = [speculator.generate(*row, max_new_tokens=30) for row in rows]
    assert len({each.drafted for each in alone}) > 1
    assert together.drafted == sum(each.drafted for each in alone)
    assert together.accepted == sum(each.accepted for each in alone)
    assert not notices(caplog)


def test_a_model_that_needs_one_length_keeps_its_rows_together(device, uncompiled, caplog):
    """Llama 4 attends in chunks, and scales its queries by the cache's length."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 16, "vocab_size": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    config = transformers.Llama4TextConfig(num_hidden_layers=4, attention_chunk_size=8, **sizes, **heads)
    model, _ = pair("llama", "model", device, vocab_size=512)
    speculator = opweld.speculate(model, transformers.Llama4ForCausalLM(config).eval().to(device))
    assert_decodes_alike(speculator, model, **prompts(12, device, new=20))
    assert ["keep to the slowest" in notice for notice in notices(caplog)] == [True]


def test_a_window_that_is_changed_between_calls_takes_effect(device, uncompiled):
    model, drafter = pair("gemma2", "model", device)
    speculator, call = opweld.speculate(model, drafter), prompts(12, device)
    before = assert_decodes_alike(speculator, model, **call)
    model.config.sliding_window = 2
    assert not torch.equal(assert_decodes_alike(speculator, model, **call).sequences, before.sequences)


PAIRS = {"llama": "model", "qwen3_5_text": "head", "gpt_oss": "ngram"}


@pytest.mark.parametrize("family", slow_among(PAIRS, {"qwen3_5_text", "gpt_oss"}))
def test_new_batches_and_a_growing_cache_are_recorded_and_not_compiled(family, recorder, replays, device):
    layers = {"num_hidden_layers": 1} if family == "llama" else {}
    model, drafter = pair(family, "head" if PAIRS[family] == "head" else "model", device, **layers)
    speculator = opweld.speculate(model, "ngram" if PAIRS[family] == "ngram" else drafter, drafts=1)
    assert_decodes_alike(speculator, model, **prompts(6, device, new=50), repetition_penalty=1.2)
    assert len(replays) == 3
    graphs = len(recorder.graphs)
    assert_decodes_alike(speculator, model, **prompts(17, device, batch=3, new=8), repetition_penalty=1.1)
    assert (len(recorder.graphs), len(replays)) == (graphs, 4)
    assert any(node.kwargs.get("norm_weight") for node in recorder.graphs[-1].graph.nodes)
    assert not recorder.calls("kv_cache_append")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ALWAYS], ids=["default", "always"])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("family", "kind", "drafts", "layers"),
    [
        ("gemma2", "model", 2, {}),
        ("gemma2", "model", 1, {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}),
        ("llama", "ngram", 1, {}),
        ("qwen3_5_text", "head", 1, {}),
    ],
)
def test_through_inductor(family, kind, drafts, layers, batch, options, device, gpu_kernels):
    torch.compiler.reset()
    model, drafter = pair(family, "head" if kind == "head" else "model", device, **layers)
    speculator = opweld.speculate(model, "ngram" if kind == "ngram" else drafter, drafts=drafts, options=options)
    call = prompts(6, device, batch, new=30)
    call["attention_mask"][0] = 1
    assert assert_decodes_alike(speculator, model, **call, repetition_penalty=0.8).accepted
