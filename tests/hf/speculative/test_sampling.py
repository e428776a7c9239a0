import pytest
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import opweld
from opweld.hf.speculative.choosing import Chooser
from opweld.hf.speculative.settings import Sampling
from tests.hf.speculative.distributions import SIGNIFICANCE, p_value
from tests.hf.speculative.pairs import pair, prompts

pytestmark = pytest.mark.usefixtures("uncompiled")
BINS = 8


def warped(logits, temperature, top_k, top_p):
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p)]
    return LogitsProcessorList(warpers)(None, logits.flatten(0, 1)).view(logits.shape)


@pytest.mark.parametrize("settings", [(0.7, 0, 1.0), (1.5, 5, 1.0), (1.0, 0, 0.6), (0.5, 20, 0.9), (1.0, 500, 1e-9)])
def test_the_filters_are_transformers(settings, device):
    chooser, logits = Chooser(6, 1, device), torch.randn(6, 1, 100).to(device)
    chooser.restart(Sampling(*settings))
    torch.testing.assert_close(chooser.pick(logits)[1], warped(logits, *settings))


@torch.no_grad()
@pytest.mark.parametrize("rule", ["right", "lenient"])
def test_generation_keeps_the_models_distribution(rule, device, monkeypatch):
    """If a token follows the model, its place in the model's cumulative distribution is uniform, whatever came before.

    Tokens are ordered by how much the drafter overrates them, which is the way that a wrong rule leans.
    """
    if rule == "lenient":
        monkeypatch.setattr(Chooser, "refresh", lambda self: self.uniforms.uniform_()[:, 2:4].div_(4))
    model, drafter = pair("llama", "model", device, num_hidden_layers=1)
    drafter.lm_head.weight.add_(torch.randn_like(drafter.lm_head.weight), alpha=0.05)
    settings, prompt = {"temperature": 0.7, "top_k": 40, "top_p": 0.95}, torch.ones(3, 4, dtype=torch.int64).to(device)
    result = opweld.speculate(model, drafter, 2).generate(prompt, max_new_tokens=200, do_sample=True, **settings)
    assert 0 < result.accepted < result.drafted

    tokens = result.sequences[:, 4:, None]
    p, q = (warped(each(result.sequences).logits[:, 3:-1], **settings).softmax(2) for each in (model, drafter))
    assert p.gather(2, tokens).all()
    ranks = (q / p).nan_to_num().argsort(2).argsort(2)
    below = (p * (ranks < ranks.gather(2, tokens))).sum(2, keepdim=True)
    places = below + torch.rand_like(below) * p.gather(2, tokens)
    likelihood = p_value((places.flatten() * BINS).long().clamp(max=BINS - 1), torch.full((BINS,), 1 / BINS))
    assert (likelihood < SIGNIFICANCE) == (rule == "lenient")


def test_the_seed_and_the_models_own_settings_decide_the_tokens(device):
    model, head = pair("qwen3_5_text", "head", device)
    model.generation_config.do_sample = True
    speculator, results = opweld.speculate(model, head), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        results.append(speculator.generate(**prompts(5, device, new=6)).sequences.tolist())
    assert results[0] == results[2] != results[1]
