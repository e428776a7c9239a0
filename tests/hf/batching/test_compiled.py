"""Two graphs serve all sizes of batch and of cache, and are replayed by bucket."""

import copy
import statistics
import weakref

import peft
import pytest
import torch
import transformers
import triton

import opweld
from opweld.engine.replays import Replays
from opweld.engine.scheduler import Step
from opweld.graph_passes.cudagraphs.stepping import unrecorded
from opweld.graph_passes.repeats.traces import Trace
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.kept_cache import GenerationCache
from opweld.hf.steps import turn
from tests.graph_passes.harness import ALWAYS
from tests.hf.batching.support import NO_EOS, alone, answer, batched, managing, mixed_prompts, prompts_of, small
from tests.hf.support import DETAILS, notices, twins
from tests.marks import slow_among
from tests.models import CONFIGS, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once]

KINDS = {"llama": "linear", "gpt_oss": "moe", "qwen3_moe": "moe", "qwen3_5_text": "gated_delta"}


@pytest.mark.parametrize("family", slow_among(KINDS, ["llama", "gpt_oss"]))
def test_no_size_compiles_again(family, device, recorder):
    recorder.functionalize = False
    ours, plain = twins(family, device, num_hidden_layers=1 + (family in ("gpt_oss", "qwen3_5_text")))
    for prompts, pages in ((mixed_prompts(), 40), (prompts_of(70), 99), (prompts_of(*[2] * 40), 300)):
        assert batched(ours, prompts, 3, small(pages, tokens=64)) == alone(plain, prompts, 3)
    assert len(recorder.graphs) == 2
    assert recorder.fused[KINDS[family]]
    assert len(recorder.calls("rope_cache_append")) == len(recorder.calls("paged_attention")) > 0
    few, _ = recorder.graphs
    assert any(node.kwargs.get("norm_weight") for node in few.graph.nodes)


@pytest.mark.parametrize("family", slow_among(KINDS, ["gpt_oss", "qwen3_moe", "qwen3_5_text"]))
def test_a_deep_model_through_inductor_writes_its_cache_in_place(family, device, monkeypatch, caplog):
    copies, repeat = [], Trace.repeat
    monkeypatch.setattr(Trace, "repeat", lambda *arguments: copies.append(1) or repeat(*arguments))
    types = {"layer_types": CONFIGS[family]["layer_types"] * 6} if "layer_types" in CONFIGS[family] else {}
    if family == "qwen3_5_text":  # Its states must be larger than what attention allocates for all of a GPU's SMs.
        types |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8}
    ours, plain = twins(family, device, options=ALWAYS, num_hidden_layers=12, **types)
    with caplog.at_level("INFO", "opweld"):
        assert batched(ours, mixed_prompts(), 4, small(tokens=64)) == alone(plain, mixed_prompts(), 4)
    assert len(copies) >= 5
    assert caplog.text.count("pieces of a graph") == 2
    with managing(ours, small(pages=1 << 12, tokens=64)) as manager, manager.pause():
        manager.warmup()
        runner = manager.engine._runner
        runner.expect_changes()
        with torch.no_grad(), unrecorded():  # A replay would hide what a step allocates.
            runner.forward(Step(), (4, 2))  # On a GPU, this makes cuBLAS's workspace.
            with torch.profiler.profile(profile_memory=True) as profile:
                runner.forward(Step(), (4, 2))
        largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events())
        cache = runner.cache
        assert 0 < largest < min(tensor.nbytes for tensor in (*cache.pools[0], *cache.states))


