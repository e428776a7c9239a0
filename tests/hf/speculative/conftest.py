import pytest
import torch

from tests.graph_passes.harness import Recorder


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def recorder(monkeypatch):
    """Takes the backend's place in `speculate`, which spares the time of generating code."""
    torch.compiler.reset()
    recorder = Recorder(functionalize=False)
    monkeypatch.setattr("opweld.hf.steps.backend", recorder)
    return recorder
