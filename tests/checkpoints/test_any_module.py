"""Quantised modules of other libraries load again, and any quantised model becomes a dense one."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import opweld
from tests.checkpoints.support import (
    WRITTEN,
    assert_same_logits,
    logits,
    packed_layers,
    small_model,
)

pytestmark = pytest.mark.newest


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(8, 32), nn.BatchNorm1d(48)
        self.up, self.down, self.head = nn.Linear(32, 48), nn.Linear(48, 32), nn.Linear(32, 8, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.down(self.norm(self.up(self.embedding(tokens)))))


def saved(model, path, **changes):
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items() if key != "head.weight"} | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, path)
    return path


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_module_of_the_users_own_is_filled(built_on, tmp_path, device):
    model, tokens = opweld.quantize(Tied().to(device), "fp8", activations="fp8"), torch.arange(40, device=device) % 8
    model(tokens)  # for the norm's buffers
    with torch.device(built_on):
        outline = Tied()
    path = saved(model, tmp_path / "tied.safetensors")
    assert opweld.load_quantized(path, device, into=outline) is outline
    assert outline.head.weight is outline.embedding.weight
    assert torch.equal(outline.eval()(tokens), model.eval()(tokens))
    wide = opweld.load_quantized(path, device, into=Tied(), activations="16-bit")
    assert wide.up.layout == "v1:fp8" and torch.equal(wide.up.dequantize(), model.up.dequantize())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.bias": None}, "norm.bias is missing"),
        ({"other": torch.ones(1)}, "other is unexpected"),
        ({"down.bias": torch.ones(3)}, r"down.bias is torch.float32 \[3\]"),
        ({"down.bias": torch.full([32], torch.nan)}, "down.bias is infinite or NaN"),
    ],
)
def test_a_refusal_leaves_the_module_as_it_was(changes, message, tmp_path):
    path, outline = saved(opweld.quantize(Tied(), "int8"), tmp_path / "tied.safetensors", **changes), Tied()
    before = copy.deepcopy(outline.state_dict())
    with pytest.raises(ValueError, match=message):
        opweld.load_quantized(path, "cpu", into=outline)
    torch.testing.assert_close(outline.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("shard", ["10GB", "20KB"])
def test_flux_loads_from_its_folder(shard, tmp_path, device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)}
    model = opweld.quantize(diffusers.FluxTransformer2DModel(**sizes).to(device).eval(), "fp8", activations="fp8")
    model.save_pretrained(tmp_path, max_shard_size=shard)
    loaded = opweld.load_quantized(tmp_path, device)
    shapes = [(1, 40, 16), (1, 8, 32), (1, 32), (1,), (40, 3), (8, 3)]
    inputs = [torch.rand(shape, device=device) for shape in shapes]
    with torch.no_grad():
        assert type(loaded) is type(model) and torch.equal(loaded(*inputs).sample, model(*inputs).sample)
    with pytest.raises(ValueError, match="shape"):
        diffusers.FluxTransformer2DModel.from_pretrained(tmp_path)


QUANTIZED = {
    "Conv1D": lambda device: opweld.quantize(small_model("gpt2", device=device), "int8", activations="int8"),
    "experts": lambda device: opweld.quantize(small_model("qwen3_moe", device=device), "fp8", activations="fp8"),
    "every layout": lambda device: opweld.load_quantized(WRITTEN / "opweld-v1", device, torch.float32),
    "act-order": lambda device: opweld.load_quantized(WRITTEN / "gptqmodel-v1-act-order", device, torch.float32),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_dequantised_model_is_one_that_transformers_loads(name, tmp_path, device):
    model = QUANTIZED[name](device)
    expected = logits(model)
    assert opweld.dequantize(model) is model and not packed_layers(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert len({id(module.config) for module in model.modules() if hasattr(module, "config")}) == 1
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device), expected)
    with pytest.raises(ValueError, match="has no packed weight"):
        opweld.dequantize(model)


def test_adapters_merge_into_a_dequantised_model(device):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(opweld.quantize(small_model(device=device), "int4-group32"), settings)
    expected, trained = logits(model), [each for each in model.parameters() if each.requires_grad]
    opweld.dequantize(model)
    assert len([each for each in model.parameters() if each.requires_grad]) == len(trained)
    assert_same_logits(model.merge_and_unload(), expected)
