"""Within a call, decode steps skip Dynamo's guards only where nothing could have changed."""

import functools

import pytest
import torch

from opweld.hf.generation import call
from tests.hf.support import assert_generates_alike, prompt, twins
from tests.marks import slow_among

pytestmark = [pytest.mark.newest, pytest.mark.once]


@pytest.fixture
def guarded(monkeypatch, replays):
    """Has an entry for each decode step that went through Dynamo."""
    steps, run = [], call.run_decode
    monkeypatch.setattr(call, "run_decode", lambda *arguments: steps.append(1) or run(*arguments))
    return steps


@pytest.mark.parametrize("family", slow_among(["llama", "qwen3_5_text", "gpt_oss"], {"gpt_oss"}))
def test_each_call_checks_its_first_steps(family, device, guarded):
    ours, plain = twins(family, device)
    for scale, checked in ((1, 3), (-1, 2)):
        for model in (ours, plain):
            model.lm_head.weight.data *= scale
        guarded.clear()
        assert_generates_alike(ours, plain, **prompt(9, device, new=12))
        assert len(guarded) == checked


def test_a_cache_that_has_grown_is_checked_again(device, guarded, monkeypatch):
    monkeypatch.setattr("opweld.hf.cache._LEAST_CAPACITY", 16)
    monkeypatch.setattr("opweld.hf.cache._RESERVED_TOKENS", 4)
    assert_generates_alike(*twins("llama", device, num_hidden_layers=1), **prompt(9, device, new=20))
    assert len(guarded) == 6


def test_a_logits_processor_may_change_the_model(device, guarded):
    def generate(model):
        def sharpen(tokens, scores):
            if tokens.shape[1] == 16:
                model.model.layers[0].self_attn.scaling = 9.0
            return scores

        settings = {"return_dict_in_generate": True, "output_logits": True, "logits_processor": [sharpen]}
        return model.generate(**prompt(9, device, new=12), **settings).logits

    torch.testing.assert_close(*map(generate, twins("llama", device, num_hidden_layers=1)), rtol=1e-4, atol=1e-4)
    assert len(guarded) == 11


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_step_with_a_graph_break_is_never_repeated(place, device, guarded, monkeypatch):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    forward, seen = type(plain).forward, []
    note = torch.compiler.disable(lambda: seen.append(1))

    @functools.wraps(forward)
    def broken(model, **inputs):
        if place == "before":
            note()
        outputs = forward(model, **inputs)
        if place == "after":
            note()
        return outputs

    monkeypatch.setattr(type(plain), "forward", broken)
    assert_generates_alike(ours, plain, **prompt(9, device, new=12))
    assert len(guarded) == 11
    assert len(seen) >= 2 * 12
