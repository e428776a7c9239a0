import pytest
import torch


@pytest.fixture(autouse=True)
def _exact_convolutions():
    """By default cuDNN rounds eager's patch embedding to TF32, which would hide errors of that size."""
    settings = torch.backends.cudnn.conv
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    yield
    settings.fp32_precision = before
