import pytest
import torch


@pytest.fixture(autouse=True)
def run_the_kernels(monkeypatch):
    """Without a GPU, the ops run their kernels in Triton's interpreter rather than their references."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
