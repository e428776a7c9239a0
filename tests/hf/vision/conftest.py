import pytest
import torch


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """By default cuDNN rounds eager's patch embedding to TF32, which would hide errors of that size."""
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
