"""Packed weights come back with the same bits, or are refused."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import opweld
from opweld import QuantizedLinear, QuantizedWeight
from opweld.quantized_saving import extend_save_pretrained
from tests.checkpoints.support import (
    EVERY_LAYOUT,
    WRITTEN,
    copy_of,
    edit_config,
    edit_tensors,
    logits,
    packed_layers,
    random_matrix,
    small_model,
)

pytestmark = pytest.mark.newest

Q = "model.layers.0.self_attn.q_proj"
MODELS = {
    "act-order": lambda device: opweld.load_quantized(WRITTEN / "gptqmodel-v1-act-order", device),
    "gpt-oss": lambda device: opweld.load_quantized(WRITTEN / "torchao-gpt-oss", device),
    "mixtral": lambda device: opweld.quantize(small_model("mixtral", device=device), "nvfp4", head=True),
    "gpt2": lambda device: opweld.quantize(small_model("gpt2", device=device), "fp8"),
}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(actual), logits(expected))


@pytest.mark.parametrize("shard", ["1GB", "8KB"])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_save_pretrained_and_load_quantized(make, shard, tmp_path, device):
    model = make(device)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "8KB")
    loaded = opweld.load_quantized(tmp_path, device)
    assert_same_bits(loaded, model)
    assert len(list(loaded.buffers())) == len(list(model.buffers()))
    loaded.save_pretrained(tmp_path, max_shard_size=shard)  # over the files that it has mapped
    assert_same_bits(opweld.load_quantized(tmp_path, device), loaded)
    assert_same_bits(loaded, model)


def test_plain_from_pretrained_raises_and_draws_no_random_weights(tmp_path):
    opweld.quantize(small_model("mixtral"), "int8", skip="self_attn").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


PARTS = {
    "the layers": ("llama", lambda model: model.model.layers),
    "the base model": ("mixtral", lambda model: model.model),
    "experts alone": ("mixtral", lambda model: model.model.layers[0].mlp.experts),
    "a tied head": ("gpt2", lambda model: model.lm_head),
}


@pytest.mark.parametrize(("family", "part"), PARTS.values(), ids=PARTS)
def test_a_model_with_a_quantised_part(family, part, tmp_path, device):
    model = small_model(family, device=device)
    opweld.quantize(part(model), "int8")
    model.save_pretrained(tmp_path)
    assert_same_bits(opweld.load_quantized(tmp_path, device), model)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_packed_weights_are_found_in_a_folder_whose_config_does_not_mention_them(tmp_path, device):
    model = MODELS["mixtral"](device)
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_bits(opweld.load_quantized(tmp_path, device), model)


def test_dense_models_may_share_the_config_of_a_quantised_one(tmp_path):
    model = small_model()
    config, before = model.config, type(model)(model.config)
    opweld.quantize(model, "int8").save_pretrained(tmp_path / "packed")
    assert model.config is config
    saved_config = transformers.AutoConfig.from_pretrained(tmp_path / "packed")
    for dense in (before, type(model)(config), type(model)(saved_config)):
        dense.eval().save_pretrained(tmp_path / "dense")
        assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), dense)


def test_a_save_that_fails_leaves_the_model_as_it_was(tmp_path):
    model = opweld.quantize(small_model(), "int8")
    config, settings = model.config, model.config.to_dict()
    with pytest.raises(ValueError, match="lots"):
        model.save_pretrained(tmp_path, max_shard_size="lots")
    assert model.config is config and config.to_dict() == settings
    model.save_pretrained(tmp_path)
    assert_same_bits(opweld.load_quantized(tmp_path, "cpu"), model)


def test_an_unpickled_model_is_saved_as_packed(tmp_path):
    torch.save(opweld.quantize(small_model(), "int8"), tmp_path / "model.pt")
    with pytest.MonkeyPatch.context() as patch:  # as in a new process
        original = transformers.PreTrainedModel.save_pretrained.__wrapped__
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", original)
        extend_save_pretrained.cache_clear()
        torch.load(tmp_path / "model.pt", weights_only=False).save_pretrained(tmp_path)
    assert "opweld.load_quantized" in (tmp_path / "config.json").read_text()


def test_a_save_over_another_is_read_or_refused_but_never_stale(tmp_path):
    old, new = (opweld.quantize(small_model(), format) for format in ("int4", "int8"))
    old.save_pretrained(tmp_path, max_shard_size="8KB")
    new.save_pretrained(tmp_path)
    assert_same_bits(opweld.load_quantized(tmp_path, "cpu"), new)
    old.save_pretrained(tmp_path, max_shard_size="8KB")
    with pytest.raises(ValueError, match=r"ambiguous: it has both model\.safetensors and the shards"):
        opweld.load_quantized(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_same_bits(opweld.load_quantized(tmp_path, "cpu"), old)


def test_the_version_1_checkpoint_has_every_layout():
    """test_written.py holds it to its values."""
    layouts = {layer.layout for layer in packed_layers(opweld.load_quantized(WRITTEN / "opweld-v1")).values()}
    assert layouts == {random_matrix(1, 32, *layout)[0].layout for layout in EVERY_LAYOUT}
    assert len(layouts) == len(EVERY_LAYOUT)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_restores_the_weights_and_their_order(assign, tmp_path, device):
    model = MODELS["act-order"](device)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    blank = copy.deepcopy(model)
    for tensor in blank.parameters():
        tensor.data.zero_()
    blank.load_state_dict(torch.load(tmp_path / "state.pt"), assign=assign)
    assert_same_bits(blank, model)
    attention = blank.model.layers[0].self_attn
    assert attention.q_proj.order is attention.k_proj.order

    # One layer's new order must not reach those that shared its old one.
    for order in (attention.q_proj.order.flip(0), None):
        other = QuantizedLinear(attention.q_proj.quantized, order=order)
        attention.q_proj.load_state_dict(other.state_dict(), assign=assign)
        assert torch.equal(attention.q_proj.dequantize(), other.dequantize())
        assert torch.equal(attention.k_proj.order, model.model.layers[0].self_attn.k_proj.order)


def with_header(**fields):
    def change(tensors, prefix=f"{Q}."):
        header = json.loads(bytes(tensors[f"{prefix}header"].tolist())) | fields
        tensors[f"{prefix}header"] = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_header(layout="v3:int4", more=1), "'v3:int4' is of a newer release"),
        (with_header(layout="v1:int8"), r"v1:int8|\.weight is of shape"),
        (with_header(inputs=31), "31"),
        (with_header(layout=None), "header is damaged"),
        (lambda tensors: tensors[f"{Q}.header"].fill_(255), "header is damaged"),
        (lambda tensors: tensors.pop(f"{Q}.header"), "no header|nothing that says how to decode"),
        (lambda tensors: tensors.pop(f"{Q}.order"), "order is missing"),
        (lambda tensors: tensors[f"{Q}.order"].fill_(3), "a permutation"),
    ],
)
def test_a_weight_that_is_not_what_it_should_be_is_refused_by_name(change, message, tmp_path):
    folder = copy_of("opweld-v1", tmp_path)
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=f"(?=.*{Q}).*({message})"):
        opweld.load_quantized(folder)
    model = opweld.load_quantized(WRITTEN / "opweld-v1")
    state, before = load_file(folder / "model.safetensors"), model.get_submodule(Q).dequantize()
    state[f"{Q}.weight"] = torch.zeros_like(state[f"{Q}.weight"])
    with pytest.raises(RuntimeError, match=f"{Q}.weight: .*({message})"):
        model.load_state_dict(state, strict=False)
    assert torch.equal(model.get_submodule(Q).dequantize(), before)


def test_layouts_of_one_size_are_told_apart():
    int8, fp8 = (QuantizedLinear(QuantizedWeight.quantize(torch.randn(16, 32), name)) for name in ("int8", "fp8"))
    assert int8.weight.shape == fp8.weight.shape
    with pytest.raises(RuntimeError, match=r"saved with .*v1:fp8.* this layer has .*v1:int8"):
        int8.load_state_dict(fp8.state_dict())


def test_a_newer_checkpoint_is_refused(tmp_path):
    folder = copy_of("opweld-v1", tmp_path)
    edit_config(folder, lambda config: config["quantization_config"].update(version=2))
    with pytest.raises(ValueError, match="it is of version 2, and this release reads version 1"):
        opweld.load_quantized(folder)
