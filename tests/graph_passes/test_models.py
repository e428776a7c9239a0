"""Unmodified transformers models."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations import moe

from opweld.graph_passes import policy
from tests.graph_passes.harness import Recorder, assert_close, assert_same_behaviour, check
from tests.models import padded_batch, tiny_model

DENSE = {"attention": 2, "rope": 2, "norm": 5, "glu": 2}
SPARSE = {"attention": 2, "rope": 2, "norm": 5, "router": 2, "moe": 2}
DEEPSEEK = {"attention": 2, "rope": 4, "norm": 9, "glu": 2, "router": 1, "moe": 1}
HYBRID = {"attention": 1, "rope": 1, "norm": 8, "glu": 2, "conv": 1, "gated_delta": 1}
# Newer releases rotate the query and the key next to each other, where they can share a call.
V4_ROPES = 9 if transformers.__version__.startswith("5.17.") else 7
SITES = {
    "llama": DENSE,
    "qwen3": DENSE | {"norm": 9},
    "gemma2": DENSE | {"norm": 9},
    "gpt_oss": SPARSE,
    "mixtral": SPARSE,
    "qwen3_moe": SPARSE | {"norm": 9},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "deepseek_v4": {"sparse_attention": 2, "rope": V4_ROPES, "norm": 18, "glu": 2, "router": 2, "moe": 2},
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID | {"router": 2, "moe": 2},
    "gpt2": {"attention": 2, "norm": 5},
    "gptj": {"attention": 2, "rope": 4, "norm": 3},
    "gpt_neox": {"attention": 2, "rope": 2, "norm": 5},
    "cohere": DENSE | {"norm": 3},
    "bloom": {"attention": 2, "norm": 6},
    "bert": {"attention": 2, "norm": 6},
}
TABLES = {"gpt2": 2, "bert": 3}
# Sets of linear layers on one input.
SIBLINGS = {"gpt2": 0, "gpt_neox": 0, "bloom": 0, "qwen3_next": 4, "deepseek_v4": 4}
TRAINED = {
    family: {"mlp" if kind == "glu" else kind: count for kind, count in sites.items()}
    | {"embedding": TABLES.get(family, 1), "linear": SIBLINGS.get(family, 2)}
    for family, sites in SITES.items()
}
# In 16 bits a near tie between experts may fall either way. With all four chosen, there is none to break.
ALL_EXPERTS = {"num_experts_per_tok": 4}


class Logits(torch.nn.Module):
    def __init__(self, model, autocast=False):
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, **inputs):
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.autocast):
            return self.model(**inputs, use_cache=False).logits


@pytest.mark.newest
@pytest.mark.parametrize("family", SITES)
def test_families(family, device):
    model = Logits(tiny_model(family, device=device))
    declined = policy.NEEDS_GRADIENT if family == "deepseek_v4" else None
    check(model, **padded_batch(device=device), fused=TRAINED[family], declined=declined, functionalize=False)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "bert", "deepseek_v3"])
def test_written_out_attention(family, device):
    model = Logits(tiny_model(family, attention="eager", device=device))
    check(model, **padded_batch(device=device), fused=TRAINED[family], functionalize=False)


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_in_bfloat16_with_nothing_copied_between_ops(family, experts, device):
    model = Logits(tiny_model(family, experts=experts, dtype=torch.bfloat16, device=device, **ALL_EXPERTS))
    recorder = check(model, **padded_batch(device=device), fused=TRAINED[family], functionalize=False)
    assert len(recorder.calls("summarize_mask")) == (2 if family == "gpt_oss" else 1)
    for experts_call, route in zip(recorder.calls("fused_moe"), recorder.calls("moe_route"), strict=True):
        assert [operand.args[0] for operand in experts_call.args[3:5]] == [route, route]
    for attention, rope in zip(recorder.calls("flash_attention"), recorder.calls("rope"), strict=True):
        assert [operand.args[0] for operand in attention.args[:2]] == [rope, rope]
        (output,) = attention.users
        assert [user.target for user in output.users] in (["transpose"], ["reshape"])


@pytest.mark.newest
def test_experts_that_ask_for_the_gpus_capability(device, monkeypatch):
    """On a GPU, transformers does so between the sort and `grouped_mm`, and the query stays in the graph."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=9, minor=0))
    monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda x, *_: torch.cuda.get_device_capability(x.device) >= (8, 0))
    model = Logits(tiny_model("qwen3_moe", dtype=torch.bfloat16, device=device, **ALL_EXPERTS))
    check(model, **padded_batch(device=device), fused=TRAINED["qwen3_moe"], functionalize=False)


@pytest.mark.newest
@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("bert", "eager")])
def test_autocast(family, attention, device):
    model = Logits(tiny_model(family, attention=attention, device=device), autocast=True)
    check(model, **padded_batch(device=device), fused=TRAINED[family], precision=torch.bfloat16)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_one_graph_serves_all_shapes(family, device):
    model, recorder = Logits(tiny_model(family, device=device, num_hidden_layers=1)), Recorder()
    compiled = torch.compile(model, backend=recorder, dynamic=True, fullgraph=True)
    with torch.no_grad():
        for batch, length in [(2, 19), (3, 140), (5, 33)]:
            assert_same_behaviour(compiled, model, kwargs=padded_batch(batch, length, device))
    assert len(recorder.graphs) == 1
    assert recorder.fused.keys() == {*SITES[family], "linear"}


# Newer releases of transformers set a context variable in each layer, which Dynamo refuses under any backend.
@pytest.mark.newest
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_gradient_checkpointing(device):
    model = tiny_model("qwen3_moe", device=device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    recorder = check(Logits(model), **padded_batch(device=device), fused=TRAINED["qwen3_moe"])
    assert recorder.calls("fused_moe")[0].graph is not recorder.graphs[0].graph


@pytest.mark.newest
def test_returned_attention_weights_keep_attention_unfused(device):
    model = tiny_model("llama", attention="eager", device=device)
    recorder, inputs = Recorder(functionalize=False), padded_batch(device=device) | {"output_attentions": True}
    with torch.no_grad():
        actual = torch.compile(model, backend=recorder)(**inputs).attentions
        assert_close(actual, model(**inputs).attentions)
    assert recorder.reasons == ["the result of its `softmax` is also used elsewhere"] * 2
