"""Models whose cache does not have one layer of keys for each of theirs."""

import copy

import pytest
import torch
import transformers

import opweld
from tests.graph_passes.harness import assert_close
from tests.hf.batching.support import alone, batched, mixed_prompts
from tests.hf.speculative.pairs import assert_decodes_alike, pair, prompts
from tests.hf.support import DETAILS, assert_generates_alike, notices, prompt, twins
from tests.models import CONFIGS

pytestmark = [pytest.mark.newest, pytest.mark.once]

SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}


def test_layers_that_share_keys_are_compiled_and_take_a_second_turn(recorder, device, caplog):
    ours, plain = twins("gemma4_text", device, **SHARED)
    first, expected = assert_generates_alike(ours, plain, **prompt(11, device, batch=1))
    assert len(recorder.graphs) == 2 and recorder.fused["attention"] == 8
    history = torch.cat((first.sequences, prompt(5, device, batch=1)["input_ids"]), 1)
    mask, settings = torch.ones_like(history), {"min_new_tokens": 3, "max_new_tokens": 3, **DETAILS}
    mask[:, :3] = 0
    turns = [
        model.generate(history, attention_mask=mask, past_key_values=turn.past_key_values, **settings)
        for model, turn in ((ours, first), (plain, expected))
    ]
    assert_close(*(turn.logits for turn in turns))
    assert not notices(caplog)


@torch.compiler.set_stance("force_eager")
def test_layers_that_share_keys_in_the_engine_and_in_speculation(device, caplog):
    ours, plain = twins("gemma4_text", device, **SHARED)
    assert batched(ours, mixed_prompts(), 6) == alone(plain, mixed_prompts(), 6)
    model, drafter = pair("gemma4_text", "model", device, **SHARED)
    assert assert_decodes_alike(opweld.speculate(model, drafter, 3), model, **prompts(19, device, new=12)).accepted
    assert not notices(caplog)


@pytest.mark.skipif("dory" not in transformers.CONFIG_MAPPING, reason="this release has no Dory")
def test_a_model_that_adds_layers_to_its_cache_is_left_to_transformers(steps, device, caplog):
    loops = {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    config = transformers.AutoConfig.for_model("dory", **CONFIGS["llama"] | loops, layer_types=["full_attention"] * 3)
    plain = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    assert_generates_alike(opweld.accelerate(copy.deepcopy(plain)), plain, **prompt(9, device))
    assert not steps and "adds layers to its cache" in notices(caplog)[0]
