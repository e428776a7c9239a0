"""An indexer keeps its keys on the pages, beside the latents or the keys that it chooses among."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import opweld
from opweld.engine.scheduler import Step
from opweld.graph_passes.cudagraphs.stepping import unrecorded
from opweld.graph_passes.repeats.traces import Trace
from opweld.hf.batching.cache import Indexed
from opweld.hf.indexed_cache import COUNTS_TOKENS
from tests import models
from tests.graph_passes.harness import ALWAYS, assert_close
from tests.hf.batching.support import NO_EOS, alone, answer, batched, managing, mixed_prompts, prompts_of, small
from tests.hf.support import notices, twins
from tests.marks import slow_among
from tests.models import INDEXED, QWEN4, VOCABULARY, padded_batch, tiny_model

HAS_QWEN4 = "qwen4_text" in transformers.CONFIG_MAPPING
FAMILIES = [*INDEXED, *["qwen4_text"] * HAS_QWEN4]
needs_qwen4 = pytest.mark.skipif(not HAS_QWEN4, reason="this release has no Qwen4")

pytestmark = [pytest.mark.newest, pytest.mark.once]


@pytest.fixture(autouse=True)
def _qwen4(monkeypatch):
    monkeypatch.setitem(models.CONFIGS, "qwen4_text", QWEN4 | {"indexer_budget": 8, "indexer_compress_ratio": 4})


def logprobs_of(plain, output):
    new, tokens = len(output.generated_tokens), torch.tensor([output.prompt_ids + output.generated_tokens])
    tokens = tokens.to(plain.device)
    with torch.no_grad():
        logits = plain(tokens[:, :-1], logits_to_keep=new).logits[0].float()
    return logits.log_softmax(1).gather(1, tokens[0, -new:, None])[:, 0].tolist()


def assert_runs_alike(ours, plain, prompts, new, *settings):
    """One wrong key need not change a token, but does change its probability."""
    expected = alone(plain, prompts, new, **NO_EOS)
    for each in settings or [{}]:
        config = small(return_logprobs=True, **each)
        outputs = ours.generate_batch(prompts, None, config, max_new_tokens=new, **NO_EOS).values()
        assert [(output.error, output.generated_tokens) for output in outputs] == [(None, x) for x in expected]
        for output in outputs:
            assert output.logprobs == pytest.approx(logprobs_of(plain, output), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_tokens_with_chunks_and_shared_prefixes(family, uncompiled, device, caplog):
    ours, plain = twins(family, device)
    assert_runs_alike(ours, plain, mixed_prompts(), 8)
    assert sum(map(sum, uncompiled)) <= sum(map(len, mixed_prompts())) + 6 * 7 - 36
    assert_runs_alike(ours, plain, mixed_prompts(), 8, {"pages": 14, "tokens": 9}, {"page_size": 16, "tokens": 7})
    assert any(1 in step and max(step) > 1 for step in uncompiled)
    assert not notices(caplog)
    assert not any("expand_kv" in vars(module) for module in ours.modules())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_tokens_under_preemption(family, uncompiled, device):
    assert_runs_alike(*twins(family, device), prompts_of(2, 3, 4), 30, {"pages": 10})
    assert sum(map(sum, uncompiled)) > 2 + 3 + 4 + 3 * 29


POOLS = {
    "pages smaller than a pool": ({}, 1),
    "pages that are no multiple": ({"indexer_compress_ratio": 3, "indexer_budget": 6}, 8),
    "one token": ({"indexer_compress_ratio": 1}, 4),
    "one head of keys": ({"num_key_value_heads": 1}, 8),
    "no delta net": ({"layer_types": ["indexed_attention"] * 2}, 8),
}


@needs_qwen4
@pytest.mark.parametrize(("sizes", "page_size"), POOLS.values(), ids=POOLS)
def test_pools_of_other_sizes(sizes, page_size, uncompiled, device):
    settings = {"pages": 200, "page_size": page_size, "tokens": 11}
    assert_runs_alike(*twins("qwen4_text", device, **sizes), mixed_prompts(), 6, settings)
    assert uncompiled


@pytest.mark.parametrize("family", FAMILIES)
def test_lora(family, uncompiled, device):
    targets = ["kv_b_proj", "wk", "index_qk_proj", "v_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(tiny_model(family, device=device), config).eval()
    assert_runs_alike(opweld.accelerate(copy.deepcopy(plain)), plain, prompts_of(3, 37), 5)
    assert uncompiled


@pytest.mark.parametrize("family", slow_among(FAMILIES, {"deepseek_v32"}))
def test_a_wider_block_table_is_recorded_and_compiles_nothing(family, recorder, replays, device, monkeypatch, caplog):
    monkeypatch.setattr("opweld.engine.batch._LEAST_TABLE", 2)
    ours, plain = twins(family, device)
    for prompts in (prompts_of(3, 5), prompts_of(40, 70, 9)):
        assert_runs_alike(ours, plain, prompts, 6, {"tokens": 64})
    assert len(recorder.graphs) == 2 and replays and not notices(caplog)
    assert len(recorder.calls("sparse_mla")) == (2 if family == "qwen4_text" else 4)
    assert recorder.calls("lightning_indexer")


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_step_of_one_token(family, recorder, replays, device, caplog):
    """As after warming up on a GPU. A model with a delta net takes none."""
    sizes = {"layer_types": ["indexed_attention"] * 2} if family == "qwen4_text" else {}
    ours, plain = twins(family, device, **sizes)
    with ours._opweld_batching._programs.session():
        ours._opweld_batching._programs.load().takes_one_token = True
    assert_runs_alike(ours, plain, prompts_of(22), 9)
    assert len(recorder.graphs) == 2 and replays and not notices(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_on_the_kernels_themselves(family, uncompiled, device, monkeypatch):
    """Without a GPU, the other tests run the ops' references."""
    (ours, plain), prompts = twins(family, device), prompts_of(2, 21)
    expected = alone(plain, prompts, 3, **NO_EOS)
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    config = small(page_size=8, tokens=16, allow_block_sharing=False)
    assert batched(ours, prompts, 3, config, **NO_EOS) == expected and uncompiled


