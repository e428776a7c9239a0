"""What the tests of checkpoints and the script that writes their fixtures share."""

import copy
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from opweld import QuantizedWeight
from opweld.quantization.weight_slots import PACKED_NAMES, find_slots
from opweld.quantized_modules import PackedWeight
from tests.models import tiny_model

WRITTEN = Path(__file__).parent / "written"
TOKENS = torch.arange(3, 32, 2)[None]
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# The kind of codes, the dtype of the groups' scales if there are groups, and whether there are zero points.
EVERY_LAYOUT = [
    (kind, scales, zeros)
    for kind in ("int4", "int8")
    for scales in (None, torch.float16, torch.bfloat16, torch.float32)
    for zeros in (False, True)
] + [(kind, scales, False) for kind in ("fp4", "fp8") for scales in (None, torch.float32, E4M3, E8M0)]


def small_model(family="llama", **settings):
    """One layer, whose widths suit every library's packing."""
    sizes = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1, "vocab_size": 32}
    if family == "llama":
        sizes["intermediate_size"] = 64
    return tiny_model(family, **sizes | settings)


def linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and "." in name}


def packed_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, PackedWeight)}


def random_matrix(outputs, inputs, kind, scale_dtype, has_zeros):
    """A packed weight, and its values by the format's formula."""
    levels, group = 16 if kind.endswith("4") else 256, 16 if scale_dtype else inputs
    codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
    scales = (torch.rand(outputs, inputs // group) + 0.5).to(scale_dtype or torch.float32)
    zeros = torch.randint(levels, scales.shape, dtype=torch.uint8) if has_zeros else None
    if kind == "fp8":
        codes[codes % 128 == 127] = 0
        values = codes.view(E4M3).float()
    elif kind == "fp4":
        values = E2M1[codes.long()]
    else:
        values = codes.float() - (zeros.repeat_interleave(group, 1) if has_zeros else levels // 2)
    overall = 0.3 / values.abs().max().item()
    weight = QuantizedWeight.from_codes(codes, kind, scales, group, zeros, overall)
    return weight, values * scales.float().repeat_interleave(group, 1) * overall


def dequantized_copy(dense, quantized):
    """The dense model with the values of the quantised one's weights."""
    twin, packed = copy.deepcopy(dense), packed_layers(quantized)
    for slot in find_slots(twin).values():
        name = f"{slot.module_name}.{PACKED_NAMES[slot.parameter]}" if slot.is_experts else slot.module_name
        if name in packed:
            values = packed[name].dequantize(slot.dense.dtype)
            if slot.interleaved:
                values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
            slot.dense.detach().copy_(values)
    return twin


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def assert_same_logits(actual, expected):
    """For float32 models with the same weights, which differ only in the order of their sums."""
    actual, expected = (each if isinstance(each, torch.Tensor) else logits(each) for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def write_checkpoint(folder, config, settings, tensors):
    config.save_pretrained(folder)
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def dense_tensors(model, folder):
    """By the names of the model's published checkpoints, which have each expert apart."""
    model.save_pretrained(folder)
    return {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}


def copy_of(name, folder):
    return Path(shutil.copytree(WRITTEN / name, folder / name))


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
