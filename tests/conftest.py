import gc

import pytest
import torch

from opweld.graph_passes.cudagraphs.recordings import Recording


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def randn(device):
    """Makes tensors that need a gradient unless told otherwise, with the same values on every device."""

    def make(*shape, dtype=torch.float32, grad=True):
        return torch.randn(shape).to(device, dtype).requires_grad_(grad)

    return make


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run only the long profile: 210 drawn calls of each op")


def pytest_collection_modifyitems(config, items):
    wanted = {item: bool(item.get_closest_marker("long")) == config.getoption("long") for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


def pytest_collection_finish():
    """The libraries and the tests are many objects that live to the end. Each full collection would visit them."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("no_device") and ("device" in item.fixturenames or item.get_closest_marker("gpu")):
        pytest.fail("this test is marked no_device, but would use a GPU")


@pytest.fixture
def recordings(monkeypatch):
    """The CUDA graphs that the backend records itself."""
    made, record = [], Recording

    def note(*fields):
        made.append(record(*fields))
        return made[-1]

    monkeypatch.setattr("opweld.graph_passes.cudagraphs.recordings.Recording", note)
    return made