DEEP = {
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 4, "first_k_dense_replace": 8},
    "qwen4_text": {"layer_types": QWEN4["layer_types"] * 4},
}


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_deep_model_through_inductor_writes_its_cache_in_place(family, device, launched, monkeypatch, caplog):
    copies, repeat = [], Trace.repeat
    monkeypatch.setattr(Trace, "repeat", lambda *arguments: copies.append(1) or repeat(*arguments))
    ours, plain = twins(family, device, options=ALWAYS, num_hidden_layers=8, **DEEP[family])
    assert_runs_alike(ours, plain, mixed_prompts(), 6, {"pages": 99, "page_size": 8, "tokens": 45})
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_runs_alike(ours, plain, prompts_of(530, 2), 3, {"pages": 99, "page_size": 8, "tokens": 45})
    assert copies and launched and not notices(caplog)
    with managing(ours, small(pages=1 << 15, page_size=8, tokens=45)) as manager, manager.pause():
        manager.warmup()
        runner = manager.engine._runner
        runner.expect_changes()
        with torch.no_grad(), unrecorded():  # A replay would hide what a step allocates.
            runner.forward(Step(), (4, 2))  # On a GPU, this makes cuBLAS's workspace.
            with torch.profiler.profile(profile_memory=True) as profile:
                runner.forward(Step(), (4, 2))
        largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events())
        assert 0 < largest < min(tensor.nbytes for pool in runner.cache.pools for tensor in pool)


def first_key_too(select):
    return lambda *args, **kwargs: torch.nn.functional.pad(select(*args, **kwargs), (0, 1))


def all_but_the_first(select):
    def choose(scores, *args, **kwargs):
        is_first = torch.arange(scores.shape[-1], device=scores.device) == 0
        return select(scores.masked_fill(is_first, -torch.inf), *args, **kwargs)

    return choose


def the_worst(select):
    return lambda scores, *args, **kwargs: select(scores * -1, *args, **kwargs)


def overlapping(prepare):
    def pools(*args, **kwargs):
        groups, tail = prepare(*args, **kwargs)
        return groups + groups.roll(1, 1), tail

    return pools


def forgetting(prepare):
    def pools(*args, **kwargs):
        groups, tail = prepare(*args, **kwargs)
        return groups, torch.ones_like(tail)

    return pools


def assert_is_refused(model, reason, caplog):
    assert not opweld.accelerate(model, options=ALWAYS)._opweld_batching._can_run()
    assert reason in notices(caplog)[0]
    assert not any("expand_kv" in vars(module) for module in model.modules())


