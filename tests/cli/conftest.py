import pytest


@pytest.fixture(autouse=True)
def default_policy(monkeypatch):
    """`opweld explain` sets the policy for its process, which here is shared with other tests."""
    monkeypatch.setenv("OPWELD_POLICY", "profitable")
