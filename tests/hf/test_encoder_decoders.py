"""`generate()` of encoder-decoders, against transformers' own."""

import copy
import io

import pytest
import torch
import transformers

import opweld
from opweld.benchmarks.accuracy import tiny_architectures
from opweld.hf.generation import call, stopping
from tests.graph_passes.harness import ALWAYS, assert_close, ops_run
from tests.hf.support import DETAILS, assert_generates_alike, notices

SPEECH = ("whisper", "moonshine")
FRAMES, MELS = 40, 16
# In Whisper's order: the end, the start, the languages, the tasks, and then the timestamps.
WHISPER_TOKENS = {
    "eos_token_id": 100,
    "pad_token_id": 100,
    "decoder_start_token_id": 101,
    "lang_to_id": {"<|en|>": 102, "<|de|>": 103},
    "task_to_id": {"translate": 104, "transcribe": 105},
    "prev_sot_token_id": 106,
    "no_timestamps_token_id": 108,
    "is_multilingual": True,
    "suppress_tokens": [3, 101, 102, 103, 104, 105, 106, 107],
    "begin_suppress_tokens": [100],
    "max_length": 12,
}


def tiny(family, device, attention="sdpa", **overrides):
    attention = "eager" if family == "t5gemma" else attention  # Newer releases offer it no other.
    config = tiny_architectures.tiny_model(family, attention).config
    config.update({"decoder_start_token_id": 1, **overrides})
    auto = transformers.AutoModelForSpeechSeq2Seq if family in SPEECH else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    if family == "whisper":
        model.generation_config = transformers.GenerationConfig(**WHISPER_TOKENS)
    return model.eval().to(device)


def twins(family, device, options=None, **overrides):
    plain = tiny(family, device, **overrides)
    return opweld.accelerate(copy.deepcopy(plain), options=options), plain


def source(family, device, batch=2, length=9, new=5):
    """Texts are padded on the right, each by one token more."""
    settings = {"min_new_tokens": new, "max_new_tokens": new}
    if family == "whisper":
        features = torch.randn(batch, MELS, FRAMES, device=device)
        return {"input_features": features, "force_unique_generate_call": True, **settings}
    if family == "moonshine":
        return {"input_values": torch.randn(batch, 300 * length, device=device), **settings}
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    inputs = {"input_ids": torch.randint(3, 100, mask.shape) * mask, "attention_mask": mask.long()}
    return {name: tensor.to(device) for name, tensor in inputs.items()} | settings


def tensors_of(cache):
    parts = (cache.self_attention_cache, cache.cross_attention_cache)
    return [x for part in parts for layer in part.layers if layer.is_initialized for x in (layer.keys, layer.values)]


@pytest.mark.parametrize("family", ["whisper", "t5", "bart"])
def test_steps_are_fused_and_replayed_and_other_sizes_compile_nothing(
    family, device, recorder, replays, monkeypatch, caplog
):
    guarded, run = [], call.run_decode
    monkeypatch.setattr(call, "run_decode", lambda *arguments: guarded.append(1) or run(*arguments))
    ours, plain = twins(family, device)
    assert_generates_alike(ours, plain, **source(family, device, new=8))
    assert len(recorder.graphs) == 3, "the encoder, the first step and the others"
    step = [node.target for node in recorder.graphs[-1].graph.nodes]
    assert step.count(torch.ops.opweld.cache_attention.default) == 4
    assert step.count(torch.ops.opweld.kv_cache_append.default) == 2
    assert (len(replays), len(guarded)) == (1, 3)

    with torch.compiler.set_stance("fail_on_recompile"):
        assert_generates_alike(ours, plain, **source(family, device, length=5))
        assert len(replays) == 1, "another source is read from the same memory"
        assert_generates_alike(ours, plain, **source(family, device, length=70))
        assert_generates_alike(ours, plain, **source(family, device, batch=3, length=64))
    assert notices(caplog) == []


FAMILIES = ["t5", "bart", "whisper", "marian", "pegasus", "t5gemma", "moonshine"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 20, "num_return_sequences": 2}], ids=str
)
@pytest.mark.newest
def test_searches_give_transformers_results_and_cache(family, settings, device, steps, caplog):
    if family == "whisper" and settings.get("do_sample"):
        settings = settings | {"temperature": 0.7}
    models, results = twins(family, device), []
    for length in (12, 7):
        inputs = source(family, device, length=length)
        for model in models:
            torch.manual_seed(0)
            results.append(model.generate(**inputs, **settings, **DETAILS))
    for actual, expected in (results[:2], results[2:]):
        assert_close([actual.sequences, *actual.logits], [expected.sequences, *expected.logits])
        assert_close(*(tensors_of(result[call.CACHE_ARGUMENT]) for result in (actual, expected)))
    assert len(steps) == 10 and notices(caplog) == []


