"""Decode steps of latent attention, which must not expand their cache."""

import math
import re

import peft
import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import opweld
from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, cases, check, launches, replaying
from tests.graph_passes.test_decoding import assert_decodes_alike, decode
from tests.models import tiny_model

KIND = "latent_attention"
BATCH, HEADS, KEYS, LATENT, NOPE, ROPE, VALUE = 2, 3, 21, 20, 12, 4, 10


def operands(device, queries=1, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(BATCH, HEADS, queries, NOPE + ROPE), (BATCH, 1, KEYS, LATENT), (BATCH, 1, KEYS, ROPE)]
    weight = torch.randn(HEADS * (NOPE + VALUE), LATENT) * LATENT**-0.5
    mask = torch.rand(BATCH, 1, queries, KEYS) > 0.3
    mask[0, ..., :5] = mask[1, ..., -4:] = False
    return [*(x.to(device, dtype) for x in (*map(torch.randn, shapes), weight)), mask.to(device)]


def by_head(projected):
    return projected.view(BATCH, projected.shape[-2], HEADS, -1).transpose(1, 2)


def joined(own, rotary):
    return torch.cat((own, rotary.expand(-1, HEADS, -1, -1)), -1)


def one_layer(latents, rotary, weight, **bias):
    own, values = by_head(F.linear(latents, weight, **bias)).split([NOPE, VALUE], -1)
    return joined(own, rotary), values


def filled(latents, rotary, weight):
    both = by_head(F.linear(latents, weight))
    keys = both.new_empty(*both.shape[:-1], NOPE + ROPE)
    keys[..., :NOPE].copy_(both[..., :NOPE])
    keys[..., NOPE:].copy_(rotary.expand(-1, HEADS, -1, -1))
    return keys, both[..., NOPE:]


def two_layers(latents, rotary, weight, others=None):
    rows = latents[:, 0]
    keys, values = F.linear(rows, weight[: HEADS * NOPE]), F.linear(rows if others is None else others, weight[-30:])
    return joined(by_head(keys), rotary), by_head(values)


def values_first(latents, rotary, weight):
    both = by_head(F.linear(latents, weight))
    return joined(both[..., VALUE:], rotary), both[..., :VALUE]


def sdpa(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)


def written_out(q, k, v, mask):
    return (q @ k.mT * 0.3).masked_fill(~mask, -math.inf).softmax(-1) @ v


def capped_and_biased(q, k, v, mask):
    bias = torch.where(mask, 0.0, torch.finfo(q.dtype).min).to(q.dtype)
    return (torch.tanh(q @ k.mT / 5) * 5 + bias).softmax(-1) @ v


def our_op(q, k, v, mask):
    starts, lengths = opweld.visible_range(mask, k.shape[2])
    return opweld.cache_attention(q, k, v, lengths, starts=starts, mask=mask, causal=False, bottom_right=False)[0]


def layer(expand=one_layer, attend=sdpa):
    return lambda q, latents, rotary, weight, mask: attend(q, *expand(latents, rotary, weight), mask)


