"""Layers whose activations are 8-bit: ours, torchao's, and those that "opweld.precision" makes."""

import copy
import logging
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.graph_passes import backend
from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.options import Options
from tests.custom_ops.gemm.eight_bit import FORMATS, weight_of
from tests.graph_passes.harness import ALWAYS, Recorder, observe
from tests.models import VOCABULARY, tiny_model

pytestmark = pytest.mark.once

FP8 = {"opweld.precision": "fp8"}
# Rounding to e4m3 errs by 2.7%, and a product has two such operands. One code in many may go the other way.
NOISE, TIPPED = 0.04, 0.02


class InFP8(Recorder):
    def rewrite_options(self, *_):
        return Options.parse(options=ALWAYS | FP8)


def ops_in(recorder):
    modules = [module for graph in recorder.graphs for module in graph.modules()]
    return Counter(name for module in modules for node in module.graph.nodes if (name := opweld_op(node)))


def error_of(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def tokens_for(device):
    return torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0)).to(device)


def assert_rounds_as_eager_does(found, eager, dense):
    """A last bit that differs tips a code, and all that follows in its row is rounded anew. Most rows have none."""
    noise = error_of(eager, dense)
    assert error_of(found, dense) < 1.1 * noise and error_of(found, eager) < 0.7 * noise


def with_every_expert(model):
    """So that no rounding changes a token's choice."""
    for module in model.modules():
        if hasattr(module, "top_k"):
            module.top_k = model.config.num_local_experts
    return model


@pytest.mark.newest
@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_of_llama_has_one_quantiser_of_its_own(format, device):
    model = tiny_model("llama", device=device, dtype=torch.float16, num_hidden_layers=1, intermediate_size=272)
    recorder, tokens = Recorder(), tokens_for(device)
    with torch.no_grad():
        dense = model(tokens).logits
        opweld.quantize(model, format, activations=format)
        found = torch.compile(model, backend=recorder, fullgraph=True)(tokens).logits
        assert_rounds_as_eager_does(found, model(tokens).logits, dense)
    ops, mlp = ops_in(recorder), "scaled_gate_up" if format == "int8" else "scaled_linear_quantize"
    assert [ops[name] for name in ("norm_quantize", "scaled_qkv", "scaled_linear", mlp)] == [2, 1, 2, 1]
    assert ops["quantize_rows"] == 1 + (format == "int8")


@pytest.mark.newest
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8-block128"), ("gpt2", "fp8"), ("gemma2", "int8")])
def test_models_go_through_inductor_with_no_copy_of_a_weight(family, format, device):
    model = with_every_expert(tiny_model(family, device=device, dtype=torch.float16, num_hidden_layers=1))
    compiled, tokens = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True), tokens_for(device)
    with torch.no_grad():
        dense = model(tokens).logits
        opweld.quantize(model, format, activations=format)
        found, codes = torch._inductor.utils.run_and_get_code(compiled, tokens, use_cache=False)
        assert_rounds_as_eager_does(found.logits, model(tokens).logits, dense)
    assert "scaled_linear" in "".join(codes)
    assert not [
        line for code in codes for line in code.splitlines() if "empty_strided" in line and "8" in line.split(".")[-1]
    ]


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_static_scales_are_kept(format, randn):
    gate, up = (weight_of(randn, format, True, 272, 144) for _ in range(2))
    down, x = weight_of(randn, format, True, 144, 272), 3 * randn(70, 144, dtype=torch.float16, grad=False)

    def program(x):
        return opweld.linear(F.silu(opweld.linear(x, gate)) * opweld.linear(x, up), down)

    recorder = Recorder()
    assert error_of(torch.compile(program, backend=recorder, fullgraph=True)(x), program(x)) < TIPPED
    assert ops_in(recorder)["quantize_rows"] == 1 + (format == "int8")


