"""A graph's kernels are compiled in other threads before its first call launches them."""

import threading
from concurrent.futures import wait

import pytest
import torch

import opweld
from opweld.custom_ops.runtime import ahead, launch
from opweld.graph_passes import kernels_ahead
from tests.graph_passes.harness import assert_close

pytestmark = pytest.mark.newest


def normalize_thrice(x, weight):
    for _ in range(3):
        x = opweld.rms_norm(x, weight, 1e-6)
    return x


@pytest.fixture(autouse=True)
def _nothing_pending():
    launch.compilations.clear()
    yield
    launch.compilations.clear()


@pytest.mark.no_device
@torch.no_grad()
def test_each_distinct_call_is_foreseen_without_memory(monkeypatch):
    loaded = []

    def backend(module, inputs):
        kernels_ahead.compile_kernels_ahead(module.graph)
        return module.forward

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(kernels_ahead, "DEVICES", ("cpu",))
    monkeypatch.setattr(ahead, "_load", lambda foreseen, device: loaded.append((foreseen, threading.current_thread())))
    torch.compile(normalize_thrice, backend=backend, dynamic=True)(torch.randn(5, 64), torch.randn(64))
    ((kernel, futures),) = launch.compilations.items()
    wait(futures)
    ((foreseen, thread),) = loaded
    assert id(foreseen.kernel) == kernel and foreseen.device.type == "meta"
    assert thread is not threading.current_thread()


@pytest.mark.gpu
@torch.no_grad()
def test_the_first_call_launches_what_was_foreseen(monkeypatch):
    kernels, compile_for_launch = {}, launch.compile_for_launch

    def note(kernel, arguments):
        compiled = kernels[threading.current_thread()] = compile_for_launch(kernel, arguments)
        return compiled

    for module in (ahead, launch):
        monkeypatch.setattr(module, "compile_for_launch", note)
    x, weight = torch.randn(5, 208, device="cuda"), torch.randn(208, device="cuda")
    actual = torch.compile(normalize_thrice, backend="opweld")(x, weight)
    early, launched = kernels.values()
    assert early is launched
    assert_close([actual.cpu()], [normalize_thrice(x.cpu(), weight.cpu())])
