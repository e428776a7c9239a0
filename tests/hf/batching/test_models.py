"""Each request's greedy tokens are those of plain `generate()`, for every kind of model."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

import opweld
from opweld.benchmarks.accuracy import tiny_architectures
from opweld.hf.batching.manager import Manager
from tests.hf.batching.support import NO_EOS, alone, batched, mixed_prompts, prompts_of, small
from tests.hf.support import QUANTIZABLE, notices, twins
from tests.marks import slow_among
from tests.models import CONFIGS, INDEXED, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once]

DECODERS = [name for name, group in tiny_architectures.GROUPS.items() if group.endswith("decoder") and "-" not in group]
# Whether the rest of these run depends on the release, which has moved models to the attention interface one by one.
ALWAYS_RUN = [name for name in CONFIGS if name not in ("bert", "bloom", "deepseek_v4", "gptj", *INDEXED)]


@pytest.mark.parametrize("family", ALWAYS_RUN)
def test_the_same_tokens_in_a_cache_that_is_too_small_for_all(family, device, uncompiled):
    ours, plain = twins(family, device)
    prompts = mixed_prompts()
    assert batched(ours, prompts, 12, small(pages=15, tokens=16)) == alone(plain, prompts, 12)
    assert any(len(step) > 1 and max(step) > 1 for step in uncompiled)
    assert ours.config._attn_implementation == plain.config._attn_implementation


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_the_same_tokens_under_preemption(family, device, uncompiled):
    ours, plain = twins(family, device)
    prompts = prompts_of(2, 3, 4)
    assert batched(ours, prompts, 30, small(pages=10), **NO_EOS) == alone(plain, prompts, 30, **NO_EOS)
    assert sum(map(sum, uncompiled)) > 2 + 3 + 4 + 3 * 29


@pytest.mark.parametrize("name", slow_among(DECODERS, set(DECODERS) - {"mistral", "opt", "phi3", "llama4_text"}))
def test_an_architecture_is_right_or_says_why_not(name, device, uncompiled, caplog):
    base = tiny_architectures.tiny_model(name, "eager")
    plain = transformers.AutoModelForCausalLM.from_config(base.config)
    next(each for each in plain.modules() if type(each) is type(base)).load_state_dict(base.state_dict())
    plain.to(device).eval()
    try:
        ours = opweld.accelerate(copy.deepcopy(plain))
    except ValueError as refusal:
        assert "static cache" in str(refusal)
        return
    if ours._opweld_batching._can_run():
        assert batched(ours, mixed_prompts(), 10) == alone(plain, mixed_prompts(), 10)
        with ours._opweld_batching._programs.session():
            ours._opweld_batching._programs.load().takes_one_token = True
        assert batched(ours, prompts_of(5), 4) == alone(plain, prompts_of(5), 4)
    else:
        refused = {"bloom", "codegen", "falcon", "gptj", "llama4_text", "mpt", "nemotron", "stablelm"}
        assert name in refused
        assert "left to transformers' own engine, since" in notices(caplog)[0]


@pytest.mark.parametrize("format", ["int8-group64", "fp8", "rk8v4"])
def test_a_quantised_cache_gives_what_generate_does_with_it(format, device, uncompiled):
    ours, _ = twins("llama", device, format, **QUANTIZABLE)
    assert batched(ours, mixed_prompts(), 8) == alone(ours, mixed_prompts(), 8)


def test_quantised_weights_and_experts(device, uncompiled):
    plain = opweld.quantize(
        tiny_model("qwen3_moe", device=device, hidden_size=128, head_dim=32, moe_intermediate_size=128), "int8"
    )
    assert batched(opweld.accelerate(copy.deepcopy(plain)), mixed_prompts(), 6) == alone(plain, mixed_prompts(), 6)


def test_lora(device, uncompiled):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(tiny_model("llama", device=device), config).eval()
    assert batched(opweld.accelerate(copy.deepcopy(plain)), mixed_prompts(), 6) == alone(plain, mixed_prompts(), 6)
    assert uncompiled


def test_a_model_that_is_refused_gets_transformers_own_manager(device, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ours, plain = twins("llama", device, rope_parameters=rope)
    assert batched(ours, prompts_of(5, 9), 4) == alone(plain, prompts_of(5, 9), 4)
    (notice,) = notices(caplog)
    assert "left to transformers' own engine, since the frequencies of its dynamic RoPE" in notice


def test_a_model_that_counts_positions_by_its_cache_is_refused(device, caplog):
    ours, _ = twins("llama", device)
    forward = ours.model.forward
    ours.model.forward = lambda **inputs: forward(**inputs | {"position_ids": None})
    assert not ours._opweld_batching._can_run()
    assert "cannot take packed sequences" in notices(caplog)[0]


def test_copies_run_on_the_engine_and_restore_ends_that(device, uncompiled):
    ours, plain = twins("llama", device)
    expected = alone(plain, prompts_of(5), 4)
    assert batched(ours, prompts_of(5), 4, persistent_manager=True) == expected
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin.init_continuous_batching()) is Manager
        assert batched(twin, prompts_of(5), 4) == expected
    assert type(opweld.restore(ours).init_continuous_batching()) is transformers.ContinuousBatchingManager


def test_under_an_autocast_that_wraps_forward(device, uncompiled):
    """As a trainer leaves it."""
    ours, plain = twins("llama", device)
    for model in (ours, plain):
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    config, prompts = small(return_logprobs=True), prompts_of(9, 30)
    outputs = ours.generate_batch(prompts, continuous_batching_config=config, max_new_tokens=1).values()
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = plain(torch.tensor([prompt], device=device)).logits[0, -1].float().log_softmax(0)
        assert output.logprobs[0] == pytest.approx(expected[output.generated_tokens[0]].item(), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_on_the_kernels_themselves(family, device, uncompiled, monkeypatch):
    """Without a GPU, the other tests run the ops' references."""
    ours, plain = twins(family, device)
    (long,) = prompts_of(37)
    prompts, settings = [[5], long, long], {"repetition_penalty": 1.3, **NO_EOS}
    expected = alone(plain, prompts, 3, **settings)
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert batched(ours, prompts, 3, small(page_size=16, tokens=64), do_sample=True, top_k=1, **settings) == expected
