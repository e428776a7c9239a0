"""A real checkpoint on real, padded sentences."""

import os

import pytest
import torch
import transformers

import opweld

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
