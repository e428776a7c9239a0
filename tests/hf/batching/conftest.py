import pytest
import torch

from opweld.engine.runner import Runner


@pytest.fixture
def launched(monkeypatch):
    """The steps that the engine launches for requests."""
    steps, launch = [], Runner.launch

    def note(runner, step):
        steps.append([chunk.end - chunk.start for chunk in step.chunks])
        return launch(runner, step)

    monkeypatch.setattr(Runner, "launch", note)
    return steps


@pytest.fixture
def uncompiled(launched):
    """For speed, in tests of what is around the model."""
    with torch.compiler.set_stance("force_eager"):
        yield launched
