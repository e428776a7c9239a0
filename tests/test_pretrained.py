"""Real checkpoints on real, padded sentences, and on speech."""

import copy
import os
import wave
from pathlib import Path

import pytest
import torch
import transformers

import opweld
from opweld.hf import encoder
from tests.graph_passes.harness import Recorder
from tests.hf.support import notices

# A machine with no network can point this at a copy.
MINILM = os.environ.get("OPWELD_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
T5 = os.environ.get("OPWELD_TEST_T5", "google-t5/t5-small")
WHISPER = os.environ.get("OPWELD_TEST_WHISPER", "openai/whisper-tiny")
SENTENCES = [
    "The cat slept on the warm windowsill all afternoon, and did not stir when the postman rang twice.",
    "A kitten is napping in the sun.",
    "Interest rates rose again.",
    "Yes.",
]


def embed(model, batch):
    """The model's own recipe: the mean over real tokens, at unit length."""
    states = model(**batch).last_hidden_state.float()
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_minilm_gives_eagers_embeddings(attention, device, monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    dtype, tolerance = (torch.float16, 2e-3) if torch.device(device).type == "cuda" else (torch.float32, 1e-5)
    model = transformers.AutoModel.from_pretrained(MINILM, dtype=dtype, attn_implementation=attention).to(device)
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt").to(device)
    assert not batch["attention_mask"].all()

    fused = opweld.explain(model, **batch).fused
    layers = model.config.num_hidden_layers
    assert (fused["attention"], fused["norm"]) == (layers, 2 * layers + 1)

    embeddings = embed(torch.compile(model, backend="opweld", fullgraph=True), batch)
    torch.testing.assert_close(embeddings, embed(model, batch), rtol=0, atol=tolerance)
    assert (embeddings[1:] @ embeddings[0]).argmax() == 0, "the two cats should be the closest"


@pytest.fixture
def packed(monkeypatch):
    """How many real tokens each batch that was packed has had."""
    counts, packing = [], encoder.Packing

    def note(*masks):
        made = packing(*masks)
        counts.append(made.count)
        return made

    torch.compiler.reset()
    monkeypatch.setattr(encoder, "Packing", note)
    return counts


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), pytest.param(torch.float16, 2e-3, marks=pytest.mark.gpu)]
)
def test_accelerated_minilm_encodes_as_eager_does_padded_and_not(dtype, tolerance, device, packed, caplog):
    library = pytest.importorskip("sentence_transformers")
    plain = library.SentenceTransformer(MINILM, device=device).to(dtype)
    ours = opweld.accelerate(copy.deepcopy(plain))
    expected = plain.encode(SENTENCES, convert_to_tensor=True)
    padded = ours.encode(SENTENCES, convert_to_tensor=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        alone = ours.encode(SENTENCES, batch_size=1, convert_to_tensor=True)
    for embeddings in (padded, alone):
        torch.testing.assert_close(embeddings, expected, rtol=0, atol=tolerance)
    assert (padded[1:] @ padded[0]).argmax() == 0, "the two cats should be the closest"

    lengths = [len(tokens) for tokens in plain.tokenizer(SENTENCES)["input_ids"]]
    assert packed == [sum(lengths), *sorted(lengths, reverse=True)]
    assert [record.message for record in caplog.records if record.name == "opweld"] == []


def test_colberts_masked_queries_are_refused():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(MINILM, device="cpu")
    if not hasattr(type(model[0]), "query_expansion"):
        pytest.skip("this release of sentence-transformers does not expand queries")
    model[0].query_expansion = {"strategy": "fixed", "length": 32}
    with pytest.raises(ValueError, match="has query expansion, which may read the padded positions"):
        opweld.accelerate(model)


@pytest.fixture
def with_twin(device, monkeypatch, caplog):
    """Loads a model and an accelerated copy. Without a GPU no code is generated, which would take minutes."""
    torch.compiler.reset()
    monkeypatch.setenv("OPWELD_POLICY", "always")
    if device == "cpu":
        monkeypatch.setattr("opweld.hf.steps.backend", Recorder(functionalize=False))

    def load(auto_class, name):
        plain = auto_class.from_pretrained(name, dtype=torch.float32).to(device)
        return opweld.accelerate(copy.deepcopy(plain)), plain

    return load


def test_t5_translates_as_transformers_does(with_twin, device, caplog):
    ours, plain = with_twin(transformers.AutoModelForSeq2SeqLM, T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    prompts = [f"translate English to German: {text}" for text in ("The house is wonderful.", *SENTENCES[1:3])]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    for beams in (1, 2):
        actual, expected = (model.generate(**batch, max_new_tokens=16, num_beams=beams) for model in (ours, plain))
        assert actual.equal(expected)
        assert tokenizer.decode(actual[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    assert ours._opweld_generation.spare and notices(caplog) == []


def speech():
    """Three seconds of a synthetic voice, at 16 kHz."""
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        return torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16).numpy() / 2**15


def test_whisper_transcribes_as_transformers_does(with_twin, device, caplog):
    ours, plain = with_twin(transformers.AutoModelForSpeechSeq2Seq, WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    features = processor(speech(), sampling_rate=16000, return_tensors="pt").input_features.to(device)
    actual, expected = (model.generate(features, return_timestamps=True) for model in (ours, plain))
    assert actual.equal(expected)
    assert "slept on the warm window" in processor.decode(actual[0], skip_special_tokens=True)
    assert ours._opweld_generation.spare and notices(caplog) == []


@pytest.mark.slow
def test_whispers_pipeline_takes_long_audio(with_twin, device, caplog):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor, "device": device}
    audio = torch.nn.functional.pad(torch.from_numpy(speech()).float(), (0, 14 * 16000)).repeat(2).numpy()
    actual, expected = (
        transformers.pipeline("automatic-speech-recognition", model, **parts)(audio, return_timestamps=True)
        for model in with_twin(transformers.AutoModelForSpeechSeq2Seq, WHISPER)
    )
    assert actual == expected and "warm window" in actual["text"]
    assert notices(caplog) == []
