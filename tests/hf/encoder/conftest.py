import pytest
import torch

from opweld.hf import encoder


@pytest.fixture
def packed(monkeypatch):
    """How many tokens each packed layer has run on, the probe's apart. Nothing is compiled, for speed."""
    counts, run_layer = [], encoder.run_layer

    def note(layer, args, kwargs):
        counts.append(args[0].shape[:2].numel())
        return run_layer(layer, args, kwargs)

    monkeypatch.setattr(encoder, "run_layer", note)
    with torch.compiler.set_stance("force_eager"):
        yield counts