@pytest.mark.parametrize("width", [128, 72])
def test_a_weight_that_holds_gate_and_up_is_cut_only_between_blocks(width, randn):
    weight, x = weight_of(randn, "fp8-block128", False, 2 * width, 272), randn(70, 272, dtype=torch.float16, grad=False)

    def program(x):
        gate, up = opweld.linear(x, weight).chunk(2, -1)
        return F.silu(gate) * up

    recorder = Recorder()
    assert error_of(torch.compile(program, backend=recorder, fullgraph=True)(x), program(x)) < 2e-3
    assert ops_in(recorder)["scaled_gate_up"] == (width == 128)


def test_the_parts_of_a_concatenated_input_are_rounded_where_they_are_made(randn):
    first, second = weight_of(randn, "fp8", False, 256, 128), weight_of(randn, "fp8", False, 128, 384)
    x, attended = (randn(70, 128, dtype=torch.bfloat16, grad=False) for _ in range(2))

    def program(x, attended):
        return x + opweld.linear(torch.cat((attended, F.gelu(opweld.linear(x, first))), -1), second)

    recorder = Recorder()
    assert (
        error_of(torch.compile(program, backend=recorder, fullgraph=True)(x, attended), program(x, attended)) < TIPPED
    )
    assert ops_in(recorder) == {"quantize_rows": 2, "scaled_linear_quantize": 1, "scaled_linear": 2}


def test_an_input_that_is_written_between_two_layers_is_rounded_twice(randn):
    weight, x = weight_of(randn, "fp8", False, 32, 64), randn(70, 64, dtype=torch.float16, grad=False)

    def program(x):
        x = x.clone()
        first = opweld.linear(x, weight)
        x[:, :32] = 0
        return torch.stack((first, opweld.linear(x, weight)))

    recorder = Recorder()
    assert error_of(torch.compile(program, backend=recorder, fullgraph=True)(x), program(x)) < 2e-3
    assert ops_in(recorder)["quantize_rows"] == 2


def test_a_decode_step_keeps_its_activations(device):
    model = opweld.quantize(tiny_model("llama", device=device, dtype=torch.float16), "fp8", activations="fp8")
    recorder = Recorder()
    with torch.no_grad():
        torch.compile(model, backend=recorder)(tokens_for(device)[:, :1])
    assert ops_in(recorder)["quantized_qkv"] == 2 and not recorder.fused["w8a8"]


@pytest.mark.newest
@pytest.mark.parametrize("granularity", ["row", "tensor", pytest.param("block", marks=pytest.mark.gpu)])
def test_torchaos_layers_are_fused(granularity, randn, device, monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda granularity: None)
    by = {"row": ao.PerRow(), "tensor": ao.PerTensor(), "block": [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]}
    layers = torch.nn.Sequential(torch.nn.Linear(256, 384), torch.nn.GELU(), torch.nn.Linear(384, 128))
    dense, x = layers.to(device, torch.bfloat16), randn(70, 256, dtype=torch.bfloat16, grad=False)
    settings = ao.Float8DynamicActivationFloat8WeightConfig(granularity=by[granularity], set_inductor_config=False)
    ao.quantize_(model := copy.deepcopy(dense), settings)

    def as_torchao_rounds(x, layer):
        """Its own product needs a GPU. Its scale is rounded to the dtype of x, but not under Inductor."""
        rounded = type(layer.weight).from_hp(x.float(), granularity=layer.weight.act_quant_kwargs.granularity)
        return F.linear(rounded.dequantize(torch.float32), layer.weight.dequantize(torch.float32), layer.bias.float())

    with torch.no_grad():
        found, codes = torch._inductor.utils.run_and_get_code(torch.compile(model, backend="opweld", options=ALWAYS), x)
        expected = as_torchao_rounds(F.gelu(as_torchao_rounds(x, model[0])).bfloat16(), model[2])
    assert error_of(found, expected) < TIPPED
    assert "".join(codes).count("scaled_linear.default") >= 2 and "_scaled_mm" not in "".join(codes)


def loss_of(model, device):
    tokens = tokens_for(device)
    return lambda: model(tokens, labels=tokens, use_cache=False).loss


