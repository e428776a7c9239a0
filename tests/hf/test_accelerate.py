import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import opweld
from opweld.benchmarks import long_context
from opweld.graph_passes.cudagraphs import stepping
from opweld.hf.cache import StepCache, capacity_for
from tests.graph_passes.harness import ALWAYS, assert_close, ops_run
from tests.hf.support import DETAILS, QUANTIZABLE, assert_generates_alike, notices, prompt, twins
from tests.marks import slow_among
from tests.models import padded_batch, tiny_model


@pytest.mark.newest
@pytest.mark.parametrize(
    "family",
    slow_among(["llama", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "bloom"], {"gemma2", "deepseek_v3", "bloom"}),
)
def test_the_same_tokens_and_logits(family, recorder, device):
    assert_generates_alike(*twins(family, device), **prompt(19, device))
    assert len(recorder.graphs) == 2
    kind = "latent_attention" if family == "deepseek_v3" else "attention"
    op = {"deepseek_v3": "mla_decode", "gpt2": "cache_attention", "bloom": "cache_attention"}.get(
        family, "rope_cache_attention"
    )
    assert sum(recorder.fused[each] for each in {"attention", kind}) == 4
    assert recorder.fused["cache"] == 4
    assert len(recorder.calls("flash_attention")) == len(recorder.calls(op)) == 2


@pytest.mark.newest
def test_new_lengths_compile_nothing_and_reuse_the_cache(recorder, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    addresses = set()
    for length in (19, 140, 5, 2, 16):
        assert torch.equal(ours.generate(**prompt(length, device)), plain.generate(**prompt(length, device)))
        addresses.add(ours._opweld_generation.spare[1].layers[0].keys.data_ptr())
    assert len(recorder.graphs) == 2
    assert len(addresses) == 1
    # A reduction over each layer's positions would take Triton minutes to compile.
    assert not recorder.calls("all")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"do_sample": True, "num_return_sequences": 2}, id="sampling", marks=pytest.mark.slow),
        pytest.param({"num_beams": 3}, id="beams"),
        pytest.param({"prefill_chunk_size": 8}, id="chunks", marks=pytest.mark.slow),
    ],
)
def test_other_ways_to_generate(settings, recorder, device):
    results = []
    for model in twins("llama", device, num_hidden_layers=1):
        torch.manual_seed(0)
        results.append(model.generate(**prompt(19, device), **settings))
    assert torch.equal(*results)
    assert recorder.fused["linear"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_cache": False}, "use_cache=False"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
        ({"output_hidden_states": True}, "output_hidden_states=True"),
        ({"disable_compile": True}, "disable_compile=True"),
    ],
)
def test_calls_that_need_more_of_a_cache_run_as_before_and_say_so_once(settings, reason, recorder, device, caplog):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    for _ in range(2):
        assert_generates_alike(ours, plain, **prompt(9, device, batch=1), **settings)
    assert_close([ours(**padded_batch(device=device)).logits], [plain(**padded_batch(device=device)).logits])
    assert not recorder.graphs
    (notice,) = notices(caplog)
    assert reason in notice


@pytest.mark.parametrize("settings", [{"prompt_lookup_num_tokens": 2}, {"output_hidden_states": True}])
def test_a_call_that_is_not_compiled_keeps_the_format(settings, steps, device):
    ours, _ = twins("llama", device, "int8-group64", **QUANTIZABLE)
    inputs = prompt(9, device, batch=1, new=6) | DETAILS
    actual, expected = ours.generate(**inputs, **settings), ours.generate(**inputs)
    assert len(steps) == 6
    assert_close([actual.sequences, *actual.logits], [expected.sequences, *expected.logits])
    assert actual.past_key_values.layers[0].keys.dtype == torch.int8


