import json

import pytest
import torch
from safetensors.torch import save_file

import opweld
from tests.models import tiny_model

LAYER = "mtp.layers.0."


def published_weights(model, stacked):
    """Random weights under the names that Qwen's checkpoints have."""
    size = model.config.hidden_size
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    weights = {f"mtp.{name}.weight": torch.randn(size) for name in norms} | {
        "mtp.fc.weight": torch.randn(size, 2 * size)
    }
    weights |= {LAYER + key: torch.randn_like(value) for key, value in model.model.layers[1].state_dict().items()}
    if stacked:
        return weights, weights
    apart = {key: value for key, value in weights.items() if ".experts." not in key}
    for expert in range(model.config.num_experts):
        gate, up = weights[f"{LAYER}mlp.experts.gate_up_proj"][expert].chunk(2)
        parts = {"gate": gate, "up": up, "down": weights[f"{LAYER}mlp.experts.down_proj"][expert]}
        apart |= {f"{LAYER}mlp.experts.{expert}.{kind}_proj.weight": part.clone() for kind, part in parts.items()}
    return apart, weights


@pytest.mark.parametrize(
    ("family", "stacked"), [("qwen3_5_text", True), ("qwen3_5_moe_text", True), ("qwen3_next", False)]
)
def test_a_sharded_checkpoint(family, stacked, tmp_path, device):
    model = tiny_model(family)
    saved, expected = published_weights(model, stacked)
    saved = saved | {"lm_head.weight": model.lm_head.weight}
    files = {key: f"{number % 2}.safetensors" for number, key in enumerate(saved)}
    for file in set(files.values()):
        save_file({key: value for key, value in saved.items() if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    head = opweld.MTPHead.from_pretrained(tmp_path, model.to(device, torch.bfloat16))
    loaded = {f"mtp.{key.removeprefix('body.')}": value for key, value in head.state_dict().items()}
    expected = {key: value.to(device, torch.bfloat16) for key, value in expected.items()}
    torch.testing.assert_close({key: loaded[key] for key in expected}, expected, rtol=0, atol=0)
    assert type(head.body.layers[0]) is type(model.model.layers[1])
    assert model.config.layer_types == ["linear_attention", "full_attention"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {"lm_head.weight": torch.ones(1)}, r"it has no weights named mtp\.\*"),
        (lambda weights: {"mtp.fc.weight": weights["mtp.fc.weight"]}, r"mtp\.\S+ is missing"),
        (
            lambda weights: weights | {"mtp.norm.weight": torch.ones(1)},
            r"mtp.norm.weight is of shape \[1\], not \[64\]",
        ),
        (lambda weights: weights | {"mtp.fc.weight_scale_inv": torch.ones(1)}, "weight_scale_inv has no place"),
    ],
)
def test_a_checkpoint_that_does_not_fit(change, message, tmp_path):
    model = tiny_model("qwen3_5_text")
    save_file(change(published_weights(model, stacked=True)[0]), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        opweld.MTPHead.from_pretrained(tmp_path, model)