@pytest.mark.skipif(not (COUNTS_TOKENS and HAS_QWEN4), reason="this release has no such functions")
@pytest.mark.parametrize(
    ("family", "function", "change", "reason"),
    [
        ("deepseek_v32", "select_indexer_tokens", first_key_too, "other keys than its indexer's top-k"),
        ("deepseek_v32", "select_indexer_tokens", all_but_the_first, "mask is not causal"),
        ("deepseek_v32", "select_indexer_tokens", the_worst, "weighted sum over heads"),
        ("qwen4_text", "select_compression_indices", first_key_too, "other keys than its indexer's top-k"),
        ("qwen4_text", "select_compression_indices", all_but_the_first, "mask is not causal"),
        ("qwen4_text", "prepare_compression_groups", overlapping, "one pool of tokens alone"),
        ("qwen4_text", "prepare_compression_groups", forgetting, "one pool of tokens alone"),
    ],
)
def test_an_indexer_that_does_otherwise_is_refused(family, function, change, reason, monkeypatch, caplog):
    model = tiny_model(family)
    modeling = sys.modules[type(model).__module__]
    monkeypatch.setattr(modeling, function, change(getattr(modeling, function)))
    assert_is_refused(model, reason, caplog)


@needs_qwen4
def test_a_choice_without_the_unfinished_pool(uncompiled, device, monkeypatch):
    """The first tokens would see nothing, for which transformers and the op both give zeros."""
    ours, plain = twins("qwen4_text", device)
    modeling = sys.modules[type(plain).__module__]
    select = modeling.select_compression_indices
    monkeypatch.setattr(modeling, "select_compression_indices", lambda *a, **k: select(*a, **k, include_tail=False))
    assert_runs_alike(ours, plain, prompts_of(9, 37), 5)
    assert uncompiled


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_can_be_called_while_a_manager_runs(family, uncompiled, device, monkeypatch):
    """Within a step too, where another thread must not see what the engine has put off."""
    (ours, plain), batch, outputs, choose = twins(family, device), padded_batch(2, 21, device), [], Indexed.choose

    def call_meanwhile(*arguments):
        with ThreadPoolExecutor(1) as pool:
            outputs.append(pool.submit(ours, **batch).result())
        return choose(*arguments)

    monkeypatch.setattr(Indexed, "choose", call_meanwhile)
    with managing(ours) as manager:
        assert [answer(manager, *prompts_of(5), 1).generated_tokens] == alone(plain, prompts_of(5), 1)
        assert outputs
        outputs.append(ours(**batch))
    real = batch["attention_mask"].bool()
    assert_close([output.logits[real] for output in outputs], [plain(**batch).logits[real]] * len(outputs))


@pytest.mark.skipif(COUNTS_TOKENS, reason="in this release an indexer makes its own mask")
def test_an_indexer_in_a_window_is_refused(monkeypatch, caplog):
    model = tiny_model("deepseek_v32")
    model.config.sliding_window = 8
    sliding = transformers.masking_utils.create_sliding_window_causal_mask
    monkeypatch.setattr(sys.modules[type(model).__module__], "create_causal_mask", sliding)
    assert_is_refused(model, "mask is not causal", caplog)


def test_latents_that_a_hook_may_change_are_refused(caplog):
    model = tiny_model("deepseek_v32")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
    assert not opweld.accelerate(model)._opweld_batching._can_run()
    assert "cannot be kept as latents: a hook" in notices(caplog)[-1]


REAL_SIZES = {
    "deepseek_v32": {"num_hidden_layers": 2, "first_k_dense_replace": 2},
    "qwen4_text": {"num_hidden_layers": 2, "layer_types": QWEN4["layer_types"]},
}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float32, 2e-3)], ids=str)
@pytest.mark.parametrize("family", [family for family in REAL_SIZES if family in FAMILIES])
def test_real_sizes_with_default_settings(family, dtype, tolerance, device, launched, recordings, caplog):
    """Past 2,048 tokens the indexer drops keys. Among so many a near tie may go either way, so tokens may differ."""
    sizes = REAL_SIZES[family] | {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": VOCABULARY}
    with torch.device(device):
        config = transformers.AutoConfig.for_model(family, **sizes)
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    ours, prompts = opweld.accelerate(copy.deepcopy(plain)), prompts_of(4300, 7, 300)
    settings = small(pages=128, page_size=64, tokens=1024, return_logprobs=True)
    for _ in range(2):
        outputs = ours.generate_batch(prompts, continuous_batching_config=settings, max_new_tokens=8, **NO_EOS)
        for output in outputs.values():
            assert output.error is None and len(output.logprobs) == 8
            assert output.logprobs == pytest.approx(logprobs_of(plain, output), abs=tolerance)
    assert launched and recordings and not notices(caplog)
