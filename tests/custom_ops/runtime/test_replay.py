"""Calls that repeat a signature. That they give the same bits is checked for every op in test_contract.py."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import opweld
from opweld.custom_ops.attention.flash.ops import flash_attention, flash_attention_backward
from opweld.custom_ops.gemm.dense.ops import linear_swiglu
from opweld.custom_ops.layers.glu.ops import gated_activation
from opweld.custom_ops.layers.norm.ops import rms_norm
from opweld.custom_ops.moe.experts.ops import fused_moe_forward
from opweld.custom_ops.runtime import replay
from opweld.testing.drawing import with_layout


@pytest.fixture
def half(randn):
    return lambda *shape: randn(*shape, dtype=torch.float16, grad=False)


def launcher_calls(op, calls):
    op.replays.clear()
    with mock.patch.object(op, "launcher", wraps=op.launcher) as launcher:
        for arguments in calls:
            op(*arguments)
    return launcher.call_count


def test_the_calls_of_a_model_are_replayed(half, device):
    mask = torch.ones(1, 1, 32, 32, dtype=torch.bool, device=device).tril()
    ids = torch.arange(16, device=device).view(8, 2) % 4

    def attention_gradients():
        q, k, v = half(1, 4, 32, 16), half(1, 1, 32, 16), half(1, 1, 32, 16)
        out, _, state = flash_attention(q, k, v, mask)
        return half(*out.shape), None, out, state, q, k, v, mask, None, None, None, False, False, -1, -1, 0.0, None

    layers = {
        flash_attention_backward: attention_gradients,
        rms_norm: lambda: (half(2, 5, 64), half(64), 1e-6),
        flash_attention: lambda: (*half(1, 32, 3, 2, 16).permute(2, 0, 3, 1, 4), mask),
        fused_moe_forward: lambda: (half(8, 32), half(4, 32, 32), half(4, 16, 32).mT, half(8, 2), ids),
    }
    for op, draw in layers.items():
        assert launcher_calls(op, [draw() for _ in range(4)]) == 2, op.name


def test_a_call_on_parts_of_an_argument_is_replayed_on_the_next_ones(half):
    x, weights = half(3, 64), [half(2, 32, 64)[1] for _ in range(4)]
    assert launcher_calls(linear_swiglu, [(x, weight) for weight in weights]) == 2
    replayed = linear_swiglu(x, weights[0])
    linear_swiglu.replays.clear()
    assert torch.equal(replayed, linear_swiglu(x, weights[0]))


def test_a_call_that_copies_an_argument_is_not_replayed(half):
    assert launcher_calls(rms_norm, [(half(3, 64), half(128)[::2], 1e-6) for _ in range(4)]) == 4


def test_arguments_that_were_one_tensor_need_not_stay_so(half):
    gate, up = half(3, 64), half(3, 64)
    gated_activation.replays.clear()
    expected = opweld.swiglu(gate, up)
    opweld.swiglu(gate, gate)
    assert torch.equal(opweld.swiglu(gate, up), expected)


def test_alignment_is_part_of_the_signature(half):
    storage = half(2, 64 + 8)
    calls = [(storage[:, :64], None, 1e-6)] * 3 + [(storage[:, 1:65], None, 1e-6)]
    assert launcher_calls(rms_norm, calls) == 3


def test_a_replay_keeps_no_tensor_alive(half, device, request):
    """On a GPU not even in a cycle, which torch's CUDA graphs would take for a leak. The interpreter makes its own."""
    for _ in range(2):  # Compiling makes cycles too.
        flash_attention(*(with_layout(half(1, 2, 20, 64), "swapped") for _ in range(3)))
    flash_attention.replays.clear()
    gc.disable()
    request.addfinalizer(gc.enable)
    references = []
    for _ in range(3):
        q, k, v = (with_layout(half(1, 2, 20, 64), "swapped") for _ in range(3))
        references += [weakref.ref(tensor.untyped_storage()) for tensor in (q, k, v, *flash_attention(q, k, v))]
    del q, k, v
    if device == "cpu":
        gc.collect()
    assert not any(reference() is not None for reference in references)


def test_signatures_do_not_pile_up(half, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_SIGNATURES", 4)
    launcher_calls(rms_norm, [(half(rows, 8), None, 1e-6) for rows in range(1, 12)])
    assert len(rms_norm.replays._known) <= 4


@pytest.mark.gpu
def test_a_kernel_with_tma_can_be_a_threads_first_gpu_work():
    q = torch.randn(1, 2, 256, 128, dtype=torch.bfloat16, device="cuda")
    attend = partial(torch.ops.opweld.flash_attention, q, q, q)
    expected = attend()[0]
    attend()  # leaves memory with the allocator, which then has no call to make either
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            assert torch.equal(thread.submit(attend).result()[0], expected)
