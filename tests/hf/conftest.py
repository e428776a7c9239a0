import pytest
import torch

from opweld.hf.generation.call import Call
from tests import gpu_codegen
from tests.graph_passes.harness import Recorder
from tests.hf.simulated_graphs import simulate


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def recorder(monkeypatch):
    """Takes the backend's place in `accelerate`, which spares the time of generating code."""
    recorder = Recorder()
    monkeypatch.setattr("opweld.hf.steps.backend", recorder)
    return recorder


@pytest.fixture
def replays(monkeypatch, recorder, recordings, device):
    """The recordings of steps that `recorder` has compiled, on any device."""
    simulate(monkeypatch, recorder, device)
    return recordings


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the steps that `accelerate` takes on. They are left uncompiled, for speed."""
    lengths, step = [], Call.step

    def note(call, forward, inputs):
        lengths.append(inputs["input_ids"].shape[1] if inputs.get("input_ids") is not None else None)
        return step(call, forward, inputs)

    monkeypatch.setattr(Call, "step", note)
    with torch.compiler.set_stance("force_eager"):
        yield lengths


@pytest.fixture
def gpu_kernels(device, monkeypatch, tmp_path):
    """Without a GPU, those that Inductor would make for one. Triton must take each."""
    if device != "cpu":
        yield []
        return
    with gpu_codegen.checking_each_graph(monkeypatch, tmp_path) as kernels:
        yield kernels
