"""`quantize` with peft, before and after the adapters are added."""

import copy

import pytest
import torch

import opweld
from tests.checkpoints.support import TOKENS, assert_same_logits, logits, packed_layers, small_model

pytestmark = pytest.mark.newest

peft = pytest.importorskip("peft")


def lora(**settings):
    return peft.LoraConfig(
        **{"r": 16, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | settings
    )


ADAPTERS = {
    "LoRA": lora,
    "LoRA and a trained head": lambda: lora(target_modules="all-linear", modules_to_save=["lm_head"]),
    "IA3": lambda: peft.IA3Config(init_ia3_weights=False),
    "p-tuning": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=16),
}


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
def test_either_order_gives_the_same_model(adapter, tmp_path, device):
    dense, tokens = small_model(device=device), TOKENS.to(device)
    base = opweld.quantize(copy.deepcopy(dense), "int8")
    first, last = (peft.get_peft_model(each, adapter()).eval() for each in (copy.deepcopy(base), dense))
    before = trained(last)
    first.load_state_dict(before, strict=False)
    opweld.quantize(last, "int8")
    assert len(packed_layers(last)) == 7
    assert list(map(id, trained(last).values())) == list(map(id, before.values()))

    start = logits(last)
    for model in (first, last):
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(trained(model).values(), lr=0.01).step()
    assert_same_logits(last, first)
    assert not torch.equal(logits(last), start)
    last.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), last)


def test_the_base_model_can_be_saved_once_the_adapters_are_off(tmp_path, device):
    model = peft.get_peft_model(small_model(device=device), lora())
    opweld.quantize(model, "int8", skip="mlp")
    opweld.quantize(model, "fp8")
    with pytest.raises(ValueError, match="no dense linear layer left"):
        opweld.quantize(model, "fp8")
    base = model.unload()
    base.save_pretrained(tmp_path)
    assert torch.equal(logits(opweld.load_quantized(tmp_path, device)), logits(base))


def test_transformers_own_adapters_are_skipped_too(tmp_path, device):
    model = small_model(device=device)
    base = opweld.quantize(copy.deepcopy(model), "int8")
    model.add_adapter(lora())
    opweld.quantize(model, "int8").save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), model)


def test_an_adapted_head_is_still_the_head():
    model = peft.get_peft_model(small_model("gpt_neox"), lora(target_modules=["embed_out", "lm_head"]))
    assert len(packed_layers(opweld.quantize(model, "int8"))) == 4
    assert len(packed_layers(opweld.quantize(model, "int8", head=True))) == 5


@pytest.mark.parametrize(
    ("family", "adapter", "skip"),
    [
        ("llama", lambda: peft.LoHaConfig(target_modules=["down_proj"]), "down_proj"),
        ("qwen3_moe", lambda: lora(target_modules=[], target_parameters=["experts.down_proj"]), "experts"),
    ],
)
def test_an_adapter_that_reads_the_dense_weight_is_refused(family, adapter, skip):
    model = peft.get_peft_model(small_model(family), adapter()).eval()
    expected = logits(model)
    with pytest.raises(ValueError, match=f"{skip}.base_layer has an adapter that may need its dense weight"):
        opweld.quantize(model, "int8")
    assert not packed_layers(model)
    assert (logits(opweld.quantize(model, "int8", skip=skip)) - expected).norm() < 0.05 * expected.norm()
