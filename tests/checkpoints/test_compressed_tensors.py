"""Checkpoints that compressed-tensors writes as the test runs, beside its own decoding of them."""

import copy

import pytest
import torch

import opweld
from tests.checkpoints.support import (
    assert_same_logits,
    dense_tensors,
    edit_config,
    edit_tensors,
    linear_layers,
    packed_layers,
    small_model,
    write_checkpoint,
)
from tests.graph_passes.harness import cases

pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors import ModelCompressor, compress_module
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    fake_quantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp, generate_gparam

pytestmark = pytest.mark.newest

Q = "model.layers.0.self_attn.q_proj"
INPUT_SCALE = 0.003  # so small that many inputs saturate, as they would not with a scale of their own


def scheme(preset, targets=("Linear",), **weights):
    settings = preset_name_to_scheme(preset, list(targets)).model_dump()
    settings["weights"] |= weights
    return QuantizationScheme(**settings)


@torch.no_grad()
def calibrate(layer):
    """Sets the scales from each block's range, as llm-compressor does. Returns the weight that they stand for."""
    settings, weight = layer.quantization_scheme.weights, layer.weight
    rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, overall)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))
    return fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, settings, global_scale=overall)


def compress(dense, folder, *schemes, ignore=("lm_head",)):
    """Gives `dense` the quantised values."""
    model = copy.deepcopy(dense)
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)), show_progress=False)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            dense.get_submodule(name).weight.data = calibrate(layer)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(INPUT_SCALE)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


SCHEMES = {
    "int4": (scheme("W4A16", group_size=32), "v1:int4:group32:float32"),
    "int4 asymmetric": (scheme("W4A16_ASYM", group_size=16), "v1:int4:group16:float32:zeros"),
    "int8": (scheme("W8A16", strategy="channel", group_size=None), "v1:int8"),
    "int8 asymmetric": (
        scheme("W8A16", strategy="group", group_size=32, symmetric=False),
        "v1:int8:group32:float32:zeros",
    ),
    "W8A8": (scheme("W8A8"), "v1:int8"),
    "W8A8 asymmetric": (scheme("W8A8", symmetric=False), "v1:int8:zeros"),
    "W4A8": (scheme("W4AFP8", group_size=32), "v1:int4:group32:float32"),
    "FP8 by tensor": (scheme("FP8"), "v1:fp8"),
    "FP8 by channel": (scheme("FP8_DYNAMIC"), "v1:fp8"),
    "FP8 by block": (scheme("FP8_BLOCK", block_structure=[16, 32]), "v1:fp8:group32:float32"),
    "MXFP8": (scheme("MXFP8A16"), "v1:fp8:group32:e8m0"),
    "NVFP4": (scheme("NVFP4"), "v1:fp4:group16:e5m3"),
    "MXFP4": (scheme("MXFP4A16"), "v1:fp4:group32:e8m0"),
}


@pytest.mark.parametrize(("settings", "layout"), **cases(SCHEMES))
def test_schemes(settings, layout, tmp_path, device):
    dense = small_model(attention_bias=True, tie_word_embeddings=True)
    model = opweld.load_quantized(compress(dense, tmp_path, settings), device, activations="16-bit")
    assert [layer.layout for layer in packed_layers(model).values()] == [layout] * 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, dense)


def with_inputs(preset, **inputs):
    settings = scheme(preset).model_dump()
    settings["input_activations"] |= inputs
    return QuantizationScheme(**settings)


W8A8 = {
    "int8": (scheme("W8A8"), "v2:int8"),
    "int8, static": (with_inputs("W8A8", dynamic=False, strategy="tensor", observer="minmax"), "v2:int8:static"),
    "FP8, static": (scheme("FP8"), "v2:fp8:static"),
    "FP8 by channel": (scheme("FP8_DYNAMIC"), "v2:fp8"),
    "FP8 by block": (scheme("FP8_BLOCK"), "v2:fp8-block128"),
}


@pytest.mark.parametrize(("settings", "layout"), **cases(W8A8))
def test_w8a8_runs_as_it_was_calibrated(settings, layout, tmp_path, device):
    dense = small_model(hidden_size=256, intermediate_size=128, head_dim=64)
    layer = opweld.load_quantized(compress(dense, tmp_path, settings), device).get_submodule(Q)
    assert layer.layout == layout
    x, inputs = torch.randn(1, 40, 256), settings.input_activations
    with torch.no_grad():
        found, exact = layer(x.to(device)).cpu(), dense.get_submodule(Q)(x)
        if inputs.dynamic:  # The same number of bits, on another grid.
            scale, zero = compute_dynamic_scales_and_zp(x, inputs, layer)
            theirs = dense.get_submodule(Q)(fake_quantize(x, scale, zero, inputs))
            assert 0.8 < (found - exact).norm() / (theirs - exact).norm() < 1.2
        else:
            theirs = dense.get_submodule(Q)(fake_quantize(x, torch.tensor([INPUT_SCALE]), torch.zeros(1), inputs))
            assert (found - theirs).norm() < 0.01 * (theirs - exact).norm()


