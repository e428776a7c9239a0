"""`generate()` runs one op for its penalty and its warpers, and a seeded call cannot tell."""

from functools import partial

import pytest
import torch
import transformers
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from opweld.hf.generation import sampling
from opweld.hf.warpers import Warpers, split_processors
from tests.hf.support import prompt, twins

pytestmark = pytest.mark.newest

NEW = 5
SAMPLING = {"do_sample": True, "temperature": 0.3, "top_k": 30, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.7}


@pytest.fixture
def fused(monkeypatch, device, steps):
    """For each call of the op: whether it had the penalty, top-p and the draw."""
    calls, packet = [], torch.ops.opweld.warp_logits
    op = packet.default

    def note(scores, temperature, top_k, top_p, min_p, penalty, seen, first_seen, times):
        calls.append((penalty != 1, top_p < 1, times is not None))
        return op(scores, temperature, top_k, top_p, min_p, penalty, seen, first_seen, times)

    monkeypatch.setattr(packet, "default", note)
    if device == "cpu":
        monkeypatch.setattr(sampling, "DEVICES", (device,))
        monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))  # as a GPU's is unasked
    yield calls
    sampling._sorts_stably.cache_clear()


@pytest.fixture
def models(device):
    return twins("llama", device, num_hidden_layers=1, eos_token_id=None)


def observe(model, device, **settings):
    torch.manual_seed(0)
    inputs = prompt(9, device, batch=3, new=NEW) | {"min_new_tokens": None}
    result = model.generate(**inputs | settings)
    generator = torch.rand(3, device=device)
    return (
        (result, generator) if torch.is_tensor(result) else (result.sequences, result.scores, result.logits, generator)
    )


def coarsen(tokens, scores):
    """Makes ties, as 16-bit logits have."""
    return scores.mul(8).round() / 8


SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
CALLS = {
    "all": (SAMPLING, [(True, True, True)]),
    "nothing but the draw": ({"do_sample": True, "top_k": None}, [(False, False, True)]),
    "scores": (SAMPLING | SCORES, [(True, True, False)]),
    "logits": (SAMPLING | SCORES | {"output_scores": False, "num_return_sequences": 2}, [(True, True, True)]),
    "ties": (SAMPLING | SCORES | {"logits_processor": [coarsen]}, [(True, False, False), (False, True, False)]),
    "a later warper": (SAMPLING | {"typical_p": 0.7}, [(True, True, False), (False, False, True)]),
    "float64": (SAMPLING | {"logits_processor": [lambda tokens, scores: scores.double()]}, [(True, False, False)]),
    "greedy with a penalty": ({"do_sample": False, "repetition_penalty": 1.7} | SCORES, [(True, False, False)]),
    "greedy": ({"do_sample": False}, []),
    "beams": (SAMPLING | {"num_beams": 2}, []),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_seeded_call_gives_the_same_and_leaves_the_generator_alike(name, models, fused, device):
    settings, each_step = CALLS[name]
    torch.testing.assert_close(*(observe(model, device, **settings) for model in models), rtol=1e-4, atol=1e-4)
    assert fused == each_step * NEW


def test_a_users_warper_may_change_during_the_call(models, fused, device):
    def annealed():
        warper = TemperatureLogitsWarper(1.0)

        def cool(tokens, scores):
            warper.temperature /= 4
            return scores

        return {"do_sample": True, "logits_processor": [cool, warper]}

    torch.testing.assert_close(*(observe(model, device, **annealed()) for model in models))
    assert len(fused) == NEW


def test_the_callers_settings_still_sample(models, fused, device):
    config = transformers.GenerationConfig(do_sample=True, max_new_tokens=2)
    models[0].generation_config.do_sample = True
    for given in (config, None):
        models[0].generate(prompt(4, device)["input_ids"], given, **{} if given else {"max_new_tokens": 2})
    assert config.do_sample and models[0].generation_config.do_sample and len(fused) == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion on a GPU ends its context")
def test_scores_without_a_distribution_are_an_error(models, fused, device):
    with pytest.raises(RuntimeError, match="cannot sample from scores with a NaN"):
        observe(models[0], device, do_sample=True, logits_processor=[lambda tokens, scores: scores * torch.nan])


class Colder(TemperatureLogitsWarper):
    pass


@pytest.mark.parametrize(
    ("processors", "stay", "expected"),
    [
        ([], 0, Warpers()),
        (
            [coarsen, RepetitionPenaltyLogitsProcessor(1.2), TemperatureLogitsWarper(0.5), TopKLogitsWarper(7)],
            1,
            Warpers(1.2, 0.5, 7),
        ),
        ([TopPLogitsWarper(0.5), MinPLogitsWarper(0.1)], 0, Warpers(top_p=0.5, min_p=0.1)),
        ([TopPLogitsWarper(0.5), TopKLogitsWarper(7)], 1, Warpers(top_k=7)),
        ([TopKLogitsWarper(9), TopKLogitsWarper(7)], 1, Warpers(top_k=7)),
        ([TopKLogitsWarper(7), coarsen], 2, Warpers()),
        ([Colder(0.5)], 1, Warpers()),
        ([TopPLogitsWarper(0.5, min_tokens_to_keep=2)], 1, Warpers()),
        ([TopKLogitsWarper(7, filter_value=-9.0)], 1, Warpers()),
        ([RepetitionPenaltyLogitsProcessor(1.2, prompt_ignore_length=3)], 1, Warpers()),
    ],
)
def test_only_plain_warpers_in_their_order_are_split_off(processors, stay, expected):
    assert split_processors(processors) == (processors[:stay], expected)


@pytest.mark.parametrize("length", [2, 3])
def test_tokens_are_suppressed_as_transformers_does_but_without_a_search(length, device, monkeypatch):
    processors = [
        transformers.SuppressTokensLogitsProcessor([1, 1, 6, -2, 8, 50], device),
        transformers.SuppressTokensAtBeginLogitsProcessor([0, 7], 2, device),
    ]
    tokens, scores = torch.zeros(2, length, dtype=torch.int64, device=device), torch.randn(2, 8, device=device)
    expected = transformers.LogitsProcessorList(processors)(tokens, scores)
    monkeypatch.delattr(torch, "isin")
    assert sampling.FusedProcessors(processors)(tokens, scores).equal(expected)
    assert scores.isfinite().all()
