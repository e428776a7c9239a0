"""Whatever is given as MODEL becomes a model, or a one-line error."""

import huggingface_hub.constants
import pytest
import torch
import transformers

from opweld.cli import main
from opweld.hf.configurations import CONFIGURATIONS
from opweld.hf.models import load_config, load_model, prompt_length, random_model


@pytest.mark.parametrize(
    ("name", "layers", "billions"),
    [("llama-1b", 16, 1.24), ("llama-8b-8L", 32, 8.03), ("qwen3-0.6b", 28, 0.6), ("bert-base", 12, 0.11)],
)
def test_models_have_their_published_size(name, layers, billions):
    config = load_config(name)
    config.num_hidden_layers = layers
    model = random_model(config, torch.device("meta"), torch.bfloat16)
    assert round(model.num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_every_named_configuration_takes_tokens(name):
    model = load_model(name, torch.device("meta"), torch.bfloat16)
    assert model.main_input_name == "input_ids"
    assert model.can_generate() == ("bert" not in name)


def test_a_folder_gives_its_own_weights(tmp_path):
    saved = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    saved.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path), torch.device("cpu"), torch.float32)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_only_a_table_of_positions_limits_the_prompt():
    table, rotary = transformers.GPT2Config(n_positions=1024), transformers.LlamaConfig(max_position_embeddings=1024)
    assert prompt_length(table, None, default=4096) == 1024
    assert prompt_length(table, None, default=4096, spare=1) == 512
    assert prompt_length(rotary, 5000, default=4096) == 5000
    with pytest.raises(ValueError, match="1024 positions"):
        prompt_length(table, 1025, default=4096)


@pytest.mark.parametrize("command", ["explain", "demo"])
@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("nobody/nothing", None, "cannot load 'nobody/nothing'"),
        ("/no/such/folder", None, "cannot load '/no/such/folder'"),
        (".", None, "not a folder with a config.json"),
        (".", "{", "not a valid JSON"),
        (".", '{"model_type": "unheard-of"}', "unheard-of"),
        (".", '{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        (".", '{"model_type": "vit"}', "takes pixel_values"),
    ],
)
def test_a_wrong_model_gets_one_line(command, name, config, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    if config:
        (tmp_path / "config.json").write_text(config)
    assert main([command, name]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert line.startswith("opweld: error: ")
    assert message in line
    assert not output.out