OFF_THE_TENSOR_CORES = {
    "zero points": (scheme("W8A8", symmetric=False), "neither FP8 nor symmetric int8"),
    "asymmetric inputs": (with_inputs("W8A8", symmetric=False), "asymmetric int8 activations"),
    "other blocks": (scheme("FP8_BLOCK", block_structure=[16, 32]), "a scale for every 32 inputs"),
}


@pytest.mark.parametrize(("settings", "reason"), **cases(OFF_THE_TENSOR_CORES))
def test_w8a8_that_cannot_be_followed_says_so(settings, reason, tmp_path, device):
    dense = small_model()
    with pytest.warns(UserWarning, match=f"6 more are run with 16-bit activations.*{reason}"):
        assert_same_logits(opweld.load_quantized(compress(dense, tmp_path, settings), device), dense)


def test_a_name_goes_before_a_pattern_and_a_pattern_before_a_class(tmp_path, device):
    dense = small_model()
    schemes = scheme("W4A16", group_size=32), scheme("FP8", ["re:.*self_attn.*"]), scheme("NVFP4A16", [Q])
    model = opweld.load_quantized(compress(dense, tmp_path, *schemes, ignore=["re:.*down_proj"]), device)
    kinds = {name.rpartition(".")[2]: layer.layout.split(":")[1] for name, layer in packed_layers(model).items()}
    attention = {"q_proj": "fp4", "k_proj": "fp8", "v_proj": "fp8", "o_proj": "fp8"}
    assert kinds == attention | dict.fromkeys(["gate_proj", "up_proj", "lm_head"], "int4")
    assert_same_logits(model, dense)


def test_a_quantised_embedding_is_held_dense(tmp_path, device):
    dense = small_model()
    compress(dense, tmp_path, scheme("W4A16", ["Linear", "Embedding"], group_size=32))
    with pytest.warns(UserWarning, match="model.embed_tokens .* dequantised"):
        assert_same_logits(opweld.load_quantized(tmp_path, device), dense)


def test_older_files_have_groups_by_index_and_more_tensors(tmp_path, device):
    dense = small_model()
    compress(dense, tmp_path, scheme("W4A16", group_size=16))
    # The library no longer writes act-order. Shuffling whole words of eight inputs makes it of what it does write.
    words = torch.randperm(8)
    inputs = (8 * words[:, None] + torch.arange(8)).flatten()
    dense.get_submodule(Q).weight.data = dense.get_submodule(Q).weight.data[:, inputs]

    def age(tensors):
        for name in linear_layers(dense):
            tensors[f"{name}.weight_zero_point"] = torch.zeros_like(tensors[f"{name}.weight_scale"], dtype=torch.int8)
            tensors[f"{name}.weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
        tensors[f"{Q}.weight_packed"] = tensors[f"{Q}.weight_packed"][:, words]
        tensors[f"{Q}.weight_g_idx"] = inputs.int() // 16

    edit_tensors(tmp_path, age)
    edit_config(tmp_path, lambda config: config.update(compression_config=config.pop("quantization_config")))
    model = opweld.load_quantized(tmp_path, device)
    assert [name for name, layer in packed_layers(model).items() if layer.order is not None] == [Q]
    assert_same_logits(model, dense)

    group = lambda config: config["compression_config"]["config_groups"]["group_0"]  # noqa: E731
    edit_config(tmp_path, lambda config: group(config)["weights"].update(actorder="group"))
    assert_same_logits(opweld.load_quantized(tmp_path, device), dense)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{Q}.weight_g_idx"))
    with pytest.raises(ValueError, match=f"{Q}.weight_g_idx is missing"):
        opweld.load_quantized(tmp_path)

    edit_tensors(tmp_path, lambda tensors: tensors[f"{Q}.weight_zero_point"].fill_(1))
    with pytest.raises(ValueError, match=f"{Q}.weight_zero_point is not 0"):
        opweld.load_quantized(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors[f"{Q}.weight_shape"].sub_(1))
    with pytest.raises(ValueError, match=rf"{Q}.weight_shape holds \[63, 63\]"):
        opweld.load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"), [("mixtral", scheme("W4A16_ASYM", group_size=16)), ("qwen3_moe", scheme("NVFP4A16"))]
)
def test_experts_that_are_stored_apart_are_stacked(family, settings, tmp_path, device):
    dense = small_model(family)
    tensors, rounded = dense_tensors(dense, tmp_path), {}
    config = QuantizationConfig(config_groups={"group": settings})
    for key in [key for key in tensors if ".experts." in key]:
        layer = torch.nn.Linear(*reversed(tensors[key].shape), bias=False)
        layer.weight.data = tensors.pop(key)
        apply_quantization_config(torch.nn.Sequential(layer), config, show_progress=False)
        rounded[key] = calibrate(layer)
        compress_module(layer)
        tensors |= layer.state_dict(prefix=key.removesuffix("weight"))
    edit_tensors(tmp_path, lambda saved: saved.update(rounded))
    expected = type(dense).from_pretrained(tmp_path)
    described = config.model_dump(mode="json") | {"format": layer.quantization_scheme.format}
    model = opweld.load_quantized(write_checkpoint(tmp_path / "packed", dense.config, described, tensors), device)
    assert len(packed_layers(model)) == 2
    assert_same_logits(model, expected)