SPELLINGS = {
    "cat": (layer(), "mla_decode"),
    "filled": (layer(filled), "mla_decode"),
    "two layers": (layer(two_layers), "mla_decode"),
    "values first": (layer(values_first), "mla_decode"),
    "written out": (layer(attend=written_out), "mla_decode"),
    "our op": (layer(attend=our_op), "mla_decode"),
    "no mask": (layer(attend=lambda q, k, v, mask: sdpa(q, k, v, None)), "mla_decode"),
    "one mask for the batch": (layer(attend=lambda q, k, v, mask: sdpa(q, k, v, mask[0, 0])), "mla_decode"),
    "softcap and bias": (layer(attend=capped_and_biased), "cache_attention"),
    "causal": (layer(attend=lambda q, k, v, mask: opweld.cache_attention(q, k, v)[0]), "cache_attention"),
}


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(("program", "op"), **cases(SPELLINGS))
def test_the_latents_are_not_expanded(program, op, queries, device):
    recorder = check(program, *operands(device, queries), fused={KIND: 1}, functionalize=False)
    assert len(recorder.calls(op)) == 1
    assert F.linear not in {node.target for node in recorder.graphs[0].graph.nodes}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_the_kernel_itself(dtype, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    check(layer(filled), *operands(device, 2, dtype), fused={KIND: 1})


def fusing(program, *arguments):
    recorder = Recorder(functionalize=False)
    copies = [argument.clone() for argument in arguments]
    assert_close([torch.compile(program, backend=recorder, fullgraph=True)(*copies)], [program(*arguments)])
    return recorder


def with_bias(latents, rotary, weight):
    return one_layer(latents, rotary, weight, bias=weight[:, 0].clone())


def with_an_activation(latents, rotary, weight):
    both = by_head(F.linear(latents, weight).tanh())
    return joined(both[..., :NOPE], rotary), both[..., NOPE:]


def written_to(latents, rotary, weight):
    keys, values = one_layer(latents, rotary, weight)
    latents.mul_(2)
    return keys, values


def heads_across_keys(latents, rotary, weight):
    both = F.linear(latents, weight).view(BATCH, HEADS, KEYS, -1)
    return joined(both[..., :NOPE], rotary), both[..., NOPE:]


def bounded(q, k, v, mask):
    return opweld.cache_attention(q, k, v, mask.sum((1, 2, 3)), causal=False, bottom_right=False)[0]


NEAR_MISSES = {
    "bias": (layer(with_bias), "has a bias"),
    "activation": (layer(with_an_activation), "not a dense or quantised linear layer"),
    "other latents": (layer(lambda c, r, w: two_layers(c, r, w, c[:, 0].flip(1))), "different latents"),
    "written to": (layer(written_to), "modified midway"),
    "used elsewhere": (layer(attend=lambda q, k, v, mask: sdpa(q, k, v, mask) + k.mean()), "also used elsewhere"),
    "heads across keys": (layer(heads_across_keys), ""),
    "bounds of its own": (layer(attend=bounded), ""),
}


@pytest.mark.parametrize(("program", "reason"), **cases(NEAR_MISSES))
def test_a_near_miss_stays_expanded(program, reason, device):
    recorder = fusing(program, *operands(device))
    assert not recorder.fused[KIND]
    assert reason in "".join(recorder.reasons)


def test_a_gradient_keeps_the_expansion(device):
    q, *others = operands(device)
    check(layer(filled), q.requires_grad_(), *others, fused={"attention": 1}, functionalize=False)


def latent_model(family, device, **overrides):
    return tiny_model(family, device=device, **{"num_hidden_layers": 1} | overrides)


def decodes_on_latents(model, **settings):
    recorder = Recorder(functionalize=False)
    assert_decodes_alike(model, torch.compile(model, backend=recorder, fullgraph=True), prompt=9, **settings)
    assert recorder.fused[KIND] == len(recorder.graphs) and not recorder.fused["attention"], recorder.reasons
    return recorder


@pytest.mark.newest
@pytest.mark.parametrize(
    ("family", "attention", "op"),
    [
        ("deepseek_v3", "sdpa", "mla_decode"),
        ("deepseek_v3", "opweld", "mla_decode"),
        ("deepseek_v2", "eager", "cache_attention"),
    ],
)
@pytest.mark.parametrize("static", [True, False])
def test_models(family, attention, op, static, device):
    """A dynamic cache's second step has a dynamic length."""
    recorder = decodes_on_latents(latent_model(family, device, attention=attention), steps=2, static=static)
    assert len(recorder.calls(op)) == len(recorder.graphs)


def with_lora(model):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["kv_b_proj"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).eval()


WEIGHTS = {
    "lora": with_lora,
    "int8": lambda model: opweld.quantize(model, "int8"),
    "lora on int4": lambda model: with_lora(opweld.quantize(model, "int4-group16")),
}


@pytest.mark.parametrize("change", **cases(WEIGHTS))
def test_other_up_projections(change, device):
    recorder = decodes_on_latents(change(latent_model("deepseek_v3", device)), steps=1)
    assert bool(recorder.calls("dequantize")) == (change is not with_lora)


def test_through_inductor_neither_the_cache_nor_the_weight_is_copied(device):
    model = latent_model("deepseek_v3", device, num_hidden_layers=2, first_k_dense_replace=2, kv_lora_rank=48)
    compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
    actual, (code,) = run_and_get_code(decode, model, compiled, prompt=5, steps=2, capacity=37)
    assert_close(actual, decode(model, model, prompt=5, steps=2, capacity=37))
    assert launches(code).count("mla_decode") == 2
    allocations = [line for line in code[code.rindex("def call(") :].splitlines() if "empty_strided" in line]
    assert not [line for line in allocations if ("37" in line.partition("=")[2] and "bool" not in line)]
    assert not [line for line in allocations if "16, 48)" in line or "48, 16)" in line]


@pytest.mark.gpu
def test_deepseeks_sizes_from_one_cuda_graph(recordings, caplog):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    model = latent_model("deepseek_v3", "cuda", dtype=torch.bfloat16, **sizes, **heads)
    with caplog.at_level("INFO", "opweld"):
        assert_decodes_alike(model, replaying(model), prompt=300, steps=6, capacity=512)
    assert re.search(rf"{KIND} +1 +1 +0", caplog.text)
    assert len(recordings) == 1
