"""Prepared launches. Every op's replay takes one on a GPU, where test_contract.py compares its bits."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

import opweld
from opweld.custom_ops.gemm.dense.ops import fused_linear
from opweld.custom_ops.runtime import driver
from opweld.custom_ops.runtime.driver import Parameter, PreparedLaunch, Shape


@pytest.fixture
def library(monkeypatch):
    """Stands in for the driver."""
    stand_in = mock.Mock(**{"cuLaunchKernelEx.return_value": 0})
    stand_in.cuTensorMapReplaceAddress = lambda slot, address: not ctypes.memmove(slot, ctypes.byref(address), 8)
    monkeypatch.setattr(driver, "driver", lambda: stand_in)
    monkeypatch.setattr(driver, "current_stream_handle", lambda index: 0)
    return stand_in


def test_only_the_addresses_change_between_launches(library):
    parameters = [Parameter(b"abcd"), Parameter(bytes(8), 1), Parameter(b"m" * 128, 0)]
    prepared = PreparedLaunch(1, Shape(7, 384, 1000, True), parameters, 0)
    for buffers in ([torch.empty(4), torch.empty(4)] for _ in range(2)):
        prepared(buffers)
        config, _, slots, _ = library.cuLaunchKernelEx.call_args.args
        first, second = (bytes(ctypes.c_uint64(buffer.data_ptr())) for buffer in buffers)
        given = [ctypes.string_at(slot, len(each.data)) for slot, each in zip(slots, parameters, strict=True)]
        assert given == [b"abcd", second, first + b"m" * 120] and slots[2] % 64 == 0
    config = config._obj
    assert (config.grid[:], config.block[:], config.shared_memory) == ([7, 1, 1], [384, 1, 1], 1000)
    assert config.num_attributes == 1 and config.attributes[0].value[0] == 1


def test_a_failure_is_raised_and_leaves_the_launch_usable(library):
    prepared, library.cuLaunchKernelEx.side_effect = PreparedLaunch(1, Shape(1, 32, 0, False), [], 0), [700, 0]
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed with status 700"):
        prepared([])
    prepared([])


@pytest.fixture
def layer(randn):
    """A function of the rows, whose launch has been prepared."""
    weight, x = (randn(256, 256, dtype=torch.bfloat16, grad=False) for _ in range(2))
    fused_linear.replays.clear()
    for _ in range(2):
        opweld.fused_linear(x, weight)
    (replay,) = fused_linear.replays._known.values()
    assert all(step.prepared for step in replay._steps)
    return lambda x: opweld.fused_linear(x, weight)


@pytest.mark.gpu
def test_threads_share_a_prepared_launch(layer, randn):
    inputs = [randn(256, 256, dtype=torch.bfloat16, grad=False) for _ in range(8)]
    expected = list(map(layer, inputs))
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(layer, inputs * 100), expected * 100))


@pytest.mark.gpu
def test_a_profiler_of_tritons_sees_a_replay(layer, randn):
    seen, hooks = [], triton.knobs.runtime.launch_enter_hook
    hooks.add(listener := seen.append)
    try:
        layer(randn(256, 256, dtype=torch.bfloat16, grad=False))
    finally:
        hooks.remove(listener)
    assert len(seen) == 1
