import pytest
import torch

from opweld.benchmarks import fine_tune
from tests.graph_passes.harness import Recorder
from tests.models import VOCABULARY, tiny_model


def test_the_loss_falls_as_eagers_does(device, monkeypatch):
    monkeypatch.setattr(fine_tune, "LEARNING_RATE", 1e-3)
    model = tiny_model("llama", device=device, num_hidden_layers=1)
    windows = torch.randint(VOCABULARY, (2, 16), device=device)
    recorder = Recorder(functionalize=False)
    ours = fine_tune.losses_of(model, windows, 25, lambda step: torch.compile(step, backend=recorder))
    eager = fine_tune.losses_of(model, windows, 25)
    assert {"attention", "norm", "cross_entropy"} <= recorder.fused.keys()
    assert eager[-1] < eager[1] - 1
    assert ours == pytest.approx(eager, rel=1e-4 if device == "cpu" else 2e-2)
    assert "| 25 to 25 " in fine_tune.format_losses(eager, ours)


def test_the_first_step_of_a_warm_up_takes_its_share_of_the_rate(device, monkeypatch):
    model = tiny_model("llama", device=device, num_hidden_layers=1)
    windows = torch.randint(VOCABULARY, (1, 16), device=device)
    monkeypatch.setattr(fine_tune, "LEARNING_RATE", 4e-3)
    warming = fine_tune.losses_of(model, windows, 3, warm_up=4)
    monkeypatch.setattr(fine_tune, "LEARNING_RATE", 1e-3)
    steady = fine_tune.losses_of(model, windows, 3)
    assert warming[:2] == pytest.approx(steady[:2], rel=1e-3) and warming[2] < steady[2] - 0.05


def test_a_named_configuration_learns_bytes(device, tmp_path, monkeypatch):
    monkeypatch.setattr(fine_tune, "load_model", lambda *_: tiny_model("llama", device=device, num_hidden_layers=1))
    (text := tmp_path / "text").write_bytes(bytes(range(100)) * 45)
    _, windows = fine_tune.load_from_scratch("llama-1b", text)
    assert windows.shape == (2, 2049) and windows[1, :2].tolist() == [49, 50]
    text.write_text("short")
    with pytest.raises(ValueError, match="5 bytes, fewer than one window"):
        fine_tune.load_from_scratch("llama-1b", text)