def test_replays_follow_the_requests_the_cache_and_the_adapter(device, replays, caplog):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_alpha=64, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(tiny_model("llama", device=device, num_hidden_layers=1), config).eval()
    ours = opweld.accelerate(copy.deepcopy(plain))
    for seed, pages in enumerate((64, 90)):
        prompts = prompts_of(3, 9, 9, 20, 5, seed=seed)
        assert batched(ours, prompts, 8, small(pages), **NO_EOS) == alone(plain, prompts, 8, **NO_EOS)
    assert len(replays) >= 2
    with managing(ours) as manager:
        adapted = answer(manager, prompts[3]).generated_tokens
        with ours.disable_adapter(), plain.disable_adapter():
            assert answer(manager, prompts[3]).generated_tokens == alone(plain, prompts[3:4], 6)[0] != adapted
        assert answer(manager, prompts[3]).generated_tokens == adapted
    assert not notices(caplog)


@pytest.mark.parametrize("breaks", [False, True])
def test_guards_are_skipped_only_for_a_whole_graph_and_until_the_engine_rests(breaks, device, replays, monkeypatch):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    if breaks:
        mlp, forward = type(ours.model.layers[0].mlp), type(ours.model.layers[0].mlp).forward
        monkeypatch.setattr(mlp, "forward", lambda *arguments: torch._dynamo.graph_break() or forward(*arguments))
    guarded, (prompt,) = [], prompts_of(5)
    monkeypatch.setattr("opweld.hf.batching.model.turn", lambda: guarded.append(1) or turn())
    with managing(ours, small(allow_block_sharing=False)) as manager:
        for scaling in (0.2, 0.2, 9.0):
            ours.model.layers[0].self_attn.scaling = plain.model.layers[0].self_attn.scaling = scaling
            guarded.clear()
            assert [answer(manager, prompt, 20, **NO_EOS).generated_tokens] == alone(plain, [prompt], 20, **NO_EOS)
            assert len(guarded) >= 20 if breaks else 2 <= len(guarded) <= 5


def scale_the_scores(model):
    model.model.layers[0].self_attn.scaling = 9.0


def replace_a_weight(model):
    layer = model.model.layers[0].mlp.down_proj
    layer.weight = torch.nn.Parameter(layer.weight * -30)


def replace_its_data(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data * -30


def add_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * -30)


