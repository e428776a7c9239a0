"""A checkpoint that cannot be read exactly is refused, with the name of the setting or the tensor."""

import re

import pytest
import torch

import opweld
from tests.checkpoints.support import E4M3, WRITTEN, copy_of, edit_config, edit_tensors, small_model
from tests.graph_passes.harness import cases

pytestmark = pytest.mark.newest

Q, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"
GPTQ, ACT_ORDER, NVFP4, FP8 = "auto-round-gptq", "gptqmodel-v1-act-order", "modelopt-nvfp4", "modelopt-fp8"


def assert_refused(folder, message):
    with pytest.raises(ValueError, match=f"^opweld.load_quantized: .*{re.escape(message)}"):
        opweld.load_quantized(folder)


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True} | settings


def groups(format="pack-quantized", beside=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}} | (beside or {})


SETTINGS = {
    "2 bits": (gptq(bits=2), "bits is 2, which is not supported"),
    "3 bits in one layer": (gptq(dynamic={".*q_proj": {"bits": 3}}), "dynamic['.*q_proj'].bits is 3"),
    "marlin": (gptq(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
    "older marlin": (gptq(is_marlin_format=True), "is_marlin_format is True"),
    "rotation": (gptq(rotation="hadamard"), "rotation is 'hadamard'"),
    "group of 0": (gptq(group_size=0), "group_size is 0"),
    "another group": (gptq(group_size=16), "scales is of shape [2, 64], but must be of shape [4, 64]"),
    "other bits": (gptq(bits=8), "qweight is of shape [8, 64], but must be of shape [16, 64]"),
    "v1 called v2": (gptq(checkpoint_format="gptq_v2"), "qzeros is stored as in GPTQ v1, but the configuration says"),
    "GPTQ called AWQ": (gptq(quant_method="awq"), "qweight is of shape [8, 64], but must be of shape [64, 8]"),
    "GEMV": (gptq(quant_method="awq", version="gemv"), "version is 'gemv'"),
    "llm-awq": (gptq(quant_method="awq", backend="llm-awq"), "backend is 'llm-awq'"),
    "auto-round's floats": (gptq(quant_method="auto-round", packing_format="auto_round:fp8"), "'auto_round:fp8'"),
    "bitsandbytes": ({"load_in_4bit": True}, "quant_method is 'bitsandbytes'"),
    "hqq": ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
    "smoothed NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
    "e5m2": ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
    "odd block": ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size is [128]"),
    "6 bits": (groups(num_bits=6), "num_bits is 6"),
    "codebook": (groups(type="codebook"), "type is 'codebook'"),
    "strategy": (groups(strategy="attn_head"), "strategy is 'attn_head'"),
    "uncompressed": (groups(format="dense"), "format is 'dense'"),
    "sparsity": (groups(beside={"sparsity_config": {"format": "sparse-24-bitmask"}}), "'sparse-24-bitmask'"),
    "transforms": (groups(beside={"transform_config": {"config_groups": {"R1": {}}}}), "transform_config is {'config"),
    "no target": (groups(beside={"config_groups": {}}), "is quantised, but no config group targets it"),
    "two formats": (gptq(checkpoint_format="gptq", format="gptq_v2"), "is 'gptq', but format is 'gptq_v2'"),
    "an adapter": (gptq(adapter={"name": "lora", "rank": 8}), "adapter is an unknown setting"),
    "SpinQuant": (gptq(spinquant_config={"online_r1_rotation": True}), "spinquant_config is {"),
    "a rotated layer": (gptq(extra_config={"x": {"bits": 16, "rotation_config": "h"}}), "['x'].rotation_config is 'h'"),
    "an older packing": (gptq(quant_method="auto-round", backend="auto_round:tritonv2"), "backend is 'auto_round:"),
    "other semantics": ({"quant_method": "fp8", "weight_scale_semantics": "direct"}, "semantics is 'direct'"),
    "GPTQModel's e5m2": ({"quant_method": "fp8", "weight_scale_method": "row", "format": "e5m2"}, "format is 'e5m2'"),
    "blocks of no size": ({"quant_method": "fp8", "weight_scale_method": "block"}, "weight_block_size is None"),
    "NVFP4 experts": ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, "moe_quant_algo is an unknown setting"),
    "ModelOpt's zeros": ({"quant_algo": "FP8", "has_zero_point": True}, "has_zero_point is True"),
    "pruned experts": (
        groups(beside={"moe_sparsity_config": {"method": "prune"}}),
        "moe_sparsity_config is an unknown",
    ),
    "a string": ("gptq", "quantization_config is 'gptq', but must be a JSON object"),
    "a list": ([gptq()], "quantization_config is [{"),
    "a bad pattern": (gptq(dynamic={"+:(": {}}), "dynamic has '(', which is not a regular expression"),
    "a bad target": (groups(beside={"config_groups": {"0": {"targets": ["re:("], "weights": {"type": "int"}}}}), "'('"),
    "a stem": (gptq(model_file_base_name=3), "model_file_base_name is 3"),
}


@pytest.mark.parametrize(("settings", "message"), **cases(SETTINGS))
def test_settings(settings, message, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    assert_refused(folder, message)


def without(*keys):
    return lambda tensors: [tensors.pop(key) for key in keys]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors.get(key))})


