"""Mixtures of experts, and transformers' own FP8, whose quantiser runs in the tests."""

import types

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import opweld
from tests.checkpoints.support import (
    E8M0,
    TOKENS,
    WRITTEN,
    assert_same_logits,
    dense_tensors,
    edit_tensors,
    logits,
    packed_layers,
    small_model,
    write_checkpoint,
)
from tests.graph_passes.harness import ops_run
from tests.models import CONFIGS

pytestmark = pytest.mark.newest

EXPERTS = "model.layers.0.mlp.experts"
BLOCK = (16, 16)


def fp8_checkpoint(dense, folder, tensors, scale_format="float", chosen=("proj", ".w1", ".w2", ".w3")):
    """Returns the folder, and a dense model with the values that transformers decodes."""
    settings = transformers.FineGrainedFP8Config(weight_block_size=BLOCK, scale_fmt=scale_format)
    owner, stored, rounded = types.SimpleNamespace(quantization_config=settings), dict(tensors), dict(tensors)
    for key in [key for key in tensors if key.removesuffix(".weight").endswith(chosen)]:
        parts = Fp8Quantize(owner).convert({key: tensors[key]})
        stored |= parts
        rounded[key] = Fp8Dequantize(owner)._dequantize_one(*parts.values(), output_dtype=torch.float32)
    expected = type(dense).from_pretrained(None, config=dense.config, state_dict=rounded)
    return write_checkpoint(folder / "fp8", dense.config, settings.to_dict(), stored), expected


@pytest.mark.parametrize(
    ("family", "scale_format", "layers"), [("llama", "ue8m0", 7), ("mixtral", "float", 6), ("qwen3_moe", "ue8m0", 6)]
)
def test_fp8_blocks(family, scale_format, layers, tmp_path, device):
    dense = small_model(family)
    folder, expected = fp8_checkpoint(dense, tmp_path, dense_tensors(dense, tmp_path), scale_format)
    model = opweld.load_quantized(folder, device)
    scales = "e8m0" if scale_format == "ue8m0" else "float32"
    assert [layer.layout for layer in packed_layers(model).values()] == [f"v1:fp8:group16:{scales}"] * layers
    assert_same_logits(model, expected)


@pytest.mark.parametrize("chosen", [("gate_up_proj", "down_proj"), ("gate_up_proj",)])
def test_fp8_experts_that_are_stored_stacked_or_partly_dense(chosen, tmp_path, device):
    dense = small_model("qwen3_moe")
    folder, expected = fp8_checkpoint(dense, tmp_path, dense.state_dict(), chosen=chosen)
    model = opweld.load_quantized(folder, device)
    assert len(packed_layers(model)) == len(chosen)
    assert_same_logits(model, expected)


