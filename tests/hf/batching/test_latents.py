"""Latent attention keeps latents on its pages, and expands those that many queries read."""

import copy
from array import array
from types import SimpleNamespace

import peft
import pytest
import torch

import opweld
from opweld.engine import expansion
from opweld.engine.runner import Runner
from opweld.engine.scheduler import Chunk
from opweld.graph_passes.repeats.traces import Trace
from tests.graph_passes.harness import ALWAYS
from tests.hf.batching.support import NO_EOS, alone, batched, mixed_prompts, prompts_of, small
from tests.hf.support import notices, twins
from tests.models import tiny_model

LATENTS, EXPANDED = [(1, 16), (1, 8)], [(4, 24), (4, 16)]


@pytest.fixture
def seen(monkeypatch):
    """The heads and the size of what a layer's pages hold, and what each step expands."""
    seen, launch = SimpleNamespace(rows=None, expansions=[]), Runner.launch

    def note(runner, step):
        wait = launch(runner, step)
        seen.rows = [(tensor.shape[1], tensor.shape[3]) for tensor in runner.cache.pools[0][:2]]
        seen.expansions.append(runner.cache.batch.expansion if runner.program.layout.latents else ())
        return wait

    monkeypatch.setattr(Runner, "launch", note)
    return seen


def adapted(model, **settings):
    config = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def with_bias(model):
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.bias = torch.nn.Parameter(torch.randn(128, device=model.device))
    return model


class Squashing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def squashed(model):
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.__class__ = Squashing
    return model


def hooked(model):
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
    return model


CHANGES = {
    "dense": (lambda model: model, None),
    "lora": (adapted, None),
    "dora": (lambda model: adapted(model, use_dora=True), None),
    "int8": (lambda model: opweld.quantize(model, "int8"), None),
    "bias": (with_bias, "no linear layer"),
    "not linear": (squashed, "no linear layer"),
    "hook": (hooked, "a hook"),
}


@pytest.mark.newest
@pytest.mark.parametrize(("change", "reason"), CHANGES.values(), ids=CHANGES)
def test_the_pages_hold_latents_or_the_log_says_why_not(change, reason, device, uncompiled, seen, caplog):
    plain = change(tiny_model("deepseek_v3", device=device))
    assert batched(opweld.accelerate(copy.deepcopy(plain)), mixed_prompts(), 5) == alone(plain, mixed_prompts(), 5)
    assert seen.rows == (EXPANDED if reason else LATENTS)
    said = [notice for notice in notices(caplog) if "expanded" in notice]
    assert [reason in notice for notice in said] == [True] * bool(reason)


def test_lora_under_an_autocast_that_wraps_forward(device, uncompiled, seen):
    plain = adapted(tiny_model("deepseek_v3", device=device, first_k_dense_replace=2)).get_base_model()
    ours = opweld.accelerate(copy.deepcopy(plain))
    for model in (ours, plain):
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    (output,) = ours.generate_batch(prompts_of(30), None, small(return_logprobs=True), max_new_tokens=1).values()
    expected = plain(torch.tensor(prompts_of(30), device=device)).logits[0, -1].float().log_softmax(0)
    assert output.logprobs[0] == pytest.approx(expected[output.generated_tokens[0]].item(), abs=0.05)
    assert seen.rows == LATENTS


@pytest.fixture
def early_expansion(monkeypatch):
    monkeypatch.setattr(expansion, "LEAST_PREFIX", 8)
    for module in ("expansion", "cache"):
        monkeypatch.setattr(f"opweld.engine.{module}.least_readers", lambda heads: 3)


def after_one_prefix():
    prefix, other = prompts_of(13, 9)
    return [other, *([*prefix, token] for token in (5, 6, 7))]


