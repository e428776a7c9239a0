import pytest
import torch

from tests.cli import chat_model


@pytest.fixture(autouse=True)
def default_policy(monkeypatch):
    """`opweld explain` sets the policy for its process, which here is shared with other tests."""
    monkeypatch.setenv("OPWELD_POLICY", "profitable")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `chat_model`. Nothing is compiled while it is in use."""
    with torch.compiler.set_stance("force_eager"):
        yield chat_model.save(tmp_path_factory.mktemp("model"))
