import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.delenv("OPWELD_POLICY", raising=False)
    torch.compiler.reset()


@pytest.fixture(params=["references", "kernels"])
def either_path(request, device, monkeypatch):
    """Without a GPU, runs a test on the ops' references, and again on their kernels in Triton's interpreter."""
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", str(int(request.param == "kernels")))
    elif request.param == "references":
        pytest.skip("a GPU always runs the kernels")