def test_a_shared_prefix_on_the_kernels_themselves(device, uncompiled, seen, early_expansion, monkeypatch):
    ours, plain = twins("deepseek_v3", device, num_hidden_layers=1)
    expected = alone(plain, after_one_prefix(), 3, **NO_EOS)
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert batched(ours, after_one_prefix(), 3, **NO_EOS) == expected
    assert seen.expansions == [(40, 0), (0, 3), (0, 3)]


def test_no_expansion_compiles_again_and_each_is_replayed(device, replays, recorder, seen, early_expansion):
    ours, plain = twins("deepseek_v3", device, num_hidden_layers=1)
    for prompts in (after_one_prefix(), prompts_of(70, 3)):
        assert batched(ours, prompts, 6, small(tokens=48), **NO_EOS) == alone(plain, prompts, 6, **NO_EOS)
    assert len(set(seen.expansions)) >= 4 and len(replays) >= 2
    assert len(recorder.graphs) == len(recorder.calls("paged_mla")) == 2
    examples = [node.meta.get("example_value") for graph in recorder.graphs for node in graph.graph.nodes]
    assert not [x for x in examples if torch.is_tensor(x) and x.dim() == 4 and x.shape[3] == 128]


@pytest.mark.slow
def test_a_deep_model_through_inductor(device, seen, monkeypatch, caplog):
    copies, repeat = [], Trace.repeat
    monkeypatch.setattr(Trace, "repeat", lambda *arguments: copies.append(1) or repeat(*arguments))
    ours, plain = twins("deepseek_v3", device, options=ALWAYS, num_hidden_layers=7, first_k_dense_replace=7)
    with caplog.at_level("INFO", "opweld"):
        assert batched(ours, mixed_prompts(), 4, small(tokens=64)) == alone(plain, mixed_prompts(), 4)
    assert len(copies) >= 5 and caplog.text.count("pieces of a graph") == 2
    assert seen.rows == LATENTS and not notices(caplog)


def decoding(*tables):
    return [Chunk(SimpleNamespace(pages=[array("i", table)]), 64 * len(table) - 1, 64 * len(table)) for table in tables]


def test_the_prefix_is_the_longest_that_half_of_the_sequences_share():
    def after(shared, count):
        return [[*range(shared), *range(1000 * shared + 200 * n, 1000 * shared + 200 * n + 99)] for n in range(count)]

    def prefix(*tables):
        return expansion.shared_prefix(decoding(*tables), 0, 64, least=4).tolist()

    assert prefix(*after(70, 5), *after(40, 5)) == list(range(64))
    assert prefix(*after(70, 4), *after(40, 6)) == list(range(40))
    assert prefix(*after(70, 3)) == prefix(*after(31, 9)) == prefix() == []


def test_the_room_for_prompts_doubles():
    def room(*bounds, tokens=1024):
        return expansion.room_for_prompts([Chunk(None, *each) for each in bounds], tokens, least=48)

    assert room() == room((200, 700), (0, 500), (9000, 9001)) == 1280
    assert room((3072, 4096)) == 5120
    assert room((0, 40), tokens=40) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32])
def test_deepseeks_sizes_with_default_settings(heads, seen, recordings, caplog):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "max_position_embeddings": 4096}
    ours, plain = twins("deepseek_v3", "cuda", dtype=torch.bfloat16, first_k_dense_replace=2, **sizes)
    (prefix,) = prompts_of(2100)
    prompts = [[*prefix, *own] for own in prompts_of(*range(1, 129), seed=1)]
    config = small(pages=2048, page_size=64, tokens=1024, return_logprobs=True)
    outputs = list(ours.generate_batch(prompts, None, config, max_new_tokens=24, **NO_EOS).values())
    for output in outputs[::16]:
        tokens = torch.tensor(output.prompt_ids + output.generated_tokens, device="cuda")
        with torch.no_grad():
            expected = plain.float()(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])[-24:, 0]
        assert (torch.tensor(output.logprobs, device="cuda") - expected).abs().median() < 0.1
    assert any(pages == 32 for _, pages in seen.expansions)
    assert recordings and not notices(caplog)
