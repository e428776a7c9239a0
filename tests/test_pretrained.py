"""A real checkpoint on real, padded sentences."""

import copy
import os

import pytest
import torch
import transformers

import opweld
from opweld.hf import encoder

# A machine with no network can point this at a copy.
MINILM = os.environ.get("OPWELD_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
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