def test_a_padded_target_and_a_shallow_decoder(device, recorder):
    ours, plain = twins("t5", device, attention="eager", num_decoder_layers=1)
    target = torch.tensor([[1, 5, 6, 7], [1, 0, 8, 9]], device=device)
    inputs = {"decoder_input_ids": target, "decoder_attention_mask": (target != 0).long()}
    assert_generates_alike(ours, plain, **source("t5", device), **inputs)
    assert len(recorder.graphs) == 3


def test_a_source_may_come_encoded_or_embedded_and_without_a_mask(device, steps):
    ours, plain = twins("bart", device)
    inputs = source("bart", device, batch=1)
    tokens, _ = inputs.pop("input_ids"), inputs.pop("attention_mask")
    with torch.no_grad():
        assert_generates_alike(ours, plain, encoder_outputs=plain.get_encoder()(tokens), **inputs)
        assert_generates_alike(ours, plain, inputs_embeds=plain.get_input_embeddings()(tokens), **inputs)
    with torch.inference_mode():
        assert_generates_alike(ours, plain, input_ids=tokens.repeat(2, 10), **inputs)
    assert_generates_alike(ours, plain, input_ids=tokens.repeat(2, 1), cache_implementation="static", **inputs)
    assert len(steps) == 20


@pytest.mark.parametrize("stops_late", [False, True])
@pytest.mark.newest
def test_whisper_transcribes_long_audio_with_its_fallbacks(stops_late, device, steps, monkeypatch, caplog):
    if stops_late:
        monkeypatch.setattr(stopping, "DEVICES", (device,))
        monkeypatch.setattr("opweld.hf.generation.sampling.DEVICES", (device,))
    mask = torch.arange(4 * FRAMES, device=device) < torch.tensor([[4 * FRAMES], [FRAMES + 9]], device=device)
    settings = {"attention_mask": mask.long(), "return_timestamps": True, "condition_on_prev_tokens": True}
    if not stops_late:  # With these, Whisper asks for the scores and the cache.
        settings |= {"temperature": (0.0, 0.4), "logprob_threshold": -1.0, "no_speech_threshold": 0.9}
    features, results = torch.randn(2, MELS, 4 * FRAMES, device=device), []
    for model in twins("whisper", device):
        torch.manual_seed(0)
        results.append(model.generate(features, **settings))
    assert results[0].equal(results[1])
    assert sum(length > 1 for length in steps) >= 3 and max(steps) > 3, "later windows are prompted with earlier text"
    assert notices(caplog) == []


@pytest.mark.parametrize("family", ["bart", "whisper"])
@pytest.mark.newest
def test_a_step_too_many_is_never_seen(family, device, steps, monkeypatch):
    monkeypatch.setattr(stopping, "DEVICES", (device,))
    ours, plain = twins(family, device)
    inputs = source(family, device, batch=1, new=8) | {"min_new_tokens": None}
    inputs["eos_token_id"] = int(plain.generate(**inputs)[0, -7])
    expected = plain.generate(**inputs, **DETAILS)
    assert ours.generate(**inputs).equal(expected.sequences)
    assert len(steps) == len(expected.logits) + 1


def test_bart_in_float16_is_compiled_in_pieces_for_all_lengths(device, recorder):
    """Its encoder asks on the host whether a value has overflowed."""
    ours, plain = (model.half() for model in twins("bart", device, decoder_layers=1))
    counts = []
    for length in (9, 13, 17):
        inputs = source("bart", device, length=length, new=2)
        assert_close(*(model.generate(**inputs, **DETAILS).logits for model in (ours, plain)), torch.float16)
        counts.append(len(recorder.graphs))
    assert 3 < counts[1] == counts[2], counts


@pytest.mark.newest
def test_whisper_detects_the_language_with_the_encoders_one_graph(device, recorder):
    ours, plain = twins("whisper", device, encoder_layers=1, decoder_layers=1)
    inputs, calls = source("whisper", device), []
    ours.get_encoder().register_forward_hook(lambda *_: calls.append(len(recorder.graphs)))
    assert ours.generate(**inputs).equal(plain.generate(**inputs))
    assert calls == [1, 1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states=True"),
        ({"use_cache": False}, "use_cache=False"),
        ({"disable_compile": True}, "disable_compile=True"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
    ],
)
def test_other_calls_run_as_transformers_runs_them(settings, reason, device, steps, caplog):
    assert_generates_alike(*twins("bart", device), **source("bart", device, batch=1), **settings)
    assert not steps and [reason in notice for notice in notices(caplog)] == [True]


