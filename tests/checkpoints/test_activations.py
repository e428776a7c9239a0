"""AWQ's scaled activations, and the activations' bounds that may be infinite."""

import pytest
import torch
import transformers

import opweld
from tests.checkpoints.support import assert_same_logits, edit_tensors, logits, small_model, write_checkpoint

pytestmark = pytest.mark.newest

SETTINGS = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
LAYERS = {
    "gpt_neox": ("gpt_neox.layers.0.mlp", "act", "dense_4h_to_h"),
    "gptj": ("transformer.h.0.mlp", "act", "fc_out"),
    "bloom": ("transformer.h.0.mlp", "gelu_impl", "dense_4h_to_h"),
}


def awq_words(codes):
    """[rows, outputs] as [rows, outputs / 8]."""
    nibbles = codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def awq_checkpoint(family, folder):
    """Returns the dense model that it stands for, in which the scales are folded into the weight."""
    dense, (mlp, act, down) = small_model(family), LAYERS[family]
    weight = dense.get_submodule(f"{mlp}.{down}").weight
    outputs, inputs = weight.shape
    codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(16, (inputs // 32, outputs))
    scales, divisors = torch.rand(zeros.shape) / 32, torch.rand(inputs) + 0.25
    values = (codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    weight.data = values.T / divisors
    tensors = {key: tensor for key, tensor in dense.state_dict().items() if key != f"{mlp}.{down}.weight"}
    parts = {"qweight": awq_words(codes), "qzeros": awq_words(zeros), "scales": scales}
    tensors |= {f"{mlp}.{down}.{part}": tensor for part, tensor in parts.items()} | {f"{mlp}.{act}.scales": divisors}
    write_checkpoint(folder, dense.config, SETTINGS, tensors)
    return dense


@pytest.mark.parametrize("family", LAYERS)
def test_the_activation_is_divided_by_its_scales_after_saving_too(family, tmp_path, device):
    dense = awq_checkpoint(family, tmp_path / "awq")
    model = opweld.load_quantized(tmp_path / "awq", device)
    assert_same_logits(model, dense)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(opweld.load_quantized(tmp_path / "saved", device)), logits(model))
    assert_same_logits(opweld.dequantize(model), dense)
    assert model.state_dict().keys() == dense.state_dict().keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.zeros_like, "divides, but is 0"),
        (lambda x: x[:1], r"is of shape \[1\]"),
        (lambda x: x / 0, "is infinite"),
    ],
)
def test_scales_that_cannot_be_right_are_refused(change, message, tmp_path):
    awq_checkpoint("gpt_neox", tmp_path)
    key = "gpt_neox.layers.0.mlp.act.scales"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(ValueError, match=f"{key} {message}"):
        opweld.load_quantized(tmp_path)


def test_gemma_4s_bounds_may_be_infinite(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Gemma4VisionConfig(
        **sizes, head_dim=16, num_hidden_layers=1, position_embedding_size=4, use_clipped_linears=True
    )
    opweld.quantize(transformers.Gemma4VisionModel(config), "int8", skip="patch_embedder").save_pretrained(tmp_path)
    assert opweld.load_quantized(tmp_path).encoder.layers[0].mlp.up_proj.input_max == torch.inf
