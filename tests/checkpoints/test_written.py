"""Checkpoints that their formats' libraries wrote, and the other shapes in which such checkpoints come."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import opweld
from tests.checkpoints.support import (
    WRITTEN,
    assert_same_logits,
    copy_of,
    edit_config,
    edit_tensors,
    logits,
    packed_layers,
)

pytestmark = pytest.mark.newest

NAMES = sorted(folder.name for folder in WRITTEN.iterdir())
Q = "model.layers.0.self_attn.q_proj"


def assert_loads_right(folder, device):
    model = opweld.load_quantized(folder, device, torch.float32)
    assert_same_logits(model, load_file(folder / "logits.safetensors")["logits"])
    return model


@pytest.mark.parametrize("name", NAMES)
def test_gives_the_logits_of_the_librarys_own_decoding(name, device):
    model = assert_loads_right(WRITTEN / name, device)
    assert len(packed_layers(model)) == {"torchao-gpt-oss": 2, "opweld-v1": 24}.get(name, 7)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert not any(module.training for module in model.modules())


def test_defaults_are_the_gpu_and_the_checkpoints_dtype(device):
    model = opweld.load_quantized(str(WRITTEN / "modelopt-fp8"), attn_implementation="eager")
    assert (model.device.type, model.dtype, model.config._attn_implementation) == (device, torch.float16, "eager")
    assert model.name_or_path == str(WRITTEN / "modelopt-fp8")
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert logits(model).isfinite().all()


def test_only_act_order_gathers_and_siblings_share_their_order(device):
    model = opweld.load_quantized(WRITTEN / "gptqmodel-v1-act-order", "cpu").to(device).to("meta")
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    assert attention.q_proj.order is attention.k_proj.order is attention.v_proj.order is not None
    assert mlp.gate_proj.order is mlp.up_proj.order is not mlp.down_proj.order
    plain = opweld.load_quantized(WRITTEN / "auto-round-gptq", device)
    assert {(layer.order, "zeros" in layer.layout) for layer in packed_layers(plain).values()} == {(None, False)}


@pytest.mark.parametrize("name", ["gptqmodel-v1-act-order", "modelopt-nvfp4", "torchao-gpt-oss"])
def test_a_layers_tensors_may_lie_in_different_shards(name, tmp_path, device):
    folder = copy_of(name, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"part-{number % 3}.safetensors" for number, key in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in places if places[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_loads_right(folder, device)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"part-1\.safetensors is missing"):
        opweld.load_quantized(folder)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptqmodel-v2-mixed", None, None),
        ("modelopt-nvfp4", None, None),
        ("auto-round-awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("auto-round-gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "model_file_base_name": "4bit"}),
    ],
)
def test_older_checkpoints_have_their_settings_in_a_file_of_their_own(name, file, content, tmp_path, device):
    folder = copy_of(name, tmp_path)
    edit_config(folder, lambda config: config.pop("quantization_config"))
    if file:
        (folder / file).write_text(json.dumps(content))
        (folder / "model.safetensors").rename(folder / f"{content.get('model_file_base_name', 'model')}.safetensors")
    assert_loads_right(folder, device)


@pytest.mark.parametrize(("name", "method"), [("gptqmodel-v2-mixed", "gptq"), ("gptqmodel-fp8", "fp8")])
def test_quantize_config_supplies_what_config_json_leaves_out(name, method, tmp_path, device):
    folder = copy_of(name, tmp_path)
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": method}))
    assert_loads_right(folder, device)


def test_patterns_keep_the_order_that_config_json_loses(tmp_path, device):
    folder, dynamic = copy_of("gptqmodel-v2-mixed", tmp_path), {"+:model.*mlp": {"bits": 8}, "+:.*": {"bits": 4}}
    own = json.loads((folder / "quantize_config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(own | {"dynamic": dynamic}))
    edit_config(folder, lambda config: config["quantization_config"].update(dynamic=dict(sorted(dynamic.items()))))
    assert_loads_right(folder, device)


def test_modelopt_may_mix_its_formats(tmp_path, device):
    folder, down = copy_of("modelopt-nvfp4", tmp_path), "model.layers.0.mlp.down_proj"
    fp8 = load_file(WRITTEN / "modelopt-fp8/model.safetensors")

    def swap_down(tensors):
        del tensors[f"{down}.weight_scale_2"]
        tensors.update({key: tensor for key, tensor in fp8.items() if key.startswith(down)})

    expected = {
        name: packed_layers(opweld.load_quantized(WRITTEN / name, device))
        for name in ("modelopt-nvfp4", "modelopt-fp8")
    }
    algorithms = {name: {"quant_algo": "FP8" if name == down else "NVFP4"} for name in expected["modelopt-nvfp4"]}
    edit_tensors(folder, swap_down)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    for name, layer in packed_layers(opweld.load_quantized(folder, device)).items():
        assert torch.equal(layer.weight, expected["modelopt-fp8" if name == down else "modelopt-nvfp4"][name].weight)


def test_what_says_nothing_about_the_weights_is_passed_over(tmp_path, device):
    folder = copy_of("auto-round-gptq", tmp_path)
    spare = {
        f"{Q}.bias": torch.zeros(64),
        "model.layers.0.self_attn.k_scale": torch.ones(()),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    }
    edit_tensors(folder, lambda tensors: tensors.update(spare))
    transformers.GenerationConfig(do_sample=True, top_k=7, eos_token_id=[2, 5]).save_pretrained(folder)
    generation = assert_loads_right(folder, device).generation_config
    assert (generation.top_k, generation.eos_token_id) == (7, [2, 5])


ALONE = """
import pathlib, re, sys
sys.modules.update(dict.fromkeys(["accelerate", "compressed_tensors", "peft"]))
import torch, opweld, transformers
from tests.checkpoints.support import WRITTEN, logits, write_checkpoint

for folder in WRITTEN.iterdir():
    assert logits(opweld.load_quantized(folder, "cpu")).isfinite().all()

sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24, "vocab_size": 32}
config = transformers.LlamaConfig(**sizes, num_attention_heads=8)
with torch.device("meta"):
    shapes = {key: tensor.shape for key, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
tensors = {}
for key, shape in shapes.items():
    if key.endswith("proj.weight"):
        tensors[key] = torch.zeros((), dtype=torch.uint8).expand(shape[0], shape[1] // 2)
        tensors[key + "_scale"] = torch.zeros(shape[0], shape[1] // 16, dtype=torch.float8_e4m3fn)
        tensors[key + "_scale_2"] = torch.ones(())
    else:
        tensors[key] = torch.ones(shape)
folder = write_checkpoint(pathlib.Path(sys.argv[1]), config, {"quant_algo": "NVFP4"}, tensors)
# Not getrusage, whose peak starts at that of the parent process.
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before = peak()
opweld.load_quantized(folder, "cpu", torch.float64)
growth = peak() - before
dense = 8 * sum(shape.numel() for shape in shapes.values())
assert growth < dense / 4, (growth, dense)
"""


@pytest.mark.slow
def test_loading_needs_no_other_library_and_no_room_for_the_dense_model(tmp_path):
    command = [sys.executable, "-c", ALONE, str(tmp_path)]
    process = subprocess.run(command, cwd=WRITTEN.parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
