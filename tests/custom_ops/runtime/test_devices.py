"""Each kernel is launched on its tensors' device, whichever device is current."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from opweld.custom_ops.runtime import driver, launch, registration, replay
from opweld.testing.accuracy import results_of
from tests.custom_ops.drawing import every_op, for_samples


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_the_second_gpu_gives_the_same_bits_whichever_is_current(case):
    def check(arguments, draw):
        with torch.cuda.device(1):
            expected = results_of(case.op, case, arguments, True)
        for _ in range(3):  # Watched, and then replayed.
            actual = results_of(case.op, case, arguments, True)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
            assert torch.cuda.current_device() == 0

    for_samples(case, torch.bfloat16, "cuda:1", 2, check, salt="devices")


@pytest.mark.no_device
@every_op
def test_nothing_is_allocated_or_launched_on_the_default_device(case, monkeypatch):
    """The meta device stands for a GPU that is current, and the CPU for the one that holds the tensors."""
    launches = []

    def record(arguments, draw):
        with launch.intercepted_launches(launches.append), mock.patch.object(registration.Op, "_compute", elsewhere):
            results_of(case.op, case, arguments, True)

    def elsewhere(op, arguments, compute=registration.Op._compute):
        with torch.device("meta"):
            return compute(op, arguments)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for_samples(case, torch.bfloat16, "cpu", 3, record, salt="front end")
    assert launches
    for _, _, device, arguments in launches:
        values = [getattr(value, "base", value) for value in tree_leaves(arguments)]
        assert {device, *(value.device for value in values if torch.is_tensor(value))} == {torch.device("cpu")}


def test_a_launch_and_its_replay_enter_the_device_and_use_its_stream(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def guard(index):
        current.append(index)
        yield
        current.pop()

    def compile_kernel(**arguments):
        seen.append((current[-1], None))
        compiled = mock.MagicMock(asm={})
        compiled.__getitem__.return_value = lambda: seen.append((current[-1], "Triton's"))
        return compiled

    def launch_kernel(config, *rest):
        seen.append((current[-1], config._obj.stream))

    for module in (launch, replay):
        monkeypatch.setattr(module, "DeviceGuard", guard)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(driver, "current_stream_handle", lambda index: 100 + index)
    monkeypatch.setattr(driver, "driver", lambda: mock.Mock(cuLaunchKernelEx=launch_kernel))
    device = torch.device("cuda", 1)
    relaunch = launch.Launch(mock.Mock(warmup=compile_kernel, arg_names=[]), 4, device, {}).run()
    prepared = driver.PreparedLaunch(1, driver.Shape(4, 128, 0, False), [], device.index)
    replay._Replay(device, [], [replay._Step(relaunch, [], [], way) for way in (None, prepared)], [])([])
    assert seen == [(1, None), (1, "Triton's"), (1, "Triton's"), (1, 101)]
    assert current == [0]