def test_deepseek_v4_has_fp4_experts_in_an_fp8_checkpoint(tmp_path, device):
    dense = small_model("deepseek_v4", mlp_layer_types=["moe"])
    tensors = dense_tensors(dense, tmp_path)
    rounded = dict(tensors)
    for key in [key for key in tensors if ".experts." in key]:
        outputs, inputs = tensors[key].shape
        tensors[key] = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
        scales = torch.randint(119, 123, (outputs, inputs // 32), dtype=torch.uint8).view(E8M0)
        tensors[key.replace(".weight", ".scale")] = scales
        rounded[key] = Fp8Dequantize(None)._dequantize_one(tensors[key], scales, output_dtype=torch.float32)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    model = opweld.load_quantized(write_checkpoint(tmp_path / "fp4", dense.config, settings, tensors), device)
    assert len(packed_layers(model)) == 2
    assert_same_logits(model, type(dense).from_pretrained(None, config=dense.config, state_dict=rounded))


def qwen3_vl_moe(width):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 1, "moe_intermediate_size": width, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    torch.manual_seed(0)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
    for parameter in model.model.language_model.layers[0].mlp.parameters():
        parameter.data.normal_(std=0.2)
    return model


@pytest.mark.parametrize(("width", "transposed"), [(48, True), (32, True), (64, True), (32, False)])
def test_qwen3_vl_stacks_its_experts_with_the_inputs_first(width, transposed, tmp_path, device):
    """At a width of 32 gate and up are square, and at 64 down is."""
    dense = qwen3_vl_moe(width)
    folder, expected = fp8_checkpoint(dense, tmp_path, dense.state_dict(), chosen=("gate_up_proj", "down_proj"))
    if transposed:
        edit_tensors(folder, lambda saved: saved.update({key: saved[key].mT for key in saved if ".experts." in key}))
    model = opweld.load_quantized(folder, device)
    assert len(packed_layers(model)) == 2
    assert_same_logits(model, expected)


@pytest.mark.parametrize(
    "name", [None, "experts.{expert}.{half}", "moe.experts.{expert}.{half}", "experts.{half}.{expert}"]
)
def test_gemma_4s_experts_are_stacked_or_taken_apart(name, tmp_path, device):
    sizes = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32, "global_head_dim": 16}
    dense = small_model("gemma4_text", enable_moe_block=True, layer_types=["full_attention"], **sizes)
    folder, expected = fp8_checkpoint(dense, tmp_path, dense.state_dict(), chosen=("gate_up_proj", ".down_proj"))

    def take_apart(tensors):
        for end in ("", "_scale_inv"):
            gate, up = tensors.pop(f"model.layers.0.experts.gate_up_proj{end}").chunk(2, 1)
            down = tensors.pop(f"model.layers.0.experts.down_proj{end}")
            for half, stack in {"gate_proj": gate, "up_proj": up, "down_proj": down}.items():
                for expert, matrix in enumerate(stack):
                    tensors[f"model.layers.0.{name.format(expert=expert, half=half)}.weight{end}"] = matrix.clone()

    if name:
        edit_tensors(folder, take_apart)
    model = opweld.load_quantized(folder, device)
    assert len(packed_layers(model)) == 3
    assert_same_logits(model, expected)


def drop(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def fifth_expert(tensors):
    tensors.update({key.replace(".3.", ".4."): tensors[key].clone() for key in tensors if ".experts.3." in key})


def other_scales(name):
    return lambda tensors: tensors.update({name: tensors[name].to(E8M0)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop(f"{EXPERTS}.2.up_proj"), f"the up of expert 2 of {EXPERTS}.gate_up_proj is missing"),
        (fifth_expert, rf"{EXPERTS}.4.\w+ is unexpected: the model has 4 experts"),
        (other_scales(f"{EXPERTS}.1.up_proj.weight_scale_inv"), "expert 1 .* quantised in different ways"),
        (other_scales(f"{EXPERTS}.1.down_proj.weight_scale_inv"), f"{EXPERTS}.down_proj: needs matrices of one layout"),
    ],
)
def test_experts_that_do_not_fit_together_are_refused(change, message, tmp_path):
    dense = small_model("qwen3_moe")
    folder, _ = fp8_checkpoint(dense, tmp_path, dense_tensors(dense, tmp_path))
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        opweld.load_quantized(folder)


def test_each_expert_may_have_its_own_act_order_and_the_router_may_be_quantised(tmp_path, device):
    """GPTQModel's matrices from the Llama checkpoint serve as experts."""
    source = WRITTEN / "gptqmodel-v1-act-order"
    llama, stored = opweld.load_quantized(source, "cpu"), load_file(source / "model.safetensors")
    dense = small_model("qwen3_moe", num_experts=32, moe_intermediate_size=64)
    tensors = dense_tensors(dense, tmp_path)
    rounded = dict(tensors)
    donors = {"model.layers.0.mlp.gate": "self_attn.k_proj"}
    for expert in range(32):
        names = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"] if expert % 2 else ["self_attn.q_proj"] * 3
        donors |= {
            f"{EXPERTS}.{expert}.{part}_proj": name for part, name in zip(("gate", "up", "down"), names, strict=True)
        }
    for name, donor in donors.items():
        del tensors[f"{name}.weight"]
        tensors |= {
            f"{name}.{p}": stored[f"model.layers.0.{donor}.{p}"] for p in ("qweight", "qzeros", "scales", "g_idx")
        }
        rounded[f"{name}.weight"] = llama.model.layers[0].get_submodule(donor).dequantize()
    settings = transformers.AutoConfig.from_pretrained(source).quantization_config
    with pytest.warns(UserWarning, match=r"model\.layers\.0\.mlp\.gate .* dequantised"):
        model = opweld.load_quantized(write_checkpoint(tmp_path / "gptq", dense.config, settings, tensors), device)
    assert_same_logits(model, type(dense).from_pretrained(None, config=dense.config, state_dict=rounded))


def test_quantised_experts_are_one_op_whatever_the_models_implementation(device):
    model = opweld.load_quantized(WRITTEN / "torchao-gpt-oss", device)
    expected = logits(model)
    model.set_experts_implementation("eager")
    assert torch.equal(logits(model), expected)
    with torch.no_grad():
        ops = ops_run(model, TOKENS.to(device))
    assert "quantized_moe" in ops and "quantized_group_gemm" not in ops