def assert_trains_in_fp8(model, device, autocast=False):
    """Returns what was run."""
    recorder, parameters = InFP8(), list(model.train().parameters())
    with torch.autocast(device, torch.bfloat16, autocast):
        (expected,), _, exact = observe(loss_of(model, device), parameters=parameters)
        (loss,), _, found = observe(torch.compile(loss_of(model, device), backend=recorder), parameters=parameters)
    assert error_of(loss, expected) < 0.01
    assert [each.dtype for each in found] == [each.dtype for each in exact]
    assert 0.01 < error_of(*(torch.cat([each.flatten() for each in grads]) for grads in (found, exact))) < 6 * NOISE
    return ops_in(recorder)


# Newer releases of transformers set a context variable in each layer, which Dynamo refuses within a checkpoint.
@pytest.mark.newest
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@pytest.mark.parametrize("way", ["plain", "checkpointing", "autocast", "lora"])
def test_llama_trains_in_fp8(way, device):
    model = tiny_model("llama", device=device, dtype=torch.float32 if way == "autocast" else torch.bfloat16)
    if way == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    ops = assert_trains_in_fp8(model, device, way == "autocast")
    if way == "lora":
        assert (ops["lora_linear"], ops["gated_mlp"]) == (4, 2)
    else:
        assert ops["fp8_linear_forward"] >= 4 if way == "checkpointing" else ops["fp8_linear_forward"] == 8


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_train_in_fp8(family, device):
    model = tiny_model(family, device=device, dtype=torch.bfloat16, experts="grouped_mm", num_hidden_layers=1)
    with_every_expert(model)
    assert assert_trains_in_fp8(model, device)["fp8_moe_forward"] == 1


def test_inference_in_fp8_has_the_fusions_of_a_quantised_model(device):
    model, recorder = tiny_model("llama", device=device, dtype=torch.bfloat16, num_hidden_layers=1), InFP8()
    with torch.no_grad():
        found = torch.compile(model, backend=recorder)(tokens_for(device)).logits
        assert 0.005 < error_of(found, model(tokens_for(device)).logits) < 3 * NOISE
    assert [ops_in(recorder)[name] for name in ("scaled_qkv", "scaled_linear_quantize", "quantize_blocks")] == [1, 1, 7]


def wide_model(family, **sizes):
    sizes |= {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096, "head_dim": 256}
    with torch.device("meta"):
        return tiny_model(family, device="meta", dtype=torch.bfloat16, **sizes)


@pytest.mark.no_device
def test_explain_lists_the_layers_and_why_others_stay():
    model = wide_model("mixtral", num_local_experts=4, experts="grouped_mm")
    report = opweld.explain.on("sm_90", FP8)(
        model, torch.zeros(1, 4096, dtype=torch.int64, device="meta"), use_cache=False
    )
    parts = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.experts")
    assert report.in_fp8 == [f"model.layers.{layer}.{part}" for layer in range(2) for part in parts]
    assert {site.reason for site in report.declined if site.kind == "fp8"} == {
        "it is a router",
        "it is the output layer",
    }
    assert "model.layers.*.mlp.experts" in repr(report)


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("gpu", "tokens", "reason"), [("sm_80", 4096, "no FP8"), ("sm_90", 512, "fewer than 1,024 rows")]
)
def test_fp8_is_declined_where_it_cannot_pay(gpu, tokens, reason):
    report = opweld.explain.on(gpu, FP8)(wide_model("llama"), torch.zeros(1, tokens, dtype=torch.int64, device="meta"))
    assert not report.in_fp8 and any(reason in site.reason for site in report.declined)


def test_a_graph_that_stays_in_16_bits_says_so(randn, caplog):
    backend._say_that_precision_is_idle.cache_clear()
    with caplog.at_level(logging.WARNING, "opweld"):
        torch.compile(F.linear, backend="opweld", options=FP8)(randn(40, 16), randn(16, 16))
    assert "opweld.precision leaves every layer" in caplog.text
    with pytest.raises(Exception, match="must be 'fp8' or None"):
        Options.parse(options={"opweld.precision": "fp4"})
