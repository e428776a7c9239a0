import pytest
import torch

from tests.custom_ops.precision import matmul_precision


@pytest.fixture(autouse=True)
def run_the_kernels(monkeypatch):
    """Without a GPU, the ops run their kernels in Triton's interpreter rather than their references."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def tf32():
    with matmul_precision("tf32"):
        yield
