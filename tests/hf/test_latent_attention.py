"""Models with latent attention generate on their latents."""

import copy

import pytest
import torch
import transformers

import opweld
from tests.graph_passes.harness import ALWAYS
from tests.hf.batching.support import alone, batched, mixed_prompts
from tests.hf.support import assert_generates_alike, notices, prompt, twins
from tests.marks import slow_among
from tests.models import CONFIGS

FAMILIES = {
    "DeepseekV2": {},
    "Mistral4": {"qk_rope_head_dim": 16},
    "KimiLinear": {"layer_types": ["full_attention"], "num_experts": 4},
    "Glm4MoeLite": {},
    "MiniCPM3": {},
    "Youtu": {},
}


@pytest.mark.newest
@pytest.mark.parametrize("name", slow_among(FAMILIES, set(FAMILIES) - {"Mistral4"}))
def test_a_family_in_generate_and_in_the_engine(name, device, recorder):
    recorder.functionalize = False
    settings = CONFIGS["deepseek_v3"] | {"num_hidden_layers": 1, "initializer_range": 0.2} | FAMILIES[name]
    torch.manual_seed(0)
    plain = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**settings))
    ours = opweld.accelerate(copy.deepcopy(plain.to(device).eval()))
    assert_generates_alike(ours, plain, **prompt(19, device))
    assert len(recorder.calls("mla_decode")) == 1
    assert batched(ours, mixed_prompts(), 4) == alone(plain, mixed_prompts(), 4)
    assert recorder.calls("paged_mla") and not recorder.calls("paged_attention")


@pytest.mark.slow
def test_through_inductor_for_two_batches(device, gpu_kernels, caplog):
    ours, plain = twins("deepseek_v3", device, options=ALWAYS, num_hidden_layers=1)
    with caplog.at_level("INFO", "opweld"):
        for batch, length in ((2, 19), (3, 30)):
            assert_generates_alike(ours, plain, **prompt(length, device, batch))
    assert caplog.text.count("latent_attention") == 1 and not notices(caplog)
    assert device != "cpu" or any("amin" in name for name in gpu_kernels)


def test_speculation_verifies_several_tokens_on_the_latents(device, recorder):
    recorder.functionalize = False
    _, plain = twins("deepseek_v3", device, num_hidden_layers=1)
    inputs = prompt(19, device, new=8)
    del inputs["min_new_tokens"]
    speculation = opweld.speculate(copy.deepcopy(plain), "ngram").generate(**inputs)
    assert torch.equal(speculation.sequences, plain.generate(**inputs))
    assert any("cache_batch_idx" in call.kwargs for call in recorder.calls("mla_decode"))
