"""What reads the tokens so far: drafts from n-grams, and penalties."""

import pytest
import torch

import opweld
from opweld.graph_passes.cudagraphs.stepping import step_of
from opweld.hf.speculative.drafters import NgramDrafter
from opweld.hf.speculative.progress import Progress
from tests.hf.speculative.distributions import SIGNIFICANCE, p_value
from tests.hf.speculative.pairs import assert_decodes_alike, pair, prompts
from tests.models import VOCABULARY, tiny_model


@pytest.mark.parametrize(
    ("text", "padding", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2], 0, [3, 4, 5]),
        ([1, 2, 3, 7, 2, 4, 9, 2], 0, [4, 9, 2]),  # the more recent
        ([1, 2, 3, 7, 2, 4, 1, 2], 0, [3, 7, 2]),  # the longer
        ([1, 2, 3, 7, 2, 4, 1, 2], 1, [4, 1, 2]),  # not in the padding
        ([9, 9, 9, 9, 5, 6, 5, 6], 0, [5, 6, 5]),  # round and round
    ],
)
def test_which_ngram_is_continued(text, padding, expected, device):
    tokens, progress = torch.tensor([text], device=device), Progress(1, 32, device)
    mask = torch.arange(len(text) - 1, device=device)[None] >= padding
    progress.restart(mask, 8)
    drafter = NgramDrafter(progress)
    drafter.prefill(tokens[:, :-1], mask, None, None)
    assert drafter.draft(tokens[:, -4:], None, 3).tokens.tolist() == [expected]


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("drafts", [1, 5])
def test_ngrams_give_the_models_tokens(family, drafts, device, uncompiled):
    model, _ = pair(family, "model", device)
    model.lm_head.weight.data[6:] = 0  # With few tokens to choose from, it often repeats itself.
    speculator = opweld.speculate(model, "ngram", drafts)
    results = [assert_decodes_alike(speculator, model, **prompts(length, device, new=40)) for length in (19, 1)]
    assert 0 < sum(result.accepted for result in results) < sum(result.drafted for result in results)


@torch.no_grad()
def test_ngrams_keep_the_models_distribution(device, uncompiled):
    model, _ = pair("llama", "model", device, num_hidden_layers=1, vocab_size=8)
    prompt = torch.arange(8, device=device)[None]
    result = opweld.speculate(model, "ngram", 2).generate(prompt, max_new_tokens=500, do_sample=True, top_k=0)
    assert 0 < result.accepted < result.drafted
    p, tokens = model(result.sequences).logits[0, 7:-1].softmax(1), result.sequences[0, 8:, None]
    places = p.cumsum(1).gather(1, tokens) - torch.rand(500, 1, device=device) * p.gather(1, tokens)
    assert p_value((places.flatten() * 8).long().clamp(0, 7), torch.full((8,), 1 / 8)) > SIGNIFICANCE


def openai_penalties(prompt_length, frequency, presence):
    def process(tokens, scores):
        times = torch.nn.functional.one_hot(tokens, VOCABULARY)[:, prompt_length:].sum(1)
        return scores - frequency * times - presence * (times > 0)

    return process


@pytest.mark.parametrize("kind", ["model", "head", "ngram"])
@pytest.mark.parametrize(("repetition", "frequency", "presence"), [(1.4, 0, 0), (1.0, 0.3, -1.0), (0.5, 0.2, 0)])
def test_penalties_count_the_drafts_before_each_token(kind, repetition, frequency, presence, device, uncompiled):
    model, drafter = pair("llama", "head" if kind == "head" else "model", device)
    call = prompts(12, device, new=40) | {"repetition_penalty": repetition}
    speculator = opweld.speculate(model, "ngram" if kind == "ngram" else drafter)
    result = speculator.generate(**call, frequency_penalty=frequency, presence_penalty=presence)
    for tokens, mask, actual in zip(call.pop("input_ids"), call.pop("attention_mask"), result.sequences, strict=True):
        prompt = tokens[mask.bool()][None]
        expected = model.generate(
            prompt, **call, logits_processor=[openai_penalties(prompt.shape[1], frequency, presence)]
        )
        assert (
            actual[-40:].tolist()
            == expected[0, -40:].tolist()
            != model.generate(prompt, max_new_tokens=40)[0, -40:].tolist()
        )
    assert result.accepted or kind == "ngram"
    assert_decodes_alike(speculator, model, **prompts(12, device))


def test_a_round_with_both_is_one_graph_for_all_values(recorder, device):
    model, _ = pair("llama", "model", device, num_hidden_layers=1)
    speculator = opweld.speculate(model, "ngram", 2)
    for penalty in (0.5, 1.3):
        assert_decodes_alike(
            speculator, model, **prompts(9, device, batch=1) | {"attention_mask": None}, repetition_penalty=penalty
        )
    _, round_graph = recorder.graphs
    assert step_of(round_graph.graph).copied == []


@pytest.mark.parametrize("drafter", ["ngrams", None])
def test_another_name_is_refused(drafter):
    with pytest.raises(ValueError, match="a model, an MTPHead or 'ngram'"):
        opweld.speculate(tiny_model("llama", num_hidden_layers=1), drafter)
