"""A request's settings, and what becomes of bad ones."""

import math

import pytest
import torch
import transformers
from transformers.generation.continuous_batching.requests import RequestStatus

from tests.graph_passes.harness import cases
from tests.hf.batching.support import NO_EOS, alone, answer, batched, managing, mixed_prompts, prompts_of, small
from tests.hf.support import notices, twins

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("uncompiled")]

SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2, **NO_EOS}


@pytest.fixture
def pair(device):
    return twins("llama", device, num_hidden_layers=1)


def test_outputs_are_those_of_transformers_own_engine(pair):
    config = transformers.GenerationConfig(max_new_tokens=5, eos_token_id=2)
    options = {"record_timestamps": True, "warmup": False}
    ours, theirs = (
        model.generate_batch(mixed_prompts(), config, small(128, return_logprobs=True), **options) for model in pair
    )
    assert list(ours) == list(theirs)
    for actual, expected in zip(ours.values(), theirs.values(), strict=True):
        for name in ("request_id", "prompt_ids", "generated_tokens", "error", "status"):
            assert getattr(actual, name) == getattr(expected, name)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert len(actual.timestamps) == len(expected.timestamps)
        assert actual.created_time <= actual.lifespan[0] <= actual.timestamps[0] <= actual.lifespan[1]
    assert pair[0].generate_batch([]) == {}


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 1},
        {"eos_token_id": list(range(64)), "min_new_tokens": 4},
        {"eos_token_id": list(range(20))},
        {"suppress_tokens": list(range(3, 100)), "forced_eos_token_id": 2},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_settings_mean_what_they_do_in_generate(pair, settings):
    ours, plain = pair
    expected = alone(plain, mixed_prompts(), 14, **settings)
    assert (
        batched(ours, mixed_prompts(), 14, small(pages=15), **settings) == expected != alone(plain, mixed_prompts(), 14)
    )


def test_penalties_for_presence_count_only_what_was_generated(pair):
    ours, plain = pair

    def ban_the_generated(tokens, scores):
        return scores.index_fill(1, tokens[0, 40:], -math.inf)

    prompts = prompts_of(40, 40)
    expected = alone(plain, prompts, 30, logits_processor=[ban_the_generated], **NO_EOS)
    assert batched(ours, prompts, 30, small(pages=25), presence_penalty=1e4, **NO_EOS) == expected


def test_a_seeded_request_draws_the_same_whatever_shares_its_batch(pair, uncompiled):
    ours, _ = pair
    (prompt,) = prompts_of(6)
    with managing(ours) as manager:
        first, other = (answer(manager, prompt, 24, seed=seed, **SAMPLING).generated_tokens for seed in (5, 6))
    with managing(ours, small(pages=12)) as manager:
        with manager.pause():
            manager.add_requests(prompts_of(3, 4, seed=1), 30, do_sample=True, **NO_EOS)
            ours_id = manager.add_request(prompt, max_new_tokens=24, seed=5, **SAMPLING)
        assert manager.get_result(ours_id).generated_tokens == first != other
    assert max(map(len, uncompiled)) == 3


def test_sampling_follows_torchs_seed_or_the_configs(pair):
    def draws(torch_seed, seed=None):
        torch.manual_seed(torch_seed)
        return batched(pair[0], prompts_of(4) * 2, 8, small(seed=seed), **SAMPLING)

    assert draws(0) == draws(0) != draws(1)
    assert draws(0, seed=3) == draws(1, seed=3)
    assert draws(0)[0] != draws(0)[1]


