"""Triton's compiler accepts the drawn calls of every op.

The interpreter runs kernels as Python, and so misses what the compiler makes of a None or of a stride of 1. The front
end is where that shows, and takes a tenth of the time of the whole compiler.
"""

import contextlib
from unittest import mock

import pytest
import torch
from triton.backends.nvidia.compiler import CUDABackend

from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.case import KERNEL_DTYPES
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import results_of
from tests.custom_ops import gpus
from tests.custom_ops.compiling import compile_offline
from tests.custom_ops.drawing import every_op, for_samples
from tests.custom_ops.fitting import assert_fit

pytestmark = pytest.mark.no_device


class Accepted(BaseException):
    pass


def drawn_launches(case, dtype, examples):
    launches = []

    def record(arguments, draw):
        with intercepted_launches(launches.append):
            results_of(case.op, case, arguments, True)

    with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
        for_samples(case, dtype, "cpu", examples, record, salt="front end")
    assert launches
    return launches


@every_op
def test_drawn_calls_pass_the_front_end(case, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for kernel, _, _, arguments in drawn_launches(case, torch.bfloat16, 16):
        with mock.patch.object(CUDABackend, "make_ttir", side_effect=Accepted), contextlib.suppress(Accepted):
            compile_offline(kernel, 90, arguments)


@pytest.mark.long
@pytest.mark.parametrize("target", [gpus.RTX_3090, devices.H100, gpus.RTX_5090], ids=["sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@every_op
def test_drawn_calls_fit_the_gpu(case, dtype, target, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(devices, "stand_in", target)
    assert_fit(drawn_launches(case, dtype, 16), target)