def drop_a_layer(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize("change", [scale_the_scores, replace_a_weight, replace_its_data, add_a_hook, drop_a_layer])
def test_a_lone_prompt_starts_before_the_model_is_examined(change, device, replays, monkeypatch):
    ours, plain = twins("llama", device, num_hidden_layers=2)
    presumed, presume, prompts = [], Replays.presume, prompts_of(*[13] * 5)
    monkeypatch.setattr(Replays, "presume", lambda *arguments: presumed.append(presume(*arguments)) or presumed[-1])
    with managing(ours) as manager:
        for prompt in prompts[:4]:
            presumed.clear()
            assert [answer(manager, prompt, **NO_EOS).generated_tokens] == alone(plain, [prompt], 6, **NO_EOS)
        assert presumed[0] is not None
        before, weight = alone(plain, prompts[4:], 6, **NO_EOS), weakref.ref(ours.model.layers[0].mlp.down_proj.weight)
        change(ours), change(plain)
        is_gone = weight() is None or change is replace_its_data
        after = answer(manager, prompts[4], **NO_EOS).generated_tokens
        assert [after] == alone(plain, prompts[4:], 6, **NO_EOS) != before
        assert presumed[1] is None or not is_gone
        assert presumed[1] is not None or change not in (scale_the_scores, add_a_hook)


@pytest.mark.gpu
def test_warming_up_records_a_lone_token_and_a_full_step(recordings):
    ours, plain = twins("llama", "cuda", num_hidden_layers=1)
    with managing(ours, small(pages=512, tokens=1024, max_requests_per_batch=4, allow_block_sharing=False)) as manager:
        manager.warmup()
        recorded, (prompt,) = len(recordings), prompts_of(1025)
        with torch.compiler.set_stance("fail_on_recompile"):
            tokens = answer(manager, prompt, 8, **NO_EOS).generated_tokens
        assert manager.engine._runner._replays.trusted == {(1024, 4), (1, 1)}
    assert [tokens] == alone(plain, [prompt], 8, **NO_EOS)
    assert len(recordings) == recorded


@pytest.mark.gpu
def test_after_warming_up_no_length_of_prompt_compiles_a_kernel(monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 64, "num_hidden_layers": 1}
    ours, _ = twins("llama", "cuda", dtype=torch.bfloat16, **sizes)
    ours.generation_config.update(do_sample=True, top_p=0.9, repetition_penalty=1.1)
    with managing(ours, small(pages=512, tokens=1024, allow_block_sharing=False)) as manager:
        manager.warmup()
        compiled = []
        monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
        for prompt in prompts_of(5, 40, 130, 300, 700, 1025):
            answer(manager, prompt, 2, **NO_EOS)
        for request in manager.add_requests(prompts_of(5, 9, 7), max_new_tokens=4):
            assert manager.get_result(request, timeout=300).error is None
    assert not compiled


@pytest.mark.parametrize(
    ("family", "format"),
    [pytest.param("llama", "fp8", marks=pytest.mark.slow), ("qwen3_moe", "fp8-block128"), ("llama", "int8")],
)
def test_activations_in_8_bits(family, format, device, recorder):
    """A prompt's rows are rounded, as they are in eager, and so its first token is as likely."""
    recorder.functionalize = False
    plain = tiny_model(family, device=device, dtype=torch.float16, num_hidden_layers=1)
    ours = opweld.accelerate(copy.deepcopy(opweld.quantize(plain, format, activations=format)))
    prompts, config = prompts_of(*range(35, 60, 3)), small(pages=99, tokens=128, return_logprobs=True)
    gaps = []
    for output in ours.generate_batch(prompts, None, config, max_new_tokens=3, **NO_EOS).values():
        with torch.no_grad():
            expected = plain(torch.tensor([output.prompt_ids], device=device)).logits[0, -1].float().log_softmax(0)
        gaps.append(abs(expected[output.generated_tokens[0]].item() - output.logprobs[0]))
    assert statistics.median(gaps) < 0.1
    assert recorder.calls("scaled_qkv") and recorder.calls("quantized_qkv")
    prompt = torch.tensor(prompts[:1], device=device)
    found, expected = (each.generate(prompt, max_new_tokens=2, **DETAILS).logits[0] for each in (ours, plain))
    assert (found - expected).norm() < 0.15 * expected.norm()


def test_cuda_graphs_can_be_turned_off(device, replays):
    ours, _ = twins("llama", device, num_hidden_layers=1)
    batched(ours, prompts_of(3), 8, small(use_cuda_graph=False), **NO_EOS)
    assert not replays


@pytest.mark.gpu
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("format", ["16-bit", "fp8"])
def test_with_default_settings_in_bfloat16_twice(family, format, device, recordings, caplog):
    """Near ties go either way in 16 bits, so each token's probability is compared, with float32's on such a cache."""
    ours, plain = twins(family, device, format, dtype=torch.bfloat16, head_dim=64)
    config, prompts = transformers.ContinuousBatchingConfig(return_logprobs=True), prompts_of(*range(3, 400, 9))
    if format != "16-bit":
        plain.set_attn_implementation("opweld")
    for _ in range(2):
        for output in ours.generate_batch(prompts, None, config, max_new_tokens=40, **NO_EOS).values():
            tokens = torch.tensor(output.prompt_ids + output.generated_tokens, device=device)
            cache = {} if format == "16-bit" else {CACHE_ARGUMENT: GenerationCache(plain.config, format)}
            with torch.no_grad():
                logits = plain.float()(tokens[None, :-1], **cache).logits[0]
            expected = logits.log_softmax(1).gather(1, tokens[1:, None])[-40:, 0]
            assert (torch.tensor(output.logprobs, device=device) - expected).abs().median() < 0.1
    assert recordings
    assert not notices(caplog)
