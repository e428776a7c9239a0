import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.cli import chat_model
from tests.models import VOCABULARY, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_compiling_a_model_agrees_with_torch(capsys):
    runpy.run_path(str(EXAMPLES / "compile_transformers_model.py"), run_name="__main__")
    assert "Largest difference" in capsys.readouterr().out


def test_speculation_reports_its_acceptance(tmp_path, monkeypatch, capsys):
    """A tiny model drafts for itself, so that nothing is downloaded."""
    tiny_model("gpt2", n_layer=1, eos_token_id=None).save_pretrained(tmp_path)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(VOCABULARY - 5))]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", f"--model={tmp_path}", f"--draft={tmp_path}", "--max-new-tokens=5"])
    with torch.compiler.set_stance("force_eager"):
        runpy.run_path(str(EXAMPLES / "speculative_gpt2.py"), run_name="__main__")
    assert "greedy: 15 of 15 drafts accepted (100%)" in capsys.readouterr().out


def test_fine_tuning_saves_adapters_that_have_learnt(tmp_path, monkeypatch):
    model, text, output = chat_model.save(tmp_path / "model"), tmp_path / "text.txt", tmp_path / "adapters"
    text.write_text("the first\n\nand the second\n\n\n\n")
    monkeypatch.setattr("sys.argv", ["example", str(text), f"--model={model}", "--steps=2", f"--output={output}"])
    with torch.compiler.set_stance("force_eager"):
        runpy.run_path(str(EXAMPLES / "fine_tune_with_trl.py"), run_name="__main__")
    assert all(weight.any() for weight in load_file(output / "adapter_model.safetensors").values())


@pytest.mark.slow
def test_a_rewrite_of_ones_own():
    """It registers an op, so it has a process of its own."""
    assert "are eager's" in subprocess.check_output([sys.executable, EXAMPLES / "custom_rewrite.py"], text=True)