def added(key, *shape):
    return changed(key, lambda _: torch.ones(shape))


TENSORS = {
    "no scales": (GPTQ, without(f"{Q}.scales"), f"{Q}.scales is missing"),
    "no codes": (GPTQ, without(f"{Q}.qweight"), f"{Q}.qweight is missing"),
    "no layer": (FP8, without(f"{Q}.weight", f"{Q}.weight_scale"), f"{Q}.weight is missing"),
    "no norm": (GPTQ, without("model.norm.weight"), "model.norm.weight is missing"),
    "no g_idx": (ACT_ORDER, without(f"{Q}.g_idx"), f"{Q}.g_idx is missing"),
    "no global scale": (NVFP4, without(f"{Q}.weight_scale_2"), f"{Q}.weight_scale_2 is missing"),
    "bare FP8": (FP8, without(f"{Q}.weight_scale"), f"{Q}.weight_scale is missing"),
    "no exponents": ("torchao-gpt-oss", without(f"{EXPERTS}.down_proj_scales"), "down_proj.scales is missing"),
    "uneven groups": (ACT_ORDER, changed(f"{Q}.g_idx", torch.zeros_like), "g_idx does not put 32 inputs in each"),
    "narrow words": (GPTQ, changed(f"{Q}.qweight", torch.Tensor.short), f"{Q}.qweight is torch.int16"),
    "NaN": (GPTQ, changed(f"{Q}.scales", lambda scales: scales * torch.nan), f"{Q}: scales is infinite or NaN"),
    "NaN norm": (GPTQ, changed("model.norm.weight", lambda gain: gain * torch.nan), "model.norm.weight is infinite or"),
    "infinite head": (FP8, changed("lm_head.weight", lambda head: -head.abs() / 0), "lm_head.weight is infinite or"),
    "too large for float16": (FP8, changed("model.norm.weight", lambda gain: gain.float() * 1e6), "as torch.float16"),
    "NaN bias": ("torchao-gpt-oss", changed(f"{EXPERTS}.down_proj_bias", lambda bias: bias * torch.nan), "bias is inf"),
    "packed NaN": ("opweld-v1", changed(f"{Q}.weight", lambda data: data | 255), f"{Q}.weight is infinite or NaN"),
    "e5m2": (FP8, changed(f"{Q}.weight", lambda codes: codes.view(torch.float8_e5m2)), "is torch.float8_e5m2"),
    "short norm": (GPTQ, added("model.norm.weight", 63), "model.norm.weight is of shape [63], but must be"),
    "integer head": (FP8, changed("lm_head.weight", torch.Tensor.int), "lm_head.weight is torch.int32, but comes with"),
    "FP8 norm": (FP8, changed("model.norm.weight", lambda gain: gain.to(E4M3)), "model.norm is quantised, but is not"),
    "one expert less": (
        "torchao-gpt-oss",
        changed(f"{EXPERTS}.down_proj_blocks", lambda blocks: blocks[1:]),
        "but the model has 4 experts",
    ),
    "dense too": (GPTQ, added(f"{Q}.weight", 64, 64), f"{Q}.weight is unexpected"),
    "smoothing": (NVFP4, added(f"{Q}.pre_quant_scale", 64), f"{Q}.pre_quant_scale is unexpected"),
    "a bias": (GPTQ, added(f"{Q}.bias", 64), f"{Q}.bias is unexpected"),
    "another layer": (GPTQ, added("model.layers.1.mlp.up_proj.qweight", 8, 64), "1.mlp.up_proj.qweight is unexpected"),
}


@pytest.mark.parametrize(("name", "change", "message"), **cases(TENSORS))
def test_tensors(name, change, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_tensors(folder, change)
    assert_refused(folder, message)


def test_files(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(folder, "model.safetensors is damaged")
    weights.unlink()
    assert_refused(folder, "it has neither model.safetensors nor")
    (folder / "model.safetensors.index.json").write_text("{")
    assert_refused(folder, "model.safetensors.index.json is not valid JSON")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": ["model.safetensors"]}')
    assert_refused(folder, "weight_map in model.safetensors.index.json is [")
    (folder / "config.json").write_text("{")
    assert_refused(folder, "config.json' is not a valid JSON file")
    small_model().save_pretrained(tmp_path / "dense")
    assert_refused(tmp_path / "dense", "it is not quantised")


@pytest.mark.parametrize(
    ("key", "value"), [("hidden_size", "wide"), ("hidden_act", "SILU"), ("dtype", "half-ish"), ("dtype", "int8")]
)
def test_the_rest_of_the_config(key, value, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_config(folder, lambda config: config.update({key: value}))
    assert_refused(folder, key)


def test_arguments():
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        opweld.load_quantized(WRITTEN / GPTQ, dtype=torch.int8)
    with pytest.raises(ValueError, match="device is 'meta'"):
        opweld.load_quantized(WRITTEN / GPTQ, "meta")