@pytest.mark.parametrize(
    ("format", "error"),
    [
        ("int8-group64", 0.03),
        pytest.param("fp8", 0.1, marks=pytest.mark.slow),
        pytest.param("rk8v4", 0.25, marks=pytest.mark.slow),
    ],
)
def test_quantized_caches(format, error, recorder, device):
    ours, plain = twins("gpt_oss", device, format, **QUANTIZABLE)
    actual, expected = (model.generate(**prompt(19, device, new=2), **DETAILS) for model in (ours, plain))
    assert 1e-4 < (actual.logits[0] - expected.logits[0]).norm() / expected.logits[0].norm() < error
    assert actual.past_key_values.layers[0].keys.element_size() == 1
    assert len(recorder.calls("cache_attention")) == len(recorder.graphs) == 2

    # A decode step reads from the cache what a prefill of the same tokens does.
    longer = prompt(19, device, new=1) | {"input_ids": actual.sequences[:, :-1]}
    longer["attention_mask"] = torch.nn.functional.pad(longer["attention_mask"], (0, 1), value=1)
    assert_close(ours.generate(**longer, **DETAILS).logits, actual.logits[1:])


def test_a_hybrid_model_searches_padded_prompts_of_any_length_in_two_graphs(recorder, device):
    recorder.functionalize = False
    ours, plain = twins("qwen3_5_text", device)
    addresses = set()
    for length in (19, 70, 2, 1):
        settings = prompt(length, device) | {"num_beams": 2, "num_return_sequences": 2}
        assert torch.equal(ours.generate(**settings), plain.generate(**settings))
        addresses.add(tuple(state.data_ptr() for state in ours._opweld_generation.spare[1].layers[0].states))
    assert len(recorder.graphs) == 2
    assert len(addresses) == 1
    assert not recorder.reasons
    assert len(recorder.calls("chunk_gated_delta_rule")) == len(recorder.calls("gated_delta_update")) == 1


@pytest.mark.slow
def test_a_hybrid_model_with_a_quantized_cache_makes_no_mask_for_each_query(recorder, device):
    recorder.functionalize = False
    ours, plain = twins("qwen3_next", device, "int8-group64", head_dim=64, num_experts_per_tok=4)
    for length in (19, 30):
        actual, expected = (model.generate(**prompt(length, device, new=2), **DETAILS) for model in (ours, plain))
        assert 1e-4 < (actual.logits[0] - expected.logits[0]).norm() / expected.logits[0].norm() < 0.03
    assert len(recorder.graphs) == 2
    assert [call.kwargs["mask"].meta["example_value"].shape[2] for call in recorder.calls("cache_attention")] == [1, 1]

    longer = prompt(30, device, new=1) | {"input_ids": actual.sequences[:, :-1]}
    longer["attention_mask"] = torch.nn.functional.pad(longer["attention_mask"], (0, 1), value=1)
    assert_close(ours.generate(**longer, **DETAILS).logits, actual.logits[1:])


def test_the_long_context_benchmark(device, monkeypatch):
    monkeypatch.setattr(long_context, "PREFILL_CHUNK", 8)
    monkeypatch.setattr("opweld.hf.cache._LEAST_CAPACITY", 16)
    model, _ = twins("qwen3_5_text", device, long_context.FORMAT, head_dim=64)
    with torch.compiler.set_stance("force_eager"):
        short, long = costs = [long_context.measure(model, prompt, steps=2, rounds=1) for prompt in (5, 20)]
    keys_and_values, scales = 2 * 2 * 64, 2 * 2 * 2
    assert long.cache_bytes - short.cache_bytes == 16 * (keys_and_values + scales)
    assert "1.00x" in long_context.format_costs(costs)


