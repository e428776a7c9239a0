"""Every key of a quantisation config is read, known to be harmless, or refused by name."""

import copy
import json
import re

import pytest
import torch

import opweld
from opweld.quantization.checkpoints.schemes import reader_for
from tests.checkpoints.support import WRITTEN, assert_same_logits, copy_of, edit_config
from tests.graph_passes.harness import cases

pytestmark = pytest.mark.newest

INT4 = {"bits": 4, "group_size": 128}
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128, "dynamic": False}
GROUPS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "frozen",
    "global_compression_ratio": 1.9,
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "input_activations": {"num_bits": 8},
            "weights": WEIGHTS | {"actorder": "weight", "observer": "mse", "observer_kwargs": {"grid": 100}},
        }
    },
}
# With the keys that these writers have, in releases other than those that wrote the fixtures.
CONFIGS = {
    "AutoGPTQ": INT4
    | {"quant_method": "gptq", "damp_percent": 0.1, "desc_act": True, "static_groups": False, "sym": True}
    | {"true_sequential": True, "model_name_or_path": "x", "model_file_base_name": "model", "is_marlin_format": False},
    "optimum": INT4
    | {"quant_method": "gptq", "batch_size": 1, "cache_block_outputs": True, "dataset": "c4", "model_seqlen": 2048}
    | {"exllama_config": {"version": 1}, "use_exllama": True, "disable_exllama": False, "use_cuda_fp16": False}
    | {"module_name_preceding_first_block": ["embed"], "modules_in_block_to_quantize": [["q"]], "backend": "auto"}
    | dict.fromkeys(["tokenizer", "pad_token_id", "max_input_length"]),
    "AutoAWQ": {"quant_method": "awq", "w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}
    | {"backend": "autoawq", "do_fuse": False, "fuse_max_seq_len": 512, "modules_to_not_convert": ["gate"]},
    "auto-round": INT4
    | {"quant_method": "auto-round", "amp": True, "enable_minmax_tuning": True, "enable_norm_bias_tuning": False}
    | {"gradient_accumulate_steps": 1, "iters": 1000, "lr": 1e-3, "minmax_lr": 1e-3, "nsamples": 512, "seqlen": 2048}
    | {"low_gpu_mem_usage": True, "scale_dtype": "torch.float16", "act_bits": 8, "super_bits": None},
    "auto-round's FP8": {"quant_method": "fp8", "bits": 8, "data_type": "fp", "group_size": [128, 128], "sym": True}
    | {"weight_block_size": [128, 128], "fmt": "e4m3", "autoround_version": "0.16.1", "ignored_layers": ["lm_head"]},
    "Qwen's FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    | {"weight_per_tensor": False, "act_per_tensor": False, "modules_to_convert": ["embed"]},
    "GPTQModel's FP8": {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1, "desc_act": False}
    | {"format": "float8_e4m3fn", "checkpoint_format": "float8_e4m3fn", "pack_dtype": "int32", "lm_head": False}
    | {"weight_scale_method": "row", "weight_scale_semantics": "inverse"},
    "mxfp8": {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
    "compressed-tensors": GROUPS | {"sparsity_config": {}, "transform_config": {}, "version": "0.13.0"},
    "compressed-tensors, nested": {"quant_method": "compressed-tensors", "quantization_config": GROUPS},
    "ModelOpt, nested": {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}},
    "ModelOpt, mixed": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
} | {
    folder.name: json.loads((folder / "config.json").read_text())["quantization_config"]
    for folder in sorted(WRITTEN.iterdir())
    if not folder.name.startswith("opweld")
}
# What these hold is about calibration, activations or another runtime, or is read only when a layer needs it.
OPAQUE = {"meta", "producer", "exllama_config", "input_activations", "observer_kwargs", "dynamic", "extra_config"}
NAMED = {"config_groups", "quantized_layers"}


def objects(settings, key=None):
    """Each JSON object whose keys are settings."""
    if key not in NAMED:
        yield settings
    for name, value in settings.items():
        if value and isinstance(value, dict) and name not in OPAQUE:
            yield from objects(value, name)


@pytest.mark.parametrize("settings", CONFIGS.values(), ids=CONFIGS)
def test_an_unknown_key_is_refused_wherever_it_stands(settings):
    settings = copy.deepcopy(settings)
    for place in list(objects(settings)):
        for value in (False, "columns", {"order": 1}):
            place["interleave"] = value
            with pytest.raises(ValueError, match="interleave is an unknown setting"):
                reader_for(settings)
            assert callable(reader_for(settings, ["interleave"]))
        place["interleave"] = None
        assert callable(reader_for(settings))


@pytest.mark.parametrize("settings", CONFIGS.values(), ids=CONFIGS)
def test_a_value_of_the_wrong_type_is_harmless_or_named(settings):
    settings, refused = copy.deepcopy(settings), set()
    for place in list(objects(settings)):
        for key, right in list(place.items()):
            for wrong in ("text", 1.5, -7, [[]], {"a": 1}):
                place[key] = wrong
                try:
                    reader_for(settings)
                except ValueError as error:
                    assert key in str(error) or wrong == {"a": 1}
                    refused.add(key)
            place[key] = right
    assert refused & {"quant_method", "quant_algo"}


UNKNOWN = {
    "by layer": ("gptqmodel-v2-mixed", lambda settings: next(iter(settings["dynamic"].values())), "'].shuffle is an"),
    "at the top": ("auto-round-awq", lambda settings: settings, ": shuffle is an"),
    "in opweld's own": ("opweld-v1", lambda settings: settings, ": shuffle is an"),
}


@pytest.mark.parametrize(("name", "place", "message"), **cases(UNKNOWN))
def test_the_user_may_vouch_for_a_key(name, place, message, tmp_path, device):
    folder = copy_of(name, tmp_path)
    edit_config(folder, lambda config: place(config["quantization_config"]).update(shuffle=True))
    with pytest.raises(ValueError, match=re.escape(message) + r".*ignore_keys=\['shuffle'\]"):
        opweld.load_quantized(folder)
    model = opweld.load_quantized(folder, device, torch.float32, ignore_keys="shuffle")
    assert_same_logits(model, opweld.load_quantized(WRITTEN / name, device, torch.float32))


def test_nobody_may_vouch_for_a_rotation():
    with pytest.raises(ValueError, match="rotation is 'hadamard'"):
        reader_for(CONFIGS["AutoGPTQ"] | {"rotation": "hadamard"}, ["rotation"])
