import re

import pytest
import torch

import opweld
from tests.models import tiny_model

IDS = torch.ones(2, 4, dtype=torch.int64)
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", num_hidden_layers=1)


PAIRS = {
    "drafts is 0, but must be a whole number, 1 or more": lambda model: (model, model, 0),
    "drafts is 16, but must be from 1 to 15": lambda model: (model, model, 16),
    "speculate: cache is 'int4'": lambda model: (model, model, 3, "int4"),
    "the drafter is 'distilgpt2', but must be a model": lambda model: (model, "distilgpt2"),
    "the drafter's vocabulary is 64, but must be the model's, 128": lambda m: (m, tiny_model("llama", vocab_size=64)),
    "BloomForCausalLM does not take position_ids": lambda model: (tiny_model("bloom"), model),
    "is not causal": lambda model: (tiny_model("llama", is_causal=False), model),
    "LlamaForCausalLM's dynamic RoPE": lambda model: (tiny_model("llama", **DYNAMIC_ROPE), model),
    "the model's type is 'gemma2', but must be one of": lambda model: (tiny_model("gemma2"), opweld.MTPHead(model)),
    "its hidden size is 64": lambda model: (tiny_model("llama", hidden_size=32), opweld.MTPHead(model)),
}


@pytest.mark.parametrize("message", PAIRS)
def test_pairs(message, model):
    with pytest.raises(ValueError, match=re.escape(message)):
        opweld.speculate(*PAIRS[message](model))


def test_a_hybrid_that_is_not_known_to_roll_back(model):
    hybrid = tiny_model("qwen3_next")
    hybrid.config.model_type = "other"
    with pytest.raises(ValueError, match="Qwen3NextForCausalLM has states, and only those of"):
        opweld.speculate(model, hybrid)


def test_a_model_with_a_compressed_cache(model):
    with pytest.raises(ValueError, match=r"opweld\.speculate: .*(cache|DeepseekV4)"):
        opweld.speculate(tiny_model("deepseek_v4"), model)


CALLS = {
    "max_new_tokens is None": {"max_new_tokens": None},
    "does not take logits_processor": {"logits_processor": []},
    "num_beams=2 is not supported": {"num_beams": 2},
    "forced_eos_token_id=0 is not supported": {"forced_eos_token_id": 0},
    "max_length=9 is not supported": {"max_length": 9},
    "temperature is 0.0, but must be above 0": {"do_sample": True, "temperature": 0.0},
    "top_p is 1.5": {"do_sample": True, "top_p": 1.5},
    "top_k is -1": {"do_sample": True, "top_k": -1},
    "input_ids is of shape [4]": {"input_ids": IDS[0]},
    "input_ids is torch.float32": {"input_ids": IDS.float()},
    "input_ids is empty": {"input_ids": IDS[:, :0]},
    "input_ids is on meta": {"input_ids": IDS.to("meta")},
    "a token of input_ids is 128, but must be from 0 to 127": {"input_ids": 128 * IDS},
    "attention_mask is of shape [2, 3]": {"attention_mask": IDS[:, :3]},
    "pad prompts on the left": {"attention_mask": IDS.tril(2)},
}


@pytest.mark.parametrize("message", CALLS)
def test_calls(message, model):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        opweld.speculate(model, model).generate(**{"input_ids": IDS, "max_new_tokens": 2} | CALLS[message])


def test_autocast(model):
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast is not supported"):
        opweld.speculate(model, model).generate(IDS, max_new_tokens=2)


def test_a_setting_of_the_models_own_is_refused_until_it_is_dropped(uncompiled):
    model = tiny_model("llama", num_hidden_layers=1)
    model.generation_config.update(no_repeat_ngram_size=2, max_length=5, max_new_tokens=2)
    speculator = opweld.speculate(model, model)
    with pytest.raises(ValueError, match="generation_config: pass no_repeat_ngram_size=None"):
        speculator.generate(IDS)
    assert speculator.generate(IDS, no_repeat_ngram_size=None).sequences.shape == (2, 6)
