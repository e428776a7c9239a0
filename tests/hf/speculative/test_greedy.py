from unittest import mock

import pytest
import torch

import opweld
from opweld.hf.speculative import rounds
from tests.graph_passes.harness import assert_close
from tests.hf.speculative.pairs import assert_decodes_alike, pair, prompts
from tests.models import tiny_model

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize(
    ("family", "kind", "drafts"),
    [
        ("llama", "model", 5),
        ("gemma2", "model", 3),
        ("gpt2", "model", 1),
        ("qwen3", "head", 2),
        ("qwen3_5_text", "model", 3),
        ("qwen3_5_text", "head", 4),
        ("qwen3_5_moe_text", "model", 1),
        ("qwen3_next", "head", 1),
    ],
)
def test_the_tokens_are_plain_decodings(family, kind, drafts, device):
    model, drafter = pair(family, kind, device)
    speculator = opweld.speculate(model, drafter, drafts)
    results = [assert_decodes_alike(speculator, model, **prompts(length, device, new=12)) for length in (19, 1)]
    assert 0 < sum(result.accepted for result in results) < sum(result.drafted for result in results)


def uncached_draft_logits(model, drafter, tokens, drafts):
    """`tokens` end with the pending one."""
    if not isinstance(drafter, opweld.MTPHead):
        return drafter(torch.cat((tokens, drafts[:, :-1]), 1)).logits[:, -drafts.shape[1] :]
    hidden, following = model.model(tokens[:, :-1]).last_hidden_state, tokens[:, 1:]
    for draft in drafts.split(1, 1):
        embeddings = drafter.pre_fc_norm_embedding(model.model.embed_tokens(following))
        joined = drafter.fc(torch.cat((embeddings, drafter.pre_fc_norm_hidden(hidden)), 2))
        own = drafter.body(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
        hidden, following = torch.cat((hidden, own), 1), torch.cat((following, draft), 1)
    return model.lm_head(hidden[:, -drafts.shape[1] :])


@pytest.mark.parametrize("kind", ["model", "head"])
def test_the_drafter_is_rolled_back_too(kind, device):
    """A drafter with a wrong cache would change no token, and only be accepted less often."""
    model, drafter = pair("qwen3_5_text", kind, device)
    seen = []

    def verify(target, chooser, tokens, draft_logits, original=rounds.verify):
        seen.append((int(target.progress.length), tokens[:, 1:], draft_logits))
        return original(target, chooser, tokens, draft_logits)

    with mock.patch.object(rounds, "verify", verify):
        sequences = opweld.speculate(model, drafter, 2).generate(**prompts(8, device, batch=1, new=24)).sequences
    lengths = torch.tensor([length for length, *_ in seen])
    assert lengths.diff().unique().tolist() == [1, 2, 3]
    for length, drafts, draft_logits in seen:
        if length + 2 < sequences.shape[1]:
            assert_close([draft_logits], [uncached_draft_logits(model, drafter, sequences[:, 2 : length + 1], drafts)])


def test_every_length_and_every_end_stops_exactly(device):
    model, _ = pair("llama", "model", device, num_hidden_layers=1)
    speculator, call = opweld.speculate(model, model), prompts(8, device)
    for new in range(1, 7):
        result = assert_decodes_alike(speculator, model, **call | {"max_new_tokens": new})
        whole_rounds = (new - 1) // 4
        assert (result.drafted, result.accepted) == (2 * 3 * ((new + 2) // 4), 2 * (new - 1 - whole_rounds))
    first, second = model.generate(**call)[:, 8:].tolist()
    for place in range(5):
        streamer, ends = mock.Mock(), {"eos_token_id": [first[place], second[6]]}
        sequences = speculator.generate(**call, **ends, streamer=streamer).sequences
        assert sequences.tolist() == model.generate(**call, **ends).tolist()
        assert sequences.shape[1] <= 8 + 7
        streamed = [put.args[0].view(2, -1) for put in streamer.put.mock_calls]
        assert torch.cat(streamed, 1).tolist() == sequences.tolist()
        streamer.end.assert_called_once()


def test_drafts_stay_within_a_table_of_positions_and_the_cache(device, monkeypatch):
    monkeypatch.setattr("opweld.hf.cache._LEAST_CAPACITY", 1)
    model, _ = pair("gpt2", "model", device, n_positions=16, n_layer=1)
    speculator = opweld.speculate(model, model, drafts=5)
    for length, new in ((2, 2), (8, 8), (14, 2)):
        assert_decodes_alike(speculator, model, **prompts(length, device, new=new))
    with pytest.raises(ValueError, match="the model has 16 positions, and 17 tokens need more"):
        speculator.generate(**prompts(14, device, new=3))


def test_a_quantized_cache_gives_the_tokens_of_accelerate(device):
    model, drafter = pair("qwen3_next", "model", device, head_dim=64)
    speculator = opweld.speculate(opweld.accelerate(model, "int8-group64"), drafter, cache="int8-group64")
    with torch.inference_mode():
        assert assert_decodes_alike(speculator, model, **prompts(9, device, new=8)).accepted
    assert speculator._kept[1].target.cache.layers[1].keys.dtype == torch.int8


def test_an_attention_model_drafts_for_a_hybrid_with_eager_attention(device):
    model, drafter = tiny_model("qwen3_5_text", attention="eager", device=device), tiny_model("llama", device=device)
    assert_decodes_alike(opweld.speculate(model, drafter, 2), model, **prompts(9, device, new=4))