def test_log_probabilities_are_of_the_distribution_that_was_sampled(pair, device):
    ours, plain = pair
    (prompt,) = prompts_of(7)
    with managing(ours, small(return_logprobs=True)) as manager:
        output = answer(manager, prompt, 1, **SAMPLING)
    details = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    (scores,) = plain.generate(torch.tensor([prompt], device=device), **SAMPLING, **details).scores
    assert output.logprobs == pytest.approx([scores[0].log_softmax(0)[output.generated_tokens[0]].item()], abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_several_samples_share_their_prompt(family, device, uncompiled):
    ours, plain = twins(family, device)
    prompts = prompts_of(25, 13)
    outputs = ours.generate_batch(prompts, None, small(), max_new_tokens=1, num_return_sequences=3)
    assert list(outputs) == [f"req_{n}{child}" for n in (0, 1) for child in ("__child#0", "__child#1", "")]
    assert sum(map(sum, uncompiled)) == 24 + 12 + 6
    assert batched(ours, prompts, 5, num_return_sequences=3) == [
        row for row in alone(plain, prompts, 5) for _ in range(3)
    ]
    assert len(set(map(tuple, batched(ours, prompts, 8, num_return_sequences=3, seed=1, **SAMPLING)))) == 6


def test_a_processor_sees_each_step_once_and_its_failure_is_its_own(pair):
    ours, plain = pair
    seen, prompts = [], prompts_of(5, 9)

    def note(tokens, scores):
        seen.append(tokens[0].tolist())
        return scores.index_fill(1, tokens.new_tensor([2]), 1e9) if len(seen) == 4 else scores

    with managing(ours) as manager:
        neighbour = manager.add_request(prompts[1], max_new_tokens=30, **NO_EOS)
        tokens = answer(manager, prompts[0], 20, logits_processor=[note]).generated_tokens
        assert "ZeroDivisionError" in answer(manager, prompts[0], logits_processor=[lambda *_: 1 / 0]).error
        poison = [lambda _, scores: scores * math.nan]
        assert "NaN" in answer(manager, prompts[0], do_sample=True, logits_processor=poison).error
        assert [manager.get_result(neighbour).generated_tokens] == alone(plain, prompts[1:], 30, **NO_EOS)
    assert tokens == [*alone(plain, prompts[:1], 3)[0], 2]
    assert seen == [prompts[0] + tokens[:count] for count in range(4)]


class Spelling:
    def decode(self, tokens, **_):
        return "".join(f"<{token}>" for token in tokens)


def test_a_stop_string_ends_a_request_at_the_token_that_completes_it(pair):
    ours, plain = pair
    (prompt,) = prompts_of(5)
    (tokens,) = alone(plain, [prompt], 9, **NO_EOS)
    stops = {f"{tokens[2]}><{tokens[3]}": 4, f"{prompt[-1]}><{tokens[0]}>": 1, f"<{prompt[-2]}><{prompt[-1]}>": 9}
    for stop, length in stops.items():
        assert batched(ours, [prompt], 9, stop_strings=[stop], tokenizer=Spelling(), **NO_EOS) == [tokens[:length]]
        in_the_answer = batched(ours, [prompt], 9, stop=stop, tokenizer=Spelling(), **NO_EOS)
        assert in_the_answer == [tokens[: 4 if length == 4 else 9]]


BAD = {
    "empty": ([], {}, "is empty"),
    "past the vocabulary": ([5, 128], {}, "the token 128, but the vocabulary has 128"),
    "negative": ([-1], {}, "the token -1"),
    "text": ("hello", {}, "flat list of token ids"),
    "nested": ([[5, 6]], {}, "flat list of token ids"),
    "too long": ([5] * 300, {}, "can never fit, since the cache holds a sequence of at most 257"),
    "asks too much": ([5], {"max_new_tokens": 10**12}, "can never fit"),
    "asks nothing": ([5], {"max_new_tokens": 0}, "max_new_tokens is 0"),
    "temperature": ([5], {"do_sample": True, "temperature": math.nan}, "temperature is nan"),
    "top_p": ([5], {"do_sample": True, "top_p": 2}, "top_p is 2"),
    "top_k": ([5], {"do_sample": True, "top_k": 1.5}, "top_k"),
    "penalty": ([5], {"repetition_penalty": 0}, "penalty"),
    "seed": ([5], {"seed": "x"}, "seed is 'x'"),
    "eos": ([5], {"eos_token_id": "x"}, "eos_token_id"),
    "forced": ([5], {"forced_eos_token_id": 128}, "forced_eos_token_id is 128"),
    "misspelt": ([5], {"temprature": 1.0}, "temprature is not a setting"),
    "beams": ([5], {"num_beams": 2}, "num_beams"),
    "no tokenizer": ([5], {"stop_strings": "."}, "needs tokenizer="),
}


@pytest.mark.parametrize(("prompt", "settings", "reason"), **cases(BAD))
def test_a_bad_request_fails_alone(pair, prompt, settings, reason):
    ours, plain = pair
    with managing(ours) as manager:
        good = manager.add_request([7, 8], max_new_tokens=3)
        output = manager.get_result(manager.add_request(prompt, **{"max_new_tokens": 3} | settings))
        assert (output.status, output.generated_tokens) == (RequestStatus.FAILED, [])
        assert reason in output.error
        assert [manager.get_result(good).generated_tokens] == alone(plain, [[7, 8]], 3)


def test_a_table_of_positions_is_never_overrun(device):
    ours, _ = twins("gpt2", device, n_positions=16)
    with managing(ours) as manager:
        assert "the model has 16 positions" in answer(manager, [5] * 10, 8).error
        assert len(answer(manager, [5] * 10, None, **NO_EOS).generated_tokens) == 6


def test_without_a_limit_a_request_takes_what_fits(pair):
    (tokens,) = batched(pair[0], prompts_of(5), None, small(pages=4), **NO_EOS)
    assert 5 + len(tokens) == 4 * 4 + 1


def test_what_has_no_effect_says_so(pair, caplog):
    batched(pair[0], prompts_of(5), 1, small(scheduler_type="prefill_first"), temperature=0.5)
    first, second = notices(caplog)
    assert "scheduler_type tunes transformers' own engine" in first
    assert "temperature has no effect without do_sample=True" in second
