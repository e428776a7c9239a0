"""Triton's compiler accepts the drawn calls of every op.

The interpreter runs kernels as Python, and so misses what the compiler makes of a None or of a stride of 1. The front
end is where that shows, and takes a tenth of the time of the whole compiler.
"""

import contextlib
from unittest import mock

import torch
from triton.backends.nvidia.compiler import CUDABackend

from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.custom_ops.runtime.triton_internals import compile_offline
from opweld.verification.accuracy import results_of
from tests.custom_ops.drawing import every_op, for_samples


class Accepted(BaseException):
    pass


@every_op
def test_drawn_calls_pass_the_front_end(case, monkeypatch):
    launches = []

    def record(arguments, draw):
        with intercepted_launches(launches.append):
            results_of(case.op, case, arguments, True)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for_samples(case, torch.bfloat16, "cpu", 16, record, salt="front end")
    monkeypatch.delenv("TRITON_INTERPRET")
    assert launches
    for kernel, _, _, arguments in launches:
        with mock.patch.object(CUDABackend, "make_ttir", side_effect=Accepted), contextlib.suppress(Accepted):
            compile_offline(kernel, 90, arguments)
