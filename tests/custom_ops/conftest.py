import fcntl
import tempfile
from pathlib import Path

import pytest
import torch

from tests.custom_ops.precision import matmul_precision


@pytest.fixture(autouse=True)
def run_the_kernels(monkeypatch):
    """Without a GPU, the ops run their kernels in Triton's interpreter rather than their references."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def whole_gpu():
    """For a test that takes tens of gigabytes. The workers run those in turn."""
    with Path(tempfile.gettempdir(), "opweld-whole-gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def tf32():
    with matmul_precision("tf32"):
        yield
