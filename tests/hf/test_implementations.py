"""`attn_implementation` and `experts_implementation`, against transformers' eager ones."""

import subprocess
import sys

import pytest
import torch
import transformers

import opweld  # noqa: F401  (registers the implementations)
from tests.graph_passes.harness import assert_close, observe, ops_run
from tests.models import padded_batch, tiny_model


def twins(family, device, **implementations):
    eager = tiny_model(family, device=device, **dict.fromkeys(implementations, "eager"))
    return tiny_model(family, device=device, **implementations), eager


def logits_and_gradients(model, batch, run=None):
    def at_real_tokens(**inputs):
        return (model if run is None else run)(**inputs).logits * inputs["attention_mask"][..., None]

    outputs, _, gradients = observe(at_real_tokens, (), batch, list(model.parameters()))
    return outputs, gradients


def assert_trains_alike(ours, eager, batch, run=None):
    for actual, expected in zip(
        logits_and_gradients(ours, batch, run), logits_and_gradients(eager, batch), strict=True
    ):
        assert_close(actual, expected)


def padded(side, device, length=19):
    batch = padded_batch(length=length, device=device)
    mask = batch["attention_mask"]
    return batch | {"attention_mask": {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[side]}


@pytest.mark.parametrize("side", ["right", "left", "none"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "deepseek_v4", "gpt2", "bert"])
def test_attention(family, side, device):
    ours, eager = twins(family, device, attention="opweld")
    assert_trains_alike(ours, eager, padded(side, device))
    assert "flash_attention" in ops_run(ours, **padded(side, device))


def test_a_model_with_attention_of_its_own_keeps_its_mask(device):
    assert_trains_alike(*twins("bloom", device, attention="opweld"), padded("none", device))


@torch.no_grad()
def test_a_position_bias_and_cross_attention(device):
    def model(attention):
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=128, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
        return transformers.AutoModel.from_config(config, attn_implementation=attention).to(device).eval()

    batch = padded("right", device) | {"decoder_input_ids": padded_batch(length=5, device=device)["input_ids"]}
    assert_close([model("opweld")(**batch)[0]], [model("eager")(**batch)[0]])
    assert {"flash_attention", "cache_attention"} <= ops_run(model("opweld"), **batch)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "side"), [("llama", "none"), ("gemma2", "left"), ("gpt_oss", "left")])
def test_generation(family, side, cache, device):
    ours, eager = twins(family, device, attention="opweld")
    settings = padded(side, device, length=6) | {"cache_implementation": cache, "disable_compile": True}
    settings |= {"min_new_tokens": 5, "max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    assert_close(ours.generate(**settings).logits, eager.generate(**settings).logits)
    assert "cache_attention" in ops_run(ours.generate, **settings)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v4"])
def test_experts(family, device):
    ours, eager = twins(family, device, experts="opweld")
    assert_trains_alike(ours, eager, padded("right", device))
    assert "fused_moe_forward" in ops_run(ours, **padded("right", device))


def test_experts_with_another_activation(device):
    ours, eager = (
        tiny_model("mixtral", experts=name, hidden_act="relu2", device=device) for name in ("opweld", "eager")
    )
    assert_trains_alike(ours, eager, padded("right", device))
    assert "group_gemm" in ops_run(ours, **padded("right", device))


def test_experts_follow_a_changed_limit(device):
    ours, eager = twins("gpt_oss", device, experts="opweld")
    ours(**padded("right", device))
    for model in (ours, eager):
        model.model.layers[0].mlp.experts.limit = 0.25
    assert_trains_alike(ours, eager, padded("right", device))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_both_compile_to_one_graph(family, device):
    ours, eager = twins(family, device, attention="opweld", experts="opweld")
    compiled = torch.compile(ours, backend="eager", fullgraph=True, dynamic=family == "gpt_oss")
    assert_trains_alike(ours, eager, padded("left", device), compiled)
    assert "fused_moe_forward" in ops_run(compiled, **padded("left", device))


def test_what_attention_lacks_is_refused(device):
    model = tiny_model("llama", attention="opweld", device=device)
    with pytest.raises(ValueError, match="output_attentions"):
        model(**padded_batch(device=device), output_attentions=True)
    with pytest.raises(ValueError, match="sparse by blocks"):
        model(**padded_batch(device=device), block_indices=torch.zeros(1))


def test_dropout_is_applied_in_training(device):
    """At a rate of 1 there is nothing left to chance."""
    rate = {"attention_dropout": 1.0, "device": device}
    ours, eager = (tiny_model("llama", attention=name, **rate) for name in ("opweld", "eager"))
    batch = padded_batch(device=device)
    torch.testing.assert_close(ours.train()(**batch).logits, eager.train()(**batch).logits)


def test_importing_opweld_first_registers_them():
    program = """
import inspect, sys, opweld
assert "transformers" not in sys.modules
from transformers import modeling_utils
from transformers.integrations import moe
assert "opweld" in modeling_utils.ALL_ATTENTION_FUNCTIONS and "opweld" in moe.ALL_EXPERTS_FUNCTIONS
assert "class PreTrainedModel" in modeling_utils.__loader__.get_source(modeling_utils.__name__)
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig
assert opweld.hf.delta_nets.is_used_by(Qwen3NextConfig())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