def test_other_recurrent_layers_are_refused():
    config = transformers.AutoConfig.for_model("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    with pytest.raises(ValueError, match="has a LinearAttentionLayer"):
        StepCache(config, 16, "16-bit")


def test_autocast_gets_a_cache_of_its_own(recorder, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = (model.generate(**prompt(9, device, new=1), **DETAILS).logits for model in (ours, plain))
        ours.generate(**prompt(9, device, new=1))
    assert_close(actual, expected, precision=torch.bfloat16)
    assert_generates_alike(ours, plain, **prompt(9, device, new=1))


def test_copies_and_saved_models_stand_alone(recorder, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    ours.generate(**prompt(9, device))
    torch.save(ours, saved := io.BytesIO())
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    ours.lm_head.weight.data.zero_()
    for model in copies:
        assert_generates_alike(model, plain, **prompt(9, device))
    assert ours.state_dict().keys() == plain.state_dict().keys()


def test_threads_inference_mode_and_a_second_call(recorder, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    opweld.accelerate(ours)
    prompts = [prompt(length, device) for length in (9, 12, 15)]
    with torch.inference_mode():
        ours.generate(**prompts[0])
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda inputs: ours.generate(**inputs), prompts))
    assert_close(results, [plain.generate(**inputs) for inputs in prompts])


@pytest.mark.parametrize(
    ("family", "cache", "message"),
    [
        ("llama", "int4", "cache is 'int4', but must be '16-bit' or"),
        ("llama", "fp8", "head_size is 16, but must be 64 or 128 or 256"),
        ("bert", "fp8", "is an encoder and has no KV cache"),
    ],
)
def test_a_refused_model_is_left_as_it_was(family, cache, message):
    model = tiny_model(family)
    before = vars(model).copy(), model.config._attn_implementation
    with pytest.raises(ValueError, match=message):
        opweld.accelerate(model, cache)
    assert (vars(model), model.config._attn_implementation) == before


def test_a_model_that_reads_its_cache_itself_cannot_have_it_quantized():
    """Which of transformers' own families do so changes from release to release."""

    def attend(hidden_states, **arguments):
        (cache,) = (value for value in arguments.values() if isinstance(value, transformers.Cache))
        heads = hidden_states[:, None]
        keys, values = cache.update(heads, heads, 0)
        return (heads @ keys.mT).softmax(-1).matmul(values)[:, 0], None

    model = tiny_model("llama", **QUANTIZABLE)
    model.model.layers[0].self_attn.forward = attend
    implementation = model.config._attn_implementation
    with pytest.raises(ValueError, match="works on its cached keys and values itself"):
        opweld.accelerate(model, "fp8")
    assert model.config._attn_implementation == implementation
    assert opweld.accelerate(model) is model


def test_a_model_that_would_misread_a_static_cache_is_refused():
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_layers": 1, "num_heads": 1, "attention_types": [[["global"], 1]]}
    with pytest.raises(ValueError, match="does not support a static cache for GPTNeoForCausalLM"):
        opweld.accelerate(transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(**sizes)))


def test_capacities():
    assert [capacity_for(tokens) for tokens in (1, 1024, 1025, 16385, 70_000)] == [256, 1024, 2048, 32768, 81920]


def test_through_inductor(device):
    ours, plain = twins("qwen3_moe", device, options=ALWAYS, num_hidden_layers=1)
    assert_generates_alike(ours, plain, **prompt(19, device))
    assert {"flash_attention", "rope_cache_append"} <= ops_run(ours.generate, **prompt(21, device))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["16-bit", "int8-group64"])
@pytest.mark.parametrize(("family", "sizes"), [("llama", QUANTIZABLE), ("qwen3_5_text", {"head_dim": 64})])
def test_cuda_graphs_in_any_thread(family, sizes, cache, recordings):
    ours, _ = twins(family, "cuda", cache, ALWAYS, **sizes)
    uncaptured, _ = twins(family, "cuda", cache, ALWAYS | {"triton.cudagraphs": False}, **sizes)
    for length in (19, 40):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(assert_generates_alike, ours, uncaptured, **prompt(length, "cuda", new=8)).result()
    assert_generates_alike(ours, uncaptured, **prompt(9, "cuda", new=8))
    assert len(recordings) == 1


@pytest.mark.gpu
def test_another_thread_may_sample_while_a_step_is_recorded(recordings, monkeypatch):
    """The draw is made in the very middle of the capture."""
    call, draws = stepping._Stepper._call, []

    def call_beside_a_draw(stepper, inputs):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as thread:
                draws.append(thread.submit(lambda: torch.rand(4, device="cuda").tolist()).result())
        return call(stepper, inputs)

    monkeypatch.setattr(stepping._Stepper, "_call", call_beside_a_draw)
    assert_generates_alike(*twins("llama", "cuda", num_hidden_layers=1), **prompt(9, "cuda", new=6))
    assert len(draws) == len(recordings) == 1
