import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.delenv("OPWELD_POLICY", raising=False)
    torch.compiler.reset()
