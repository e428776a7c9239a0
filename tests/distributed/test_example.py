import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.no_device

EXAMPLE = Path(__file__).parents[2] / "examples" / "expert_parallel.py"


def train(group):
    return runpy.run_path(str(EXAMPLE))["train"](torch.device("cpu"))


def test_the_example_learns(ranks):
    losses, others = ranks.run(2, train)
    assert losses == others
    assert losses[-1] < losses[0] / 2
