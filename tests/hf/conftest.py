import pytest
import torch

from tests.graph_passes.harness import Recorder


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def recorder(monkeypatch):
    """Takes the backend's place in `accelerate`, which spares the time of generating code."""
    recorder = Recorder()
    monkeypatch.setattr("opweld.hf.generation.backend", recorder)
    return recorder