def test_a_returned_cache_can_be_continued(device, steps, caplog):
    inputs, logits = source("t5", device), []
    for model in twins("t5", device):
        first = model.generate(**inputs, **DETAILS)
        model.generate(**source("t5", device))
        target = {"decoder_input_ids": first.sequences, "decoder_attention_mask": torch.ones_like(first.sequences)}
        cache = {call.CACHE_ARGUMENT: first[call.CACHE_ARGUMENT]}
        logits.append(model.generate(**inputs, **target, **cache, **DETAILS).logits)
    assert_close(*logits)
    assert ["brings a cache" in notice for notice in notices(caplog)] == [True]


@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig", "PrefixTuningConfig"])
def test_peft(method, device, steps, caplog):
    peft = pytest.importorskip("peft")
    settings = {"init_lora_weights": False} if method == "LoraConfig" else {"num_virtual_tokens": 3}
    if method == "LoraConfig":
        settings["target_modules"] = ["q", "k", "v"]
    plain = peft.get_peft_model(tiny("t5", device), getattr(peft, method)(task_type="SEQ_2_SEQ_LM", **settings)).eval()
    assert_generates_alike(opweld.accelerate(copy.deepcopy(plain)), plain, **source("t5", device))
    assert (len(steps), len(notices(caplog))) == ((0, 1) if method == "PrefixTuningConfig" else (5, 0))


def test_training_is_eagers_and_generation_sees_its_results(device, recorder, caplog):
    models = twins("bart", device, encoder_layers=1, decoder_layers=1)
    inputs = source("bart", device)
    for model in models:
        model.enable_input_require_grads()
    before, _ = assert_generates_alike(*models, **inputs)
    for model in models:
        torch.manual_seed(0)
        model.train()(inputs["input_ids"], inputs["attention_mask"], labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD(model.eval().parameters(), lr=0.1).step()
    after, _ = assert_generates_alike(*models, **inputs)
    assert not after.logits[1].equal(before.logits[1]) and len(recorder.graphs) == 3
    assert ["trains uncompiled" in notice for notice in notices(caplog)] == [True]


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_copies_stand_alone_and_restore_leaves_nothing(family, device, steps):
    ours, plain = twins(family, device)
    inputs = source(family, device)
    with pytest.raises(ZeroDivisionError):
        ours.generate(**inputs, logits_processor=[lambda tokens, scores: 1 / 0])
    ours.generate(**inputs)
    torch.save(ours, saved := io.BytesIO())
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    opweld.restore(ours)
    steps.clear()
    for model in (ours, *copies):
        assert_generates_alike(model, plain, **inputs)
    assert len(steps) == 10
    assert [set(vars(each)) for each in ours.modules()] == [set(vars(each)) for each in plain.modules()]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("t5", {"cache": "fp8"}, 'is an encoder-decoder, so its cache must be "16-bit"'),
        ("t5", {"loss_only": True}, "loss_only=True is for decoders"),
        ("m2m_100", {}, "does not support a static cache for M2M100"),
    ],
)
def test_a_refused_model_is_left_as_it_was(family, settings, message):
    model = tiny(family, "cpu")
    model._can_compile_fullgraph &= family != "m2m_100"  # That changes from release to release.
    before = vars(model).copy()
    with pytest.raises(ValueError, match=message):
        opweld.accelerate(model, **settings)
    assert vars(model) == before


@pytest.mark.parametrize("family", ["whisper", "t5", "bart"])
@pytest.mark.slow
def test_through_inductor(family, device, gpu_kernels):
    sizes = {"num_layers": 1, "num_decoder_layers": 1} if family == "t5" else {"encoder_layers": 1, "decoder_layers": 1}
    ours, plain = twins(family, device, ALWAYS, **sizes)
    assert_generates_alike(ours, plain, **source(family, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_generates_alike(ours, plain, **source(family, device, batch=3, length=70))
    if device == "cpu":  # A CUDA graph's replay dispatches nothing.
        assert {"flash_attention", "cache_attention"} <= ops_run(ours.generate, **source(family, device))
