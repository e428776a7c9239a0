import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.delenv("OPWELD_POLICY", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def randn(device):
    """Makes tensors that need a gradient unless told otherwise, with the same values on every device."""

    def make(*shape, dtype=torch.float32, grad=True):
        return torch.randn(shape).to(device, dtype).requires_grad_(grad)

    return make
